"""Fresh classifiers that read attributes from latent coordinates.

The adversary that a model trained against, like a linear probe, misses what a new MLP finds.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

from ..layers import Guidance
from ..reference.labels import MISSING
from .classifier import Classifier
from .report import AttributeReport

_LEAST_ROWS = 4  # of a class that is scored


@torch.inference_mode(False)
def probe(features: np.ndarray, labels: np.ndarray, seed: int, of_labels: bool = False) -> float:
    """The balanced accuracy on half the labelled rows of a classifier trained on the other half.

    With `of_labels`, the features are other attributes' labels, which a decision tree reads.
    """
    classes, counts = np.unique(labels[labels != MISSING], return_counts=True)
    classes = classes[counts >= _LEAST_ROWS]
    if len(classes) < 2 or not np.isfinite(features).all():
        return math.nan
    if features.shape[1] == 0:
        return 1 / len(classes)
    rows, labels = np.flatnonzero(np.isin(labels, classes)), classes.searchsorted(labels)
    train, test = train_test_split(rows, test_size=0.5, stratify=labels[rows], random_state=seed)
    if of_labels:
        tree = DecisionTreeClassifier(class_weight="balanced", max_leaf_nodes=32, random_state=seed)
        classifier = tree.fit(features[train], labels[train])
    else:
        classifier = Classifier(features[train], labels[train], seed)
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
