"""The models and their training as people write them in plain PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import plain_ops
import torch
from recipes import Recipe
from timing import captured
from torch import Tensor, nn
from torch.nn import functional

import lvae_fast as lv

STEPS_IN_GRAPH = 16
CHUNK = 2000  # rows, whose activations stay in the cache


class OneHotNetwork(nn.Sequential):
    """Its first layer reads x and then the code of y, if there are classes."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__(*plain_ops.sequential(widths))
        self.classes = classes

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if self.classes:
            x = torch.cat([x, functional.one_hot(y, self.classes).to(x.dtype)], 1)
        return super().forward(x)


class EmbeddingNetwork(nn.Module):
    """The same function, which looks up the first layer's weights for the class."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.first = nn.Linear(widths[0] - classes, widths[1])
        self.embedding = nn.Embedding(classes, widths[1])
        nn.init.uniform_(self.embedding.weight, -(widths[0] ** -0.5), widths[0] ** -0.5)
        self.rest = plain_ops.sequential(widths[1:])

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.rest(functional.silu(self.first(x) + self.embedding(y)))


class Model(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        network = EmbeddingNetwork if recipe.has_many_classes else OneHotNetwork
        self.encoder, self.decoder = (network(widths, recipe.classes) for widths in recipe.widths())
        if recipe.has_spread:
            self.spread = nn.Parameter(torch.zeros(recipe.data))
        if recipe.learned_prior:
            self.prior = plain_ops.sequential(
                [recipe.classes, recipe.hidden, recipe.hidden, 2 * recipe.latent]
            )
        if recipe.kind == "GuidedVAE":
            self.heads = lv.Guidance(recipe.latent, recipe.labels)  # for its parameters alone
            self.register_buffer(
                "mask",
                plain_ops.adversary_mask(recipe.latent, recipe.labels, torch.device("cpu")).float(),
            )
        if recipe.kind == "UnsupervisedGuidedVAE":
            self.template = nn.Linear(recipe.latent - 4, recipe.data)

    def nll(self, output: Tensor, x: Tensor) -> Tensor:
        return plain_ops.reconstruction_loss(
            output, x, self.recipe.likelihood, getattr(self, "spread", None)
        )

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        recipe = self.recipe
        seen = x.log1p() if recipe.likelihood == "negative_binomial" else x
        mu, logvar = self.encoder(seen, y).chunk(2, 1)
        prior = ()
        if recipe.learned_prior:
            prior = self.prior(functional.one_hot(y, recipe.classes).float()).chunk(2, 1)
        z, kl = plain_ops.reparameterize_kl(mu, logvar, *prior)
        loss = self.nll(self.decoder(z, y), x) + kl
        if recipe.kind == "GuidedVAE":
            weights, biases = self.heads.adversary.weights, self.heads.adversary.biases
            loss = loss + plain_ops.guidance(
                z,
                y,
                self.heads.slope,
                self.heads.bias,
                lambda h: plain_ops.heads_batched(h, weights, biases, self.mask),
            )
        if recipe.kind == "UnsupervisedGuidedVAE":
            side, basis = math.isqrt(recipe.data), self.template.weight
            moved = plain_ops.warp(self.template(z[:, 4:]).view(-1, 1, side, side), 0.1 * z[:, :4])
            overlap = basis.T @ basis - torch.eye(basis.shape[1], device=x.device)
            loss = loss + self.nll(moved.flatten(1), x) + overlap.square().sum()
        return loss

    @torch.no_grad()
    def sample(self, c: Tensor) -> Tensor:
        output = self.decoder(torch.randn(len(c), self.recipe.latent, device=c.device), c)
        return output.sigmoid() if self.recipe.likelihood == "bernoulli" else output


class GaussianMethods(Model):
    """A Gaussian CVAE's methods, on standardised data."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.register_buffer("shift", torch.zeros(recipe.data))
        self.register_buffer("scale", torch.ones(recipe.data))

    def encode(self, x: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        return self.encoder((x - self.shift) / self.scale, c).chunk(2, 1)

    def decode(self, z: Tensor, c: Tensor) -> Tensor:
        return torch.addcmul(self.shift, self.decoder(z, c), self.scale)

    def sample(self, c: Tensor) -> Tensor:
        mean = self.decode(torch.randn(len(c), self.recipe.latent, device=c.device), c)
        return torch.addcmul(mean, torch.randn_like(mean), self.scale * (0.5 * self.spread).exp())

    def log_likelihood(self, x: Tensor, c: Tensor, samples: int = 100) -> Tensor:
        mu, logvar = self.encode(x, c)
        eps = mu.new_empty(samples, *mu.shape).normal_()
        z = mu + (0.5 * logvar).exp() * eps
        mean = self.decode(z.flatten(0, 1), c.repeat(samples)).unflatten(0, (samples, -1))
        noise = torch.distributions.Normal(mean, self.scale * (0.5 * self.spread).exp(), False)
        weights = noise.log_prob(x).sum(2) + 0.5 * (eps**2 + logvar - z**2).sum(2)
        return weights.logsumexp(0) - math.log(samples)


def in_chunks(method: Callable[..., Any], rows: int = CHUNK) -> Callable[..., Any]:
    """The method on so many rows of its arguments at a time."""

    def call(*arguments: Tensor) -> Any:
        chunks = zip(*[argument.split(rows) for argument in arguments], strict=True)
        results = [method(*chunk) for chunk in chunks]
        if isinstance(results[0], tuple):
            return tuple(map(torch.cat, zip(*results, strict=True)))
        return torch.cat(results)

    return call


def adam_step(
    model: nn.Module, loss: Callable[..., Tensor], capturable: bool = False
) -> Callable[..., None]:
    """A step of fused Adam on `loss`, as a function of its arguments."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=capturable)

    def step(*batch: Tensor) -> None:
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()

    return step


def functional_step(model: nn.Module) -> Callable[..., None]:
    """`adam_step(model, model)` in a form that compiles to one graph, with Adam in it."""
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    first, second = ([torch.zeros_like(w) for w in weights.values()] for _ in range(2))
    count = first[0].new_zeros(())

    def step(*batch: Tensor) -> None:
        grads = torch.func.grad(lambda w: torch.func.functional_call(model, w, batch))(weights)
        count.add_(1)
        rate, correction = 1e-3 / (1 - 0.9**count), (1 - 0.999**count).rsqrt()
        for name, mean, square in zip(weights, first, second, strict=True):
            mean.lerp_(grads[name], 0.1)
            square.lerp_(grads[name].square(), 0.001)
            weights[name].sub_(rate * mean / (square.sqrt() * correction + 1e-8))

    return step


def compiled_steps(model: nn.Module, x: Tensor, y: Tensor, batch: int) -> Callable[[], None]:
    """One epoch, whose indexing, forward pass, backward pass and Adam are compiled together."""
    on_batch = functional_step(model)

    def on_rows(rows: Tensor) -> None:
        on_batch(x.index_select(0, rows), y.index_select(0, rows))

    step = torch.compile(on_rows, fullgraph=True, dynamic=False)

    def epoch() -> None:
        for rows in torch.randperm(len(x), device=x.device).view(-1, batch):
            step(rows)

    return epoch


def own_loop(
    model: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    batch: int,
    compiled: bool = False,
    graphed: bool = False,
) -> Callable[[], None]:
    """One epoch of whole batches, which are shuffled and indexed."""

    def loss_of(rows: Tensor) -> Tensor:
        return loss(x.index_select(0, rows), y.index_select(0, rows))

    loss_of_rows = torch.compile(loss_of, dynamic=False) if compiled else loss_of
    step = adam_step(model, loss_of_rows, capturable=graphed and x.is_cuda)

    def steps(table: Tensor) -> None:
        for rows in table:
            step(rows)

    # A graph holds several steps, which share the cost of its launch and of copying their rows.
    together = math.gcd(len(x) // batch, STEPS_IN_GRAPH) if graphed else len(x) // batch
    slot = torch.arange(together * batch, device=x.device).view(together, batch)
    replay = captured(lambda: steps(slot), x.device) if graphed else None

    def epoch() -> None:
        for table in torch.randperm(len(x), device=x.device).view(-1, together, batch):
            if replay is None:
                steps(table)
            else:
                slot.copy_(table)
                replay()

    return epoch
