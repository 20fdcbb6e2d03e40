import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .common import precision, reduce

_LEAST_VARIANCE = 1e-3


def parabola_precision(log_precision: Tensor) -> Tensor:
    """`1 / (exp(-log_precision) + 0.001)`, with a finite gradient everywhere."""
    return torch.sigmoid(log_precision + math.log(_LEAST_VARIANCE)) / _LEAST_VARIANCE


def _column_logits(
    output: Tensor, classes: Sequence[int], ordinal: int, scores: Tensor | None
) -> list[Tensor]:
    """Each column's logits, with the parabolas of the ordinal ones added."""
    *columns, centres, log_precisions = output.split([*classes, ordinal, ordinal], -1)
    logits = list(columns)  # torch 2.11 compiles a starred target as a tuple
    if scores is None:
        return logits
    for c, own in enumerate(scores.detach().to(output.dtype).split(list(classes[:ordinal]))):
        gap = torch.where(own.isnan(), 0.0, own - centres[..., c, None])
        logits[c] = logits[c] - 0.5 * parabola_precision(log_precisions[..., c, None]) * gap**2
    return logits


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
    """The twin of `lvae_fast.ops.categorical_loss`."""
    dtype, sampled = precision(output), output.ndim > target.ndim
    output, target = output.to(dtype), target.detach().to(dtype)
    if mask is not None:
        # Selecting the inputs as well keeps a masked NaN out of the gradients.
        mask = mask.bool().expand(target.shape)
        owners = [c for c, count in enumerate(classes) for _ in range(count)]
        output = torch.where(mask[..., owners + 2 * list(range(ordinal))], output, 0.0)
        target = torch.where(mask, target, 0.0)
    terms = []
    for c, logits in enumerate(_column_logits(output, classes, ordinal, scores)):
        chosen = target[..., c, None] == torch.arange(classes[c], device=output.device)
        # A label that is no class makes the loss and the gradient NaN.
        logits = logits * torch.where(chosen.any(-1, keepdim=True), 1.0, torch.nan)
        log_shares = logits.log_softmax(-1)
        terms.append(-torch.where(chosen, log_shares, 0 * log_shares.exp()).sum(-1))
    values = torch.stack(terms, -1)
    return reduce(values if mask is None else torch.where(mask, values, 0.0), reduction, sampled)
