import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..reference.common import precision, scaled_by
from . import checks, native
from .categorical_loss import categorical_loss
from .checks import LIKELIHOODS, REDUCTIONS
from .function import KernelFunction
from .op import Call, Fields, Launch, Op, Tensors
from .reduction import gradient_for, reduced_to
from .router import register, route

_LONG_ROW = 128
_NAMES = (*LIKELIHOODS, "categorical")  # the last has an op of its own
_SPREADS = {"gaussian": "logvar", "negative_binomial": "log_dispersion"}
# For each element. The negative binomial's reference is too slow to compile and to run.
_NANOSECONDS_SAVED = {"squared_error": 0, "gaussian": 0, "bernoulli": 2, "poisson": 13}


class _Arguments(NamedTuple):
    output: Tensor
    target: Tensor
    spread: Any
    mask: Any
    likelihood: str
    reduction: int  # an index into REDUCTIONS

    def reduced(self) -> tuple[Sequence[int], float]:
        return reduced_to(self.output.shape, self.reduction, self.output.ndim - self.target.ndim)

    def observation(self) -> Fields:
        """The fields of Observation in csrc/kernels.h."""
        return dict(
            output=self.output,
            target=self.target,
            spread=self.spread,
            mask=self.mask,
            likelihood=self.likelihood,
            scale=self.reduced()[1],
        )


class ReconstructionLoss(Op[_Arguments]):
    name = "reconstruction_loss"
    tensor_names = ("output", "target", "logvar or log_dispersion", "mask")

    def named(self, call: Call) -> _Arguments:
        (output, target, spread, mask), (likelihood, reduction), _ = call
        return _Arguments(output, target, spread, mask, LIKELIHOODS[likelihood], reduction)

    def check(self, args: _Arguments) -> None:
        _check_shapes(args.output, args.target)
        if args.spread is not None:
            name = _SPREADS[args.likelihood]
            checks.floating(name, args.spread)
            checks.broadcasts(name, args.spread, "output", args.output.shape)
        if args.mask is not None:
            checks.broadcasts("mask", args.mask, "target", args.target.shape)

    def nanoseconds_saved(self, args: _Arguments) -> int | None:
        each = _NANOSECONDS_SAVED.get(args.likelihood)
        return None if each is None else each * args.output.numel()

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        nll = reference.reconstruction_loss(
            args.output,
            args.target,
            args.likelihood,
            logvar=args.spread,
            mask=args.mask,
            reduction=REDUCTIONS[args.reduction],
        )
        return (nll,)

    def forward(self, args: _Arguments, save: bool) -> Launch:
        nll = args.output.new_empty(args.reduced()[0], dtype=precision(args.output))
        return Launch("reconstruction_loss_forward", dict(args.observation(), nll=nll), (nll, None))

    def backward(
        self, args: _Arguments, saved: Tensor | None, grads: Tensors, needs: Any
    ) -> Launch:
        output, row, (grad_nll,) = args.output, args.target.shape[1:], grads
        parts: Any = 0
        grad_spread = None
        if needs.spread and args.spread.ndim <= len(row) and math.prod(row) >= _LONG_ROW:
            # A spread that all rows share: the kernel does most of the sum.
            # A GPU has a thread for four columns of each part, and needs many to be kept busy.
            rows = args.target.shape[0]
            wanted = torch.sym_max(rows // 16, 256) if native.is_gpu(output) else 16
            parts = torch.sym_min(rows, wanted)
            grad_spread = output.new_empty((parts, *row), dtype=precision(output))
        elif needs.spread:
            grad_spread = gradient_for(args.spread, output)
        results = dict(
            grad_output=gradient_for(output, output) if needs.output else None,
            grad_target=gradient_for(args.target, output) if needs.target else None,
            grad_spread=grad_spread,
        )
        fields = dict(args.observation(), grad_nll=grad_nll, parts=parts, **results)
        return Launch("reconstruction_loss_backward", fields, (*results.values(), None))


class ReconstructionLossFunction(KernelFunction):
    """Runs the kernels that `forward` and `backward` of `ReconstructionLoss` name."""


_OP = register(ReconstructionLoss, ReconstructionLossFunction)


def _check_shapes(output: Tensor, target: Tensor) -> None:
    sampled = output.ndim == target.ndim + 1
    if not target.ndim or (output.shape[1:] if sampled else output.shape) != target.shape:
        raise ValueError(
            f"output must have target's shape [B, ...], or one more axis of samples before it, "
            f"but output is {tuple(output.shape)} and target is {tuple(target.shape)}"
        )


def _spread(likelihood: str, output: Tensor, *values: Any) -> Any:
    """The likelihood's own parameter, of those given in the order of `_SPREADS`."""
    spread = None
    for (owner, name), value in zip(_SPREADS.items(), values, strict=True):
        if owner == likelihood:
            if value is None:
                raise ValueError(f"the {owner!r} likelihood needs {name}")
            spread = value
        elif value is not None:
            raise ValueError(f"{name} belongs to the {owner!r} likelihood, not to {likelihood!r}")
    if isinstance(spread, int | float):
        return output.new_full((), spread, dtype=precision(output))
    return spread


def reconstruction_loss(
    output: Tensor,
    target: Tensor,
    likelihood: str,
    *,
    logvar: Tensor | float | None = None,
    log_dispersion: Tensor | float | None = None,
    size_factor: Tensor | None = None,
    classes: Sequence[int] | None = None,
    mask: Tensor | None = None,
    reduction: str = "batchmean",
) -> Tensor:
    """The negative log-likelihood of `target`, constants included, or the squared error.

    Args:
        output: the mean ("squared_error", "gaussian"), logit ("bernoulli") or log mean ("poisson",
            "negative_binomial"). It has `target`'s shape, or `[K, *target.shape]` for K samples.
        target: `[B, ...]`, in any real dtype.
        logvar: the log variance of "gaussian"; broadcasts to `output`.
        log_dispersion: log theta of "negative_binomial", whose variance is `m + m^2 / theta`.
        size_factor: `[B]`, a factor on each row's mean count.
        classes: for "categorical", each column's number of classes. `target` is then class indices
            `[B, ..., len(classes)]`, and `output` the columns' logits `[B, ..., sum(classes)]`.
        mask: True where an element counts; broadcasts to `target`. The rest may be NaN.
        reduction: "batchmean" and "sum" average over K. "sample" gives `[B]` or `[K, B]`.

    Returns:
        The loss in float32, or float64 if `output` is.
    """
    if likelihood == "categorical" or classes is not None:
        if classes is None:
            raise ValueError("the 'categorical' likelihood needs classes")
        if likelihood != "categorical":
            raise ValueError(
                f"classes belongs to the 'categorical' likelihood, not to {likelihood!r}"
            )
        if not (logvar is log_dispersion is size_factor is None):
            raise ValueError(
                "the 'categorical' likelihood takes no logvar, log_dispersion or size_factor"
            )
        return categorical_loss(output, target, classes, mask=mask, reduction=reduction)
    checks.floating("output", output)
    target = checks.data("target", target, output.device)
    ints = (
        checks.choice("likelihood", likelihood, _NAMES),
        checks.choice("reduction", reduction, REDUCTIONS),
    )
    spread = None
    if likelihood in _SPREADS or logvar is not None or log_dispersion is not None:
        spread = _spread(likelihood, output, logvar, log_dispersion)
    if mask is not None:
        mask = checks.data("mask", mask, output.device)
    if size_factor is not None:
        _check_shapes(output, target)
        size_factor = checks.size_factor(size_factor, likelihood, target.shape[0], output.device)
        output = scaled_by(output, size_factor, output.ndim > target.ndim)
    return route(_OP, (output, target, spread, mask), ints, ())[0]
