from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from . import checks, native
from .op import Call, Ints, Launch, Op
from .router import register, route
from .sizes import is_known


class _Arguments(NamedTuple):
    mu: Tensor
    y: Tensor
    sums: Tensor
    counts: Ints
    decay: float


class ClassSums(Op[_Arguments]):
    """It has no gradient."""

    name = "class_sums"
    tensor_names = _Arguments._fields

    def named(self, call: Call) -> _Arguments:
        (mu, y, sums), counts, (decay,) = call
        return _Arguments(mu, y, sums, counts, decay)

    def check(self, args: _Arguments) -> None:
        mu, counts = args.mu, args.counts
        guided = sum(counts) - len(counts)
        checks.shape("mu", mu, (mu.shape[0], max(guided, mu.shape[1])), "batch, latent")
        checks.shape("y", args.y, (mu.shape[0], len(counts)), "batch, attributes")
        checks.shape("sums", args.sums, (2, max(counts), guided), "2, classes, guided coordinates")

    def has_kernel(self, args: _Arguments) -> bool:
        return not native.is_gpu(args.mu) or is_known(args.mu.numel() > 0)

    def nanoseconds_saved(self, args: _Arguments) -> int | None:
        _, classes, guided = args.sums.shape
        return guided * (2000 + 6 * classes * args.mu.shape[0])

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        return (reference.class_sums(args.mu, args.y, args.sums, args.counts, args.decay),)

    def forward(self, args: _Arguments, save: bool) -> Launch:
        out = args.sums.new_empty(args.sums.shape, dtype=torch.float64)
        return Launch("class_sums", dict(args._asdict(), out=out), (out, None))


_OP = register(ClassSums)


def class_sums(
    mu: Tensor, y: Tensor, sums: Tensor, n_classes: Sequence[int], decay: float = 1.0
) -> Tensor:
    """`decay * sums`, plus this batch's, in float64 on the CPU.

    `sums [2, K, G]` holds, for each class of each guided coordinate's attribute, the sum of that
    coordinate of `mu [B, D]` and then the number of rows. Missing labels and non-finite values are
    left out.
    """
    return route(_OP, (mu.detach(), y.detach(), sums), tuple(n_classes), (decay,))[0]
