"""Moves points a little, until every class of every attribute has the same distribution.

This is iterative distribution transfer (Pitié, Kokaram and Dahyot 2005). Each step turns the points
to new axes, and moves each class's quantiles along each axis to their mean over the classes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

# The shares of a normal distribution below -2, -1.6, ..., 2 standard deviations.
_LEVELS = np.array([0.023, 0.055, 0.115, 0.212, 0.345, 0.5, 0.655, 0.788, 0.885, 0.945, 0.977])
_ROTATIONS = 7  # which are applied in turn, on top of each other, so that no axes come twice
_LEAST_ROWS = 50  # of a class that is moved
_MOST_STEPS = 500
# Two samples of one distribution have a `_distance` of about 3. Going well below that pays, because
# random axes show little of a difference that a probe finds.
_CLOSE_ENOUGH = 0.6


class Step(NamedTuple):
    attribute: int
    classes: np.ndarray
    quantiles: np.ndarray
    """`[class, axis, level]`, of `classes` and then of their mean."""


class Alignment(NamedTuple):
    """Points are `[row, axis]`, and `weights` are each attribute's memberships, `[class, row]`."""

    rotations: np.ndarray
    steps: Sequence[Step]

    @staticmethod
    def of(points: np.ndarray, weights: Sequence[np.ndarray]) -> "Alignment":
        """Each step goes to the attribute whose classes were last seen to differ most."""
        size, random = points.shape[1], np.random.default_rng(0)
        rotations = np.linalg.qr(random.normal(size=(_ROTATIONS, size, size)))[0]
        members = [_members(each) for each in weights]
        distances = np.array([np.inf if len(each) > 1 and size else 0 for each in members])
        steps: list[Step] = []
        turned = points.T
        while len(steps) < _MOST_STEPS and distances.max() > _CLOSE_ENOUGH:
            attribute = int(distances.argmax())
            turned = rotations[len(steps) % _ROTATIONS] @ turned
            classes, rows = zip(*members[attribute].items(), strict=True)
            counts = np.array([len(each) for each in rows])
            own = np.stack([_quantiles(turned[:, each]) for each in rows])
            quantiles = np.concatenate([own, np.average(own, 0, counts)[None]])
            steps.append(Step(attribute, np.array(classes), quantiles.astype(np.float32)))
            turned += _shift(turned, weights, steps[-1])
            # One set of axes may miss what the next finds, so the estimate moves slowly.
            seen, before = _distance(quantiles, counts), distances[attribute]
            distances[attribute] = seen if np.isinf(before) else 0.8 * before + 0.2 * seen
        return Alignment(rotations, steps)

    def __call__(self, points: np.ndarray, weights: Sequence[np.ndarray]) -> np.ndarray:
        turned, whole_turn = points.T, np.eye(points.shape[1])
        for i, step in enumerate(self.steps):
            rotation = self.rotations[i % len(self.rotations)]
            turned, whole_turn = rotation @ turned, rotation @ whole_turn
            turned += _shift(turned, weights, step)
        return turned.T @ whole_turn

    def arrays(self) -> dict[str, np.ndarray]:
        """For a file."""
        size = self.rotations.shape[1]
        return {
            "rotations": self.rotations,
            "steps": np.array([(s.attribute, len(s.classes)) for s in self.steps], np.int64),
            "classes": np.concatenate([np.empty(0, np.int64), *(s.classes for s in self.steps)]),
            "quantiles": np.concatenate(
                [np.empty((0, size, len(_LEVELS)), np.float32), *(s.quantiles for s in self.steps)]
            ),
        }

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> "Alignment":
        attributes, counts = arrays["steps"].reshape(-1, 2).T
        classes = np.split(arrays["classes"], counts.cumsum())[:-1]
        quantiles = np.split(arrays["quantiles"], (counts + 1).cumsum())[:-1]
        return Alignment(arrays["rotations"], list(map(Step, attributes, classes, quantiles)))


def _members(weights: np.ndarray) -> dict[int, np.ndarray]:
    """The rows of each class that has enough of them."""
    labels = weights.argmax(0)
    rows = {k: np.flatnonzero(labels == k) for k in range(len(weights))}
    return {k: each for k, each in rows.items() if len(each) >= _LEAST_ROWS}


def _quantiles(values: np.ndarray) -> np.ndarray:
    return np.sort(values, 1)[:, (_LEVELS * values.shape[1]).astype(int)]


def _shift(turned: np.ndarray, weights: Sequence[np.ndarray], step: Step) -> np.ndarray:
    """Between quantiles a class's shift is interpolated, and beyond them it is constant."""
    shift, mean = np.zeros_like(turned), step.quantiles[-1]
    for k, own in zip(step.classes, step.quantiles[:-1], strict=True):
        rows = np.flatnonzero(weight := weights[step.attribute][k])
        moves = list(map(np.interp, turned[:, rows], own, mean - own))
        shift[:, rows] += weight[rows] * moves
    return shift


def _distance(quantiles: np.ndarray, counts: np.ndarray) -> float:
    """The classes' mean squared shift, in squared standard errors of their means."""
    own, mean = quantiles[:-1], quantiles[-1]
    variance = ((mean[:, -1] - mean[:, 0]) ** 2).mean() / 16 + 1e-12
    return float(counts @ ((own - mean) ** 2).mean((1, 2)) / variance / (len(counts) - 1))
