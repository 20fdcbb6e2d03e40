from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Data, Labels, Stream, Table
from ..data.containers import is_pandas
from ..data.loaders import seeded
from ..data.names import row_positions
from ..likelihoods.feature_summary import FeatureSummary
from ..models import GuidedVAE
from ..models.batch import as_batch, as_conditions
from ..models.condition import Classes
from ..models.core import Autoencoder
from ..models.generation import generate
from ..models.method_call import rows_at_once
from ..models.modes import mode
from ..ops import checks
from ..reference.labels import class_indices
from .report import ClassReport, Report
from .table import TableComparison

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
    source = model.schema.open(x, y, mask, size_factor)
    if factors is not None and isinstance(source, Stream) and source.shuffles:
        raise ValueError(
            "factors go with x row by row, so x must not be a DataLoader that shuffles"
        )
    generator = torch.Generator(model.anchor.device).manual_seed(seed)
    form = model.schema.x
    table = TableComparison(model, form, generator) if isinstance(form, Table) else None
    by_class = _ByClass(model) if isinstance(model.condition, Classes) and not table else None
    # Only the probes need a code for every row.
    needs_codes = isinstance(model, GuidedVAE) or factors is not None
    summary, codes, attribute_labels = None, [], []
    chunks = source.chunks(rows_at_once(model), lambda data: model.check_values(*data))
    with mode(model, training=False):
        for data, _ in seeded(lambda: chunks, seed) if source.may_vary else chunks:
            nll, kl, z, mu, logvar, offset = _encode(model, data, generator)
            summary = FeatureSummary.of(torch.cat([nll[:, None], kl, offset], 1)).merged(summary)
            if needs_codes:
                codes.append(torch.stack([z, mu, logvar]).cpu())
            if table:
                table.add(data)
            if by_class:
                by_class.add(data)
            elif isinstance(model, GuidedVAE) and data.y is not None:
                attribute_labels.append(class_indices(data.y.cpu(), model.n_classes))
        if summary is None:
            raise ValueError("x has no rows")
        classes = by_class.reports(generator) if by_class else []
    rows = int(summary.number[0])
    truth = None if factors is None else _checked_factors(factors, rows, source.labels)
    all_codes = torch.cat(codes, 1).double() if codes else torch.empty(3, 0, device="cpu")
    all_z, all_mu, _ = all_codes.numpy()

    # scikit-learn takes a second to import, so it waits until it is needed.
    attributes, scores = [], None
    if isinstance(model, GuidedVAE):
        from .probes import attribute_reports

        labels = torch.cat(attribute_labels).long().numpy()
        residual = model.residual_of(*all_codes[1:]).numpy()
        names = model.schema.y.names if model.schema.y else None
        attributes = attribute_reports(model.guidance, all_z, all_mu, residual, labels, seed, names)
    if truth is not None:
        from .disentanglement import disentanglement

        scores = disentanglement(all_mu, truth, seed)
    each_kl = summary.mean[1 : 1 + model.latent_dim].numpy()
    mean_nll, mean_kl = float(summary.mean[0]), float(each_kl.sum())
    active = int((summary.squares[-model.latent_dim :] / rows > 0.01).sum())
    return Report(
        rows,
        -mean_nll - mean_kl,
        mean_nll,
        mean_kl,
        each_kl,
        active,
        active == 0,
        classes,
        attributes,
        scores,
        columns=table.column_reports() if table else (),
        worst_pairs=table.pair_reports() if table else (),
    )


def _checked_factors(factors: Any, rows: int, index: Any) -> np.ndarray:
    order = row_positions("factors", factors.index if is_pandas(factors) else None, "x", index)
    factors = checks.data("factors", factors).cpu().double()
    factors = factors if order is None else factors[order]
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


def _encode(model: Autoencoder, data: Data, generator: torch.Generator) -> tuple[Tensor, ...]:
    """For each row: nll, each coordinate's KL, z, mu, logvar, and mu less the prior's mean."""
    terms = model.terms(as_batch(model, *data.to(model.anchor.device)), generator=generator)
    offset = terms.mu if terms.prior_mu is None else terms.mu - terms.prior_mu
    return terms.nll, terms.kl, terms.z, terms.mu, terms.logvar, offset


class _ByClass:
    """A summary of a CVAE's real rows in each class, to set beside one of its samples."""

    def __init__(self, model: Autoencoder) -> None:
        self.model = model
        self.summaries: dict[tuple[int, ...], FeatureSummary] = {}
        # What the class's rows are drawn from: x has no columns.
        self.conditions: dict[tuple[int, ...], list[Data]] = {}

    def add(self, data: Data) -> None:
        assert data.y is not None
        labels, index = (
            data.y.cpu().long().reshape(len(data.y), -1).unique(dim=0, return_inverse=True)
        )
        for k, label in enumerate(map(tuple, labels.tolist())):
            x, y, mask, size_factor = data.take((index == k).nonzero()[:, 0])
            self.summaries[label] = FeatureSummary.of(x, mask).merged(self.summaries.get(label))
            conditions = Data(x.new_empty(len(x), 0), y, None, size_factor)
            self.conditions.setdefault(label, []).append(conditions)

    def reports(self, generator: torch.Generator) -> list[ClassReport]:
        return [self._report(label, generator) for label in sorted(self.summaries)]

    def _report(self, label: tuple[int, ...], generator: torch.Generator) -> ClassReport:
        model, real, drawn = self.model, self.summaries[label], None
        columns: Any = zip(*self.conditions[label], strict=True)
        conditions = Data(*(None if parts[0] is None else torch.cat(parts) for parts in columns))  # type: ignore[arg-type]
        count = len(conditions.x)
        repeated = torch.arange(count, device="cpu").repeat(-(-_LEAST_SAMPLES // count))
        for rows in repeated.split(rows_at_once(model)):
            _, c, _, size_factor = conditions.take(rows)
            c = as_conditions(model, c, len(rows))
            samples = generate(model, len(rows), c, size_factor, True, generator)
            drawn = FeatureSummary.of(samples).merged(drawn)
        assert drawn is not None
        both = (real, drawn)
        means = [torch.where(m.number > 0, m.mean, torch.nan).flatten().numpy() for m in both]
        spreads = [(m.squares / m.number).sqrt().flatten().numpy() for m in both]
        form = model.schema.y
        shown = form.classes_of(label) if isinstance(form, Labels) else label
        return ClassReport(shown, count, means[0], means[1], spreads[0], spreads[1])
