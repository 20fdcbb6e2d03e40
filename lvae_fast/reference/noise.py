"""The noise stream: Philox4x32-10 (Salmon et al. 2011) and the Box-Muller transform."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD, _SEEDS = 0xFFFFFFFF, 2**62


def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """A fresh seed from torch's generator."""
    if generator is None:
        return torch.randint(_SEEDS, (), device=device)
    return torch.randint(_SEEDS, (), generator=generator, device=generator.device).to(device)


def draw_seed_to_keep(device: torch.device) -> Tensor:
    """A seed for compiled code. To save memory, the compiler would run `randint` again in the
    backward pass, but it knows `rand_like` to be random."""
    uniform = torch.rand_like(torch.empty(3, dtype=torch.float32, device=device))
    high, middle, low = (uniform * 2**20).long().unbind()
    return (high * 2**20 + middle) * 2**20 + low


def draw_seeds(count: int) -> Tensor:
    """What that many calls of `draw_seed` give on the CPU."""
    return redraw_seeds(torch.empty(count, dtype=torch.int64, device="cpu"))


def redraw_seeds(seeds: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """`draw_seeds`, in place."""
    return seeds.random_(_SEEDS, generator=generator)


def philox(counter: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
    """Four 32-bit words for four counter words, all held in int64. `seed` is both key words."""
    a, b, c, d = counter
    key0, key1 = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = ((second >> 32) & _WORD) ^ b ^ key0, second & _WORD
        c, d = ((first >> 32) & _WORD) ^ d ^ key1, first & _WORD
        key0, key1 = (key0 + 0x9E3779B9) & _WORD, (key1 + 0xBB67AE85) & _WORD
    return [a, b, c, d]


def normal_noise(
    seed: Tensor,
    shape: Sequence[int],
    samples: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The `eps` that `reparameterize_kl` uses for this seed: `shape`, or `[samples, *shape]`."""
    total = math.prod(shape)
    index = torch.arange((total + 3) // 4, device=seed.device)
    draw = torch.arange(samples or 1, device=seed.device)[:, None]
    words = philox([index & _WORD, index >> 32, draw, torch.zeros_like(draw)], seed.reshape(()))
    normals = []
    for first, second in (words[:2], words[2:]):
        uniform = ((first >> 1).float() + 0.5) * 2.0**-31
        radius = (-2 * uniform.to(dtype).log()).sqrt()
        angle = ((second >> 8).to(dtype) * 2.0**-24 - 0.5) * (2 * math.pi)
        normals += [-radius * angle.cos(), -radius * angle.sin()]
    noise = torch.stack(normals, -1).flatten(1)[:, :total]
    return noise.reshape(shape if samples is None else (samples, *shape))
