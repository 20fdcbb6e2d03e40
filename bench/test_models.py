"""Whole training steps, and sampling. `fit` is timed with its set-up; the peers without theirs."""

import plain_models
import pytest
import torch
from ratios import JAX, OURS
from recipes import FAMILY, LARGE, MAIN, OTHER_SIZES, SMALL, Recipe
from timing import Timed

import lvae_fast as lv

PYTORCH = ["eager", "compiled"]
WITH_ADAM = "compiled with Adam"
CHUNKED = ["chunked", "compiled chunked"]


def as_run_by(who, method, rows=plain_models.CHUNK):
    method = torch.compile(method, dynamic=False) if "compiled" in who else method
    return plain_models.in_chunks(method, rows) if "chunked" in who else method


def training(recipe, device, own_loop=False):
    steps = max(8192 // recipe.batch, 4)
    x, y = recipe.rows(steps, device)

    def make(who):
        if who == JAX:
            import jax_models

            return Timed(jax_models.trainer(recipe, x.numpy(), y.numpy()), steps)
        if who != OURS:
            model = plain_models.Model(recipe).to(device)
            if who == WITH_ADAM:
                return Timed(plain_models.compiled_steps(model, x, y, recipe.batch), steps)
            loop = plain_models.own_loop(model, model, x, y, recipe.batch, who == "compiled")
            return Timed(loop, steps)
        model = recipe.ours().to(device)
        if own_loop:
            return Timed(
                plain_models.own_loop(model, lambda *b: model(*b).loss, x, y, recipe.batch), steps
            )
        epochs = min(max(int(5e10 / (recipe.flops() * steps)), 3), 30)
        return Timed(
            lambda: lv.fit(model, x, y, epochs=epochs, batch_size=recipe.batch, progress=False),
            steps * epochs,
        )

    return make


@pytest.mark.parametrize("recipe", MAIN, ids=Recipe.label)
def test_fit(compare, device, recipe):
    peers = [*PYTORCH, WITH_ADAM, JAX]
    compare(f"fit {recipe.label()}", training(recipe, device), peers, flops=recipe.flops())


@pytest.mark.parametrize("recipe", OTHER_SIZES, ids=Recipe.label)
def test_other_sizes(compare, device, recipe):
    test_fit(compare, device, recipe)


@pytest.mark.parametrize("recipe", FAMILY, ids=Recipe.label)
def test_family(compare, device, recipe):
    compare(f"fit {recipe.label()}", training(recipe, device), [*PYTORCH, WITH_ADAM, JAX])


@pytest.mark.parametrize("recipe", MAIN, ids=Recipe.label)
def test_own_loop(compare, device, recipe):
    compare(f"own loop {recipe.label()}", training(recipe, device, own_loop=True), PYTORCH)


@pytest.mark.parametrize(
    ("method", "rows"),
    [
        ("encode", 1),
        ("encode", 10**6),
        ("decode", 10**6),
        ("sample", 10**5),
        ("log_likelihood", 1000),
    ],
)
def test_other_methods(compare, device, method, rows):
    recipe = SMALL._replace(data=12, likelihood="gaussian")
    x, c = recipe._replace(batch=rows).rows(1, device)
    arguments = {"decode": (x[:, : recipe.latent], c), "sample": (c,)}.get(method, (x, c))

    def make(who):
        model = recipe.ours() if who == OURS else plain_models.GaussianMethods(recipe)
        chunk = plain_models.CHUNK // (100 if method == "log_likelihood" else 1)  # 100 draws a row
        call = as_run_by(who, getattr(model.to(device), method), chunk)
        return Timed(torch.no_grad()(lambda: call(*arguments)))

    peers = ["eager", *CHUNKED] if rows > 1 else PYTORCH
    compare(f"method {method} of {rows:,} rows, {recipe}", make, peers)


@pytest.mark.parametrize("rows", [1, 100_000])
@pytest.mark.parametrize("recipe", [SMALL, LARGE], ids=str)
def test_sample(compare, device, recipe, rows):
    c = torch.randint(recipe.classes, (rows,), device=device)

    def make(who):
        if who == JAX:
            import jax_models

            return Timed(jax_models.sampler(recipe, c.numpy()))
        if who == OURS:
            model = recipe.ours().to(device)
            return Timed(lambda: model.sample(c, noise=False))
        sample = as_run_by(who, plain_models.Model(recipe).to(device).sample)
        return Timed(lambda: sample(c))

    compare(f"sample {rows:,} from {recipe}", make, [*PYTORCH, *CHUNKED * (rows > 1), JAX])
