from collections.abc import Sequence

import torch
from torch import Tensor

from .labels import class_indices, owners


def class_sums(
    mu: Tensor, y: Tensor, sums: Tensor, n_classes: Sequence[int], decay: float = 1.0
) -> Tensor:
    """The twin of the op that keeps `GuidedVAE`'s class means."""
    index = class_indices(y, n_classes)
    labels = torch.stack([index[:, t] for t in owners(n_classes)], 1)[:, None]
    values = mu.detach()[:, None, : sums.shape[2]].to(sums.dtype)
    classes = torch.arange(sums.shape[1], device=mu.device)[:, None]
    member = (labels == classes) & values.isfinite()
    batch = [torch.where(member, values, 0.0).sum(0), member.sum(0).to(sums.dtype)]
    return decay * sums + torch.stack(batch)
