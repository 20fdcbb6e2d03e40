from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.scaling import Moments
from ..models import CVAE, GuidedVAE
from ..models.batch import as_batch
from ..models.condition import Classes
from ..models.core import Autoencoder
from ..models.modes import mode
from ..ops import checks
from ..reference.labels import class_indices
from ..training.sources import Data
from .report import ClassReport, Report

_ROWS = 512  # at a time
_LEAST_SAMPLES = 2000  # for each class


@torch.no_grad()
def evaluate(
    model: Autoencoder,
    x: Any,
    y: Any = None,
    *,
    mask: Any = None,
    size_factor: Any = None,
    factors: Any = None,
    seed: int = 0,
) -> Report:
    """A printable report on held-out data. It changes neither the model nor torch's generator.

    Args:
        x, y, mask, size_factor: as for `fit`.
        factors: `[rows, F]`, the true factors of variation, for MIG, SAP and DCI.
    """
    data = Data.checked(model, x, y, mask, size_factor)
    if not len(data.x):
        raise ValueError("x has no rows")
    model.check_values(*data)
    truth = None if factors is None else _checked_factors(factors, len(data.x))
    generator = torch.Generator(model.anchor.device).manual_seed(seed)
    with mode(model, training=False):
        parts = [
            _encode(model, piece, generator) for piece in _pieces(data, torch.arange(len(data.x)))
        ]
        nll, kl, z, mu, offset = (
            torch.cat(each).cpu().double().numpy() for each in zip(*parts, strict=True)
        )
        by_class = isinstance(model, CVAE) and isinstance(model.condition, Classes)
        classes = _class_reports(model, data, generator) if by_class else []

    # scikit-learn takes a second to import, so it waits until it is needed.
    attributes, scores = [], None
    if isinstance(model, GuidedVAE) and data.y is not None:
        from .probes import attribute_reports

        labels = class_indices(data.y.cpu(), model.n_classes).long().numpy()
        attributes = attribute_reports(model.guidance, z, mu, labels, seed)
    if truth is not None:
        from .disentanglement import disentanglement

        scores = disentanglement(mu, truth, seed)
    active, mean_nll, mean_kl = (
        int((offset.var(0) > 0.01).sum()),
        float(nll.mean()),
        float(kl.sum(1).mean()),
    )
    return Report(
        len(nll),
        -mean_nll - mean_kl,
        mean_nll,
        mean_kl,
        kl.mean(0),
        active,
        active == 0,
        classes,
        attributes,
        scores,
    )


def _checked_factors(factors: Any, rows: int) -> np.ndarray:
    factors = checks.data("factors", factors).cpu().double()
    factors = factors[:, None] if factors.ndim == 1 else factors
    if factors.ndim != 2 or len(factors) != rows or rows < 4:
        raise ValueError(
            f"factors must have shape ({rows}, factors) and 4 rows or more, not "
            f"{tuple(factors.shape)}"
        )
    checks.within("factors", factors, "must be finite")
    for (column,) in (factors == factors[0]).all(0).nonzero()[:1].tolist():
        raise ValueError(f"factors is constant in column {column}")
    return factors.numpy()


def _pieces(data: Data, rows: Tensor) -> Iterator[Data]:
    return map(data.take, rows.split(_ROWS))


def _encode(model: Autoencoder, data: Data, generator: torch.Generator) -> tuple[Tensor, ...]:
    """For each row: nll, each coordinate's KL, z, mu, and mu less the prior's mean."""
    terms = model.terms(as_batch(model, *data.to(model.anchor.device)), generator=generator)
    offset = terms.mu if terms.prior_mu is None else terms.mu - terms.prior_mu
    return terms.nll, terms.kl, terms.z, terms.mu, offset


def _class_reports(model: Any, data: Data, generator: torch.Generator) -> list[ClassReport]:
    assert data.y is not None
    labels, index = data.y.cpu().long().reshape(len(data.y), -1).unique(dim=0, return_inverse=True)
    reports = []
    for k, label in enumerate(labels.tolist()):
        rows, real, drawn = (index == k).nonzero()[:, 0], None, None
        for piece in _pieces(data, rows):
            real = Moments.of(piece.x, piece.mask).merged(real)
        repeated = rows.repeat(-(-_LEAST_SAMPLES // len(rows)))
        for piece in _pieces(data, repeated):
            piece = piece.to(model.anchor.device)
            drawn = Moments.of(
                model.sample(piece.y, size_factor=piece.size_factor, generator=generator)
            ).merged(drawn)
        assert real is not None and drawn is not None
        means = [
            torch.where(m.number > 0, m.mean, torch.nan).flatten().numpy() for m in (real, drawn)
        ]
        spreads = [(m.squares / m.number).sqrt().flatten().numpy() for m in (real, drawn)]
        reports.append(
            ClassReport(tuple(label), len(rows), means[0], means[1], spreads[0], spreads[1])
        )
    return reports
