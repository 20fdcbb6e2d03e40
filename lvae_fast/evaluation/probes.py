"""Fresh classifiers that read attributes from latent coordinates.

The adversary that a model trained against, like a linear probe, misses what a new MLP finds.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

from ..layers import Guidance
from ..reference.labels import MISSING
from .report import AttributeReport

_TRAINING_ROWS = 6000


def probe(features: np.ndarray, labels: np.ndarray, seed: int, of_labels: bool = False) -> float:
    """The balanced accuracy on half the labelled rows of a classifier trained on the other half."""
    classes, counts = np.unique(labels[labels != MISSING], return_counts=True)
    classes = classes[counts >= 4]
    if len(classes) < 2:
        return math.nan
    if features.shape[1] == 0:
        return 1 / len(classes)
    rows = np.flatnonzero(np.isin(labels, classes))
    train, test = train_test_split(rows, test_size=0.5, stratify=labels[rows], random_state=seed)
    if of_labels:
        classifier = DecisionTreeClassifier(
            class_weight="balanced", max_leaf_nodes=32, random_state=seed
        )
    else:
        # Drawing each class equally often makes a rare one count, and fixes the number of steps.
        random, each = np.random.default_rng(seed), _TRAINING_ROWS // len(classes) + 1
        train = np.concatenate(
            [np.resize(random.permutation(train[labels[train] == k]), each) for k in classes]
        )
        network = MLPClassifier((64, 64), learning_rate_init=3e-3, max_iter=30, random_state=seed)
        classifier = make_pipeline(StandardScaler(), network)
    with warnings.catch_warnings(), threadpool_limits(1, "blas"):  # small products
        warnings.simplefilter("ignore", ConvergenceWarning)
        classifier.fit(features[train], labels[train])
    return float(balanced_accuracy_score(labels[test], classifier.predict(features[test])))


def attribute_reports(
    guidance: Guidance,
    z: np.ndarray,
    mu: np.ndarray,
    residual: np.ndarray,
    labels: np.ndarray,
    seed: int,
    names: Sequence[Any] | None = None,
) -> list[AttributeReport]:
    """`labels` are class indices."""
    reports = []
    for t, count in enumerate(guidance.n_classes):
        own, y = guidance.coordinates(t), labels[:, t]
        accuracy, leak, leak_mu, leak_residual = (
            probe(x, y, seed)
            for x in (z[:, own], np.delete(z, own, 1), np.delete(mu, own, 1), residual)
        )
        floor = probe(np.delete(labels, t, 1), y, seed, of_labels=True)
        reports.append(
            AttributeReport(
                accuracy, leak, leak_mu, floor, 1 / count, leak_residual, names[t] if names else t
            )
        )
    return reports
