"""A model's metrics on held-out data."""

import torch

from ..models.modes import mode
from .objective import Objective
from .sources import Source, batches_for


@torch.no_grad()
def validate(objective: Objective, source: Source, beta: float) -> dict[str, float]:
    """The mean of each metric."""
    model, rows, sums = objective.model, 0, []
    with mode(model, training=False):
        for data in batches_for(model, source):
            sums.append(torch.stack(objective(model, data, beta)) * len(data.x))
            rows += len(data.x)
    totals = torch.stack(sums).cpu().double().sum(0) if sums else 0.0
    means = source.world.total(totals) / source.world.total(rows)
    return dict(zip(model.metric_names, means.tolist(), strict=True))
