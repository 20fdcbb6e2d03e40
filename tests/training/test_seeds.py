"""A seeded run depends on its seed alone, whatever other threads do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from stand_ins import anywhere  # noqa: F401
from zoo import BUILT_IN, ZOO, assert_same_weights, make

from lvae_fast.ops import generators


@pytest.mark.parametrize("name", ZOO)
def test_torchs_generator_neither_matters_nor_moves(anywhere, name):
    histories = []
    for seed in (1, 2):
        (specimen := make(name)).model.to(anywhere)
        held_out = specimen.x, specimen.y, *map(specimen.options.get, ("mask", "size_factor"))
        state = torch.manual_seed(seed).get_state()
        histories.append(specimen.fit(epochs=2, validation=held_out))
        assert torch.equal(torch.get_rng_state(), state)
    assert histories[0] == histories[1]


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_model_never_borrows_torchs_generator(monkeypatch, name, fast):
    """So other threads may draw from it, or seed it, at any time."""
    monkeypatch.setattr(generators.Generators, "as_global", None)
    specimen, state = make(name), torch.get_rng_state()
    specimen.fit(epochs=1, fast=fast)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["GuidedVAE", "convolutional GuidedVAE"])
def test_runs_in_two_threads_are_as_they_are_alone(name):
    def run(specimen, seed, callback=None):
        held_out = specimen.x, specimen.y
        return specimen.fit(seed=seed, batch_size=4, validation=held_out, callback=callback)

    alone, together, meeting = (
        [make(name), make(name)],
        [make(name), make(name)],
        threading.Barrier(2),
    )
    expected, state = list(map(run, alone, (1, 2))), torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, together, (1, 2), 2 * [lambda *_: meeting.wait(60)])) == expected
    assert expected[0] != expected[1] and torch.equal(torch.get_rng_state(), state)
    assert_same_weights(together[1].model, alone[1].model)


def test_dropout_gets_new_masks_at_every_step_of_every_epoch():
    specimen, masks = make("convolutional VAE"), []
    dropout = specimen.model.encoder.net[2]
    dropout.register_forward_hook(
        lambda _, __, out: masks.append(tuple(out.flatten().eq(0).tolist()))
    )
    specimen.fit(batch_size=2, epochs=2, callback=lambda *_: torch.manual_seed(0))
    assert len(set(masks)) == len(masks) == 50
