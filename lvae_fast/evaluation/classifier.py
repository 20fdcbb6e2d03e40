"""A small MLP classifier, trained as one recorded program so that its steps need no Python."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from ..ops.adam import Update, schedule_row
from ..ops.batches import gather
from ..ops.categorical_loss import categorical_loss
from ..ops.mlp import mlp
from ..ops.program import Link, Program
from ..ops.recording import recording
from ..training.schedules import learning_rates

_HIDDEN, _ACTIVATIONS = (64, 64), ("relu", "relu", "identity")
_STEPS, _BATCH = 600, 128
_LEARNING_RATE, _DECAY = 1e-2, 0.5  # as for `fit`


class Classifier:
    """Learns class indices from features, with every class drawn equally often."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, seed: int) -> None:
        random, classes = np.random.default_rng(seed), int(labels.max()) + 1
        spread = features.std(0)
        # A feature that varies by rounding alone would become noise.
        varies = spread > 1e-12 * abs(features).max(0)
        self._mean, self._scale = features.mean(0), np.where(varies, spread, 1)
        self._weights, self._biases = [], []
        for inputs, outputs in itertools.pairwise([features.shape[1], *_HIDDEN, classes]):
            bound = math.sqrt(6 / (inputs + outputs))  # Glorot's
            self._weights.append(_tensor(random.uniform(-bound, bound, (outputs, inputs))))
            self._biases.append(_tensor(random.uniform(-bound, bound, outputs)))
        batches = torch.from_numpy(_balanced_batches(labels, random))
        self._train(self._standardised(features), _tensor(labels[:, None]), batches)

    def predict(self, features: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self._logits(self._standardised(features)).argmax(1).numpy()

    def _standardised(self, features: np.ndarray) -> Tensor:
        return _tensor((features - self._mean) / self._scale)

    def _logits(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return mlp(x, self._weights, self._biases, _ACTIVATIONS)

    def _train(self, x: Tensor, labels: Tensor, batches: Tensor) -> None:
        rates = learning_rates(0, _STEPS, _STEPS, _LEARNING_RATE, _DECAY)
        schedules = torch.from_numpy(np.stack(schedule_row(np.arange(1, _STEPS + 1), rates), 1))
        rows, schedule = torch.empty_like(batches[0]), torch.empty_like(schedules[:1])
        batch, target = x.new_empty(_BATCH, x.shape[1]), x.new_empty(_BATCH, 1)
        parameters = [p.requires_grad_() for p in self._weights + self._biases]
        with torch.enable_grad(), recording() as launches:
            launches += [gather(x, rows, batch), gather(labels, rows, target)]
            loss = categorical_loss(self._logits(batch), target, [len(parameters[-1])])
            grads = torch.autograd.grad(loss, parameters)
        updates = [
            Update(p, grad, first=torch.zeros_like(p), second=torch.zeros_like(p), rate=1.0)
            for p, grad in zip(parameters, grads, strict=True)
        ]
        inputs = [Link(batches, rows), Link(schedules, schedule)]
        Program(x, launches, updates, schedule, inputs=inputs).run(_STEPS)


def _balanced_batches(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The rows of each step. A rare class's rows repeat, so that it counts as much as any other."""
    classes = np.unique(labels)
    each = math.ceil(_STEPS * _BATCH / len(classes))
    rows = [np.resize(random.permutation(np.flatnonzero(labels == k)), each) for k in classes]
    return random.permutation(np.concatenate(rows))[: _STEPS * _BATCH].reshape(_STEPS, _BATCH)


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))
