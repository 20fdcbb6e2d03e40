from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import reference
from ..reference.common import precision
from . import checks, native
from .checks import REDUCTIONS
from .function import KernelFunction
from .op import Call, Fields, Ints, Launch, Op, Tensors
from .reduction import reduced_to
from .router import register, route


class _Arguments(NamedTuple):
    output: Tensor
    target: Tensor
    scores: Any
    mask: Any
    classes: Ints
    ordinal: int
    reduction: int  # an index into REDUCTIONS

    def reduced(self) -> tuple[Sequence[int], float]:
        cells = (*self.output.shape[:-1], len(self.classes))
        return reduced_to(cells, self.reduction, self.output.ndim - self.target.ndim)

    def categories(self) -> Fields:
        """The fields of Categories in csrc/kernels.h."""
        fields = dict(self._asdict(), scale=self.reduced()[1])
        del fields["reduction"]
        return fields


class CategoricalLoss(Op[_Arguments]):
    name = "categorical_loss"
    tensor_names = ("output", "target", "scores", "mask")

    def named(self, call: Call) -> _Arguments:
        (output, target, scores, mask), (reduction, ordinal, *classes), _ = call
        return _Arguments(output, target, scores, mask, tuple(classes), ordinal, reduction)

    def check(self, args: _Arguments) -> None:
        output, target, classes, ordinal = args.output, args.target, args.classes, args.ordinal
        if not classes or min(classes) < 1:
            raise ValueError(
                f"classes must give each column at least one class, not {list(classes)}"
            )
        if target.ndim < 2 or target.shape[-1] != len(classes):
            raise ValueError(
                f"target must have shape (rows, ..., {len(classes)}), a class index for each entry "
                f"of classes, not {tuple(target.shape)}"
            )
        expected = (*target.shape[:-1], sum(classes) + 2 * ordinal)
        if (output.shape[1:] if output.ndim > target.ndim else output.shape) != expected:
            parabolas = " and two numbers for each ordinal column" if ordinal else ""
            raise ValueError(
                f"output must have shape {expected}, a logit for each of the classes{parabolas}, "
                f"or one more axis of samples before it, not {tuple(output.shape)}"
            )
        if not 0 <= ordinal <= len(classes) or (ordinal > 0) != (args.scores is not None):
            raise ValueError(
                f"ordinal must be from 1 to {len(classes)} with scores, and 0 without them, "
                f"not {ordinal}"
            )
        if ordinal:
            ordered = sum(classes[:ordinal])
            checks.shape("scores", args.scores, (ordered,), "the ordinal columns' classes")
        if args.mask is not None:
            checks.broadcasts("mask", args.mask, "target", target.shape)

    def nanoseconds_saved(self, args: _Arguments) -> int | None:
        """The reference has a softmax for each column."""
        return 15_000 * len(args.classes) + 4 * args.output.numel()

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        options: Fields = args._asdict() | {"reduction": REDUCTIONS[args.reduction]}
        return (reference.categorical_loss(**options),)

    def forward(self, args: _Arguments, save: bool) -> Launch:
        output, saved = args.output, None
        nll = output.new_empty(args.reduced()[0], dtype=precision(output))
        if save and not native.is_gpu(output):  # a GPU computes the softmax again
            saved = output.new_empty(output.shape, dtype=precision(output))
        fields = dict(args.categories(), nll=nll, saved=saved)
        return Launch("categorical_loss_forward", fields, (nll, saved))

    def backward(
        self, args: _Arguments, saved: Tensor | None, grads: Tensors, needs: Any
    ) -> Launch:
        grad_output = args.output.new_empty(args.output.shape) if needs.output else None
        fields = dict(args.categories(), saved=saved, grad_nll=grads[0], grad_output=grad_output)
        return Launch("categorical_loss_backward", fields, (grad_output, None, None, None))


class CategoricalLossFunction(KernelFunction):
    """Runs the kernels that `forward` and `backward` of `CategoricalLoss` name."""


_OP = register(CategoricalLoss, CategoricalLossFunction)


def categorical_loss(
    output: Tensor,
    target: Tensor,
    classes: Sequence[int],
    *,
    ordinal: int = 0,
    scores: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "batchmean",
) -> Tensor:
    """The cross-entropy of several categorical columns, whose logits lie side by side in a row.

    Args:
        output: `[B, ..., sum(classes) + 2 * ordinal]`, or with an axis of K samples before B: each
            column's logits, then the ordinal columns' centres, and then their log precisions.
        target: `[B, ..., len(classes)]` class indices, in any real dtype. One that is no class
            makes its loss NaN.
        classes: each column's number of classes.
        ordinal: how many of the first columns have ordered classes, such as a number's bins. Their
            logits get `-precision * (score - centre) ** 2 / 2` added, and `1 / precision` is
            `exp(-log_precision) + 0.001`.
        scores: `[sum(classes[:ordinal])]`, which gets no gradient. A NaN adds nothing to its logit.
        mask, reduction: as for `reconstruction_loss`. "none" gives a loss for each column.
    """
    checks.floating("output", output)
    target = checks.data("target", target, output.device)
    if mask is not None:
        mask = checks.data("mask", mask, output.device)
    if scores is not None:
        scores = checks.data("scores", scores, output.device)
    if type(classes) not in (list, tuple) or any([type(count) is not int for count in classes]):
        classes = checks.counts(
            "classes", classes.tolist() if isinstance(classes, Tensor) else classes
        )
    ints = (checks.choice("reduction", reduction, REDUCTIONS), ordinal, *classes)
    return route(_OP, (output, target, scores, mask), ints, ())[0]
