"""How cleanly latent coordinates line up with known factors. Every score is from 0 to 1.

For discrete factors, MIG is that of disentanglement_lib (Locatello et al. 2019). SAP is its form
for continuous factors, and DCI has regression forests where it has boosted classifiers.
"""

import numpy as np
from scipy.stats import entropy
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import mutual_info_score

from .report import Disentanglement

_BINS = 20


def _binned(column: np.ndarray) -> np.ndarray:
    """Each value's bin, of `_BINS` that are equally wide, as in disentanglement_lib."""
    return np.digitize(column, np.linspace(column.min(), column.max(), _BINS + 1)[1:-1])


def _classes(factor: np.ndarray) -> np.ndarray:
    """A discrete factor keeps its values, however many or rare. A continuous one is binned."""
    values, index, counts = np.unique(factor, return_inverse=True, return_counts=True)
    is_discrete = len(values) <= _BINS or np.median(counts) > 2 or (values == values.round()).all()
    return index if is_discrete else _binned(factor)


def _gap(scores: np.ndarray) -> float:
    """For `[coordinate, factor]`: the mean lead of each factor's best coordinate over the next."""
    ranked = np.sort(np.pad(scores, ((1, 0), (0, 0))), 0)
    return float((ranked[-1] - ranked[-2]).mean())


def _concentration(importance: np.ndarray) -> float:
    """One less the entropy of each row, weighted by the row's total."""
    rows = importance[importance.sum(1) > 0]
    if len(rows) == 0 or rows.shape[1] == 1:
        return float(len(rows) > 0)
    return float(np.average(1 - entropy(rows, base=rows.shape[1], axis=1), weights=rows.sum(1)))


def disentanglement(mu: np.ndarray, factors: np.ndarray, seed: int) -> Disentanglement:
    codes, truths = [_binned(c) for c in mu.T], [_classes(f) for f in factors.T]
    information = np.array(
        [[mutual_info_score(c, f) / entropy(np.bincount(f)) for f in truths] for c in codes]
    )

    def standard(x: np.ndarray) -> np.ndarray:
        return (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1)

    explained = (standard(mu).T @ standard(factors) / len(mu)) ** 2

    train, test = np.array_split(np.random.default_rng(seed).permutation(len(mu))[:10_000], 2)
    forests = [
        RandomForestRegressor(20, max_depth=10, random_state=seed).fit(mu[train], f[train])
        for f in factors.T
    ]
    importance = np.stack([forest.feature_importances_ for forest in forests], 1)
    fits = [
        max(forest.score(mu[test], f[test]), 0)
        for forest, f in zip(forests, factors.T, strict=True)
    ]
    return Disentanglement(
        _gap(information),
        _gap(explained),
        _concentration(importance),
        _concentration(importance.T),
        float(np.mean(fits)),
    )
