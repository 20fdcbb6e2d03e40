"""Peak memory beyond the inputs, each contender in a fresh process. Linux only."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import work
from memory import megabytes, peak_of
from ratios import OURS

import lvae_fast as lv

OPS = {
    "reparameterize_kl 4096x1024": (work.reparameterize_kl, [(4096, 1024)], "eager", 1),
    **{
        f"reconstruction_loss {name} 1024x4096": (
            work.reconstruction_loss,
            [name, (1024, 4096)],
            "eager",
            1,
        )
        for name in lv.ops.checks.LIKELIHOODS
    },
    "head_logits batch 4096, latent 64, 40 heads of 64": (
        work.head_logits,
        [4096, 64, 40, [64]],
        "batched",
        1,
    ),
    "Guidance batch 4096, latent 64, 40 attributes": (
        work.guidance,
        [4096, 64, 40],
        "batched",
        0.5,
    ),
    "MLP batch 4096, 784-400-400-40": (work.mlp, [4096, [784, 400, 400, 40]], "eager", 1),
}


def op_peak(name, contender):
    make, arguments, *_ = OPS[name]
    run = make(contender, *arguments).with_backward()
    run()
    return peak_of(run)


def fit_peak(rows):
    x, model = torch.randn(rows, 2), lv.VAE(2, 2, 16)
    lv.fit(model, x[:1000], epochs=1, progress=False)
    return peak_of(lambda: lv.fit(lv.VAE(2, 2, 16), x, epochs=1, progress=False))


def growth(kind):
    """Over 100,000 steps, after 5,000."""
    x, y, model = (
        torch.rand(400, 8),
        torch.rand(400, 2) < 0.5,
        lv.GuidedVAE(8, 4, 2, 8, adversary=8),
    )
    sizes = []
    for epochs in (50, 1000):
        lv.fit(model, x, y, epochs=epochs, batch_size=4, progress=False, fast=kind == "recorded")
        sizes.append(megabytes("VmRSS"))
    return sizes[1] - sizes[0]


@pytest.fixture
def apart(monkeypatch):
    monkeypatch.setenv(
        "MALLOC_MMAP_THRESHOLD_", "262144"
    )  # so that freed tensors leave the process

    def run(*call):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(*call).result()

    return run


@pytest.mark.parametrize("name", OPS)
def test_ops(apart, note, name):
    peer, share = OPS[name][2:]
    ours, theirs = apart(op_peak, name, OURS), apart(op_peak, name, peer)
    note(f"| {name} | {ours:.0f} MB | {peer} {theirs:.0f} MB |")
    assert ours <= share * theirs + 1


def test_fit_at_ten_times_the_rows(apart, note):
    small, large = apart(fit_peak, 10**6), apart(fit_peak, 10**7)
    note(f"| fit, 10 million rows | {large:.0f} MB | 1 million rows {small:.0f} MB |")
    assert large <= small + 4


@pytest.mark.parametrize("kind", ["recorded", "eager"])
def test_nothing_leaks(apart, note, kind):
    grown = apart(growth, kind)
    note(f"| growth over 100,000 steps, {kind} | {grown:.1f} MB | |")
    assert grown < 2
