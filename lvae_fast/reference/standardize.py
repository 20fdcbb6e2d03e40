import torch
from torch import Tensor

from .common import precision

FARTHEST = 1e37  # standard scores beyond this, which may have overflowed, count as this


def standardize(
    x: Tensor, shift: Tensor, scale: Tensor, reach: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The twin of `ops.standardize`."""
    dtype = precision(shift)
    x, scale, reach = x.to(dtype), scale.to(dtype), reach.to(dtype)
    if mask is not None:
        x = torch.where(mask, x, shift)
    score = ((x - shift) / scale).clamp(-FARTHEST, FARTHEST)
    near = torch.where(score > reach, reach, torch.where(score < -reach, -reach, score))
    tail = (score - near).abs().log1p()
    terms = scale.log() + tail
    log_jacobian = (terms if mask is None else torch.where(mask, terms, 0.0)).sum(1)
    return (near + torch.where(score < 0, -tail, tail)).to(shift.dtype), log_jacobian
