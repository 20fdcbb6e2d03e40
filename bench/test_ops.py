"""Forward plus backward of each op, through its public call."""

import itertools
import math

import pytest
import torch
import work
from ratios import OURS
from timing import Timed

from lvae_fast.ops.checks import LIKELIHOODS

PLAIN = ["eager", "compiled"]
GROUPED = ["loop", "batched", "compiled batched"]
COLUMNS = {
    "15 columns of 2 to 64": [48, 9, 64, 16, 16, 7, 15, 6, 5, 2, 32, 24, 30, 42, 2],
    "15 columns of 16": [16] * 15,
}


def name(sizes):
    return "x".join(map(str, sizes))


def sizes(*values):
    return pytest.mark.parametrize("size", values, ids=name)


def flops(rows, widths):
    return 6 * rows * sum(a * b for a, b in itertools.pairwise(widths))


@pytest.fixture
def both_ways(device):
    return lambda op, *arguments: (
        lambda who: Timed(op(who, *arguments, device=device).as_run_by(who).with_backward())
    )


@sizes((128, 2), (128, 16), (128, 32), (128, 256), (512, 128), (4096, 256))
def test_reparameterize_kl(compare, both_ways, size):
    compare(
        f"reparameterize_kl {name(size)}",
        both_ways(work.reparameterize_kl, size),
        PLAIN,
        bytes=32 * math.prod(size),
    )


@sizes((128, 784), (1024, 4096))
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_reconstruction_loss(compare, both_ways, likelihood, size):
    make = both_ways(work.reconstruction_loss, likelihood, size)
    compare(
        f"reconstruction_loss {likelihood} {name(size)}", make, PLAIN, bytes=20 * math.prod(size)
    )


@sizes((128,), (1024,), (4096,))
@pytest.mark.parametrize("columns", COLUMNS)
def test_categorical_loss(compare, both_ways, columns, size):
    (rows,), classes = size, COLUMNS[columns]
    compare(
        f"categorical batch {rows}, {columns}",
        both_ways(work.categorical_loss, rows, classes),
        ["looped", "padded", "segmented", "compiled padded"],
        bytes=12 * rows * sum(classes),
    )


@sizes((128, 16, 3, 32), (128, 16, 10, 256), (4096, 64, 40, 64))
def test_head_logits(compare, both_ways, size):
    rows, latent, heads, width = size
    make = both_ways(work.head_logits, rows, latent, heads, [width])
    label = f"head_logits batch {rows}, latent {latent}, {heads} heads of {width}"
    compare(label, make, GROUPED, flops=flops(rows * heads, [latent, width, 1]))


@sizes((128, 16, 3), (128, 16, 10), (128, 64, 40), (1024, 32, 10), (4096, 16, 3), (4096, 64, 40))
def test_guidance(compare, both_ways, size):
    rows, latent, count = size
    label = f"Guidance batch {rows}, latent {latent}, {count} attributes"
    compare(
        label,
        both_ways(work.guidance, *size),
        GROUPED,
        flops=flops(rows * count, [latent + count, 64, 64, 1]),
    )


@sizes((128, 4, 128, 128, 4), (128, 784, 400, 400, 40), (4096, 100, 300, 300, 20))
def test_mlp(compare, both_ways, size):
    rows, *widths = size
    label = f"MLP batch {rows}, {'-'.join(map(str, widths))}"
    compare(label, both_ways(work.mlp, rows, widths), PLAIN, flops=flops(rows, widths))


def test_bandwidth(compare, device):
    """The latent op beside a copy of as many bytes, so that the ratio is its share of the limit."""
    size = (65536, 256)

    def make(who):
        if who == OURS:
            return Timed(work.reparameterize_kl(who, size, device=device).with_backward())
        source = torch.ones(4, *size, device=device)
        return Timed(
            source.clone
            if who == "copy to new memory"
            else lambda target=source * 2: target.copy_(source)
        )

    compare(
        f"reparameterize_kl {name(size)} beside a copy",
        make,
        ["copy", "copy to new memory"],
        bytes=32 * math.prod(size),
    )
