import torch
from torch import Tensor

from .common import precision

LEAST_LOGVAR = -30.0


def confine(
    z: Tensor, logvar: Tensor, beta: Tensor | None, reach: float, sharpness: float, most: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The twin of `ops.confine`."""
    dtype = precision(z)
    near = torch.where(z.abs() > reach, z.detach().clamp(-reach, reach), z)
    penalty = (z.to(dtype) - near.to(dtype)).square().sum() / max(z.shape[0], 1)
    precisions = (-logvar.detach().to(dtype).clamp(min=LEAST_LOGVAR)).exp()
    square = (precisions - 1).sum(1, keepdim=True) * sharpness
    square = square if beta is None else square * beta.detach()
    return near, penalty, square.clamp(1, most**2).sqrt()
