"""What `evaluate` returns, and how it prints."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

_ATTRIBUTE_COLUMNS = {
    "from z_t": "accuracy",
    "leak in z": "leak",
    "leak in mu": "leak_mu",
    "leak in residual": "leak_residual",
    "floor": "floor",
    "chance": "chance",
}
_FEATURE_COLUMNS = ("data mean", "sample mean", "data spread", "sample spread")


@dataclasses.dataclass(frozen=True)
class ClassReport:
    """The rows of one class, beside samples for it. Each array has a value for each feature."""

    label: tuple[Any, ...]
    rows: int
    data_mean: np.ndarray
    sample_mean: np.ndarray
    data_spread: np.ndarray
    sample_spread: np.ndarray

    @property
    def mean_error(self) -> float:
        """The distance between the means, in data spreads: the median over the features."""
        return self._in_spreads(abs(self.sample_mean - self.data_mean))

    @property
    def spread_ratio(self) -> float:
        """The samples' spread over the data's: the median over the features."""
        return self._in_spreads(self.sample_spread)

    def _in_spreads(self, values: np.ndarray) -> float:
        varies = self.data_spread > 0
        return (
            float(np.median(values[varies] / self.data_spread[varies])) if varies.any() else np.nan
        )


@dataclasses.dataclass(frozen=True)
class ColumnReport:
    """One column of a table, beside as many samples for the same conditions."""

    name: Any
    distance: float
    """From 0 to 1: Kolmogorov-Smirnov for numbers, and total variation for categories."""
    chance: float
    """The same between two sets of samples, which is what a perfect model would show."""
    data_missing: float
    """With the next, the share of the cells that are missing."""
    sample_missing: float
    data_classes: int
    """With the next, how many of the categories or bins occur."""
    sample_classes: int


@dataclasses.dataclass(frozen=True)
class PairReport:
    """The total variation of two columns' joint table, and its `chance` as for one column."""

    names: tuple[Any, Any]
    distance: float
    chance: float


@dataclasses.dataclass(frozen=True)
class AttributeReport:
    """Balanced accuracies, from 0 to 1, of fresh probes. NaN if a class has too few labels."""

    accuracy: float
    """From the attribute's own coordinates of sampled z."""
    leak: float
    """From the other coordinates of sampled z."""
    leak_mu: float
    """From the other coordinates of mu."""
    floor: float
    """From the other attributes' labels: what the leak may be with no fault of the model's."""
    chance: float
    leak_residual: float
    """From `GuidedVAE.residual`."""
    name: Any
    """The attribute's column of y, or its position."""


@dataclasses.dataclass(frozen=True)
class Disentanglement:
    mig: float
    """Mutual information gap (Chen et al. 2018)."""
    sap: float
    """Separated attribute predictability (Kumar et al. 2018)."""
    disentanglement: float
    """With the next two, DCI (Eastwood and Williams 2018)."""
    completeness: float
    informativeness: float


@dataclasses.dataclass(frozen=True)
class Report:
    """Means over the rows, in nats."""

    rows: int
    elbo: float
    """-(nll + kl). With "squared_error" it is no bound on a likelihood."""
    nll: float
    kl: float
    kl_per_coordinate: np.ndarray
    active_units: int
    """Coordinates whose mu, less the prior's mean, has a variance above 0.01."""
    collapsed: bool
    """Whether z carries next to nothing: no unit is active."""
    classes: list[ClassReport]
    attributes: list[AttributeReport]
    disentanglement: Disentanglement | None
    columns: Sequence[ColumnReport] = ()
    """Of a table, in its order."""
    worst_pairs: Sequence[PairReport] = ()
    """Of a table, the furthest above chance first."""

    def __str__(self) -> str:
        lines = [
            f"{self.rows} rows: ELBO {self.elbo:.2f}, NLL {self.nll:.2f}, KL {self.kl:.2f}",
            f"KL per coordinate: {_numbers(self.kl_per_coordinate, '.2f', 32)}",
            f"active units: {self.active_units} of {len(self.kl_per_coordinate)}"
            + (" (posterior collapse: the decoder ignores z)" if self.collapsed else ""),
        ]
        if self.classes:
            shown = _FEATURE_COLUMNS if len(self.classes[0].data_mean) <= 3 else ()
            header = ["class", "rows", *shown, "mean error", "spread ratio"]
            cells = [
                [
                    ",".join(map(str, c.label)),
                    str(c.rows),
                    *(_numbers(getattr(c, name.replace(" ", "_")), ".3g", 3) for name in shown),
                    f"{c.mean_error:.2f} sd",
                    f"{c.spread_ratio:.2f}",
                ]
                for c in self.classes
            ]
            lines += _table([header, *cells])
        if self.columns:
            header = ["column", "distance", "by chance", "missing: data", "samples"]
            cells = [
                [
                    str(c.name),
                    *(f"{v:.3f}" for v in (c.distance, c.chance)),
                    *(f"{v:.1%}" for v in (c.data_missing, c.sample_missing)),
                    *map(str, (c.data_classes, c.sample_classes)),
                ]
                for c in self.columns
            ]
            lines += _table([[*header, "classes: data", "samples"], *cells])
        if self.worst_pairs:
            cells = [
                [" and ".join(map(str, p.names)), f"{p.distance:.3f}", f"{p.chance:.3f}"]
                for p in self.worst_pairs[:5]
            ]
            lines += _table([["worst pairs", "distance", "by chance"], *cells])
        if self.attributes:
            header = ["attribute", *_ATTRIBUTE_COLUMNS]
            cells = [
                [
                    str(a.name),
                    *(f"{getattr(a, field):.1%}" for field in _ATTRIBUTE_COLUMNS.values()),
                ]
                for a in self.attributes
            ]
            lines += _table([header, *cells])
        if (d := self.disentanglement) is not None:
            lines.append(
                f"MIG {d.mig:.2f}, SAP {d.sap:.2f}, DCI {d.disentanglement:.2f} / "
                f"{d.completeness:.2f} / {d.informativeness:.2f}"
            )
        return "\n".join(lines)

    __repr__ = __str__


def _numbers(values: np.ndarray, spec: str, most: int) -> str:
    return " ".join(format(value, spec) for value in values[:most]) + " ..." * (len(values) > most)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]
