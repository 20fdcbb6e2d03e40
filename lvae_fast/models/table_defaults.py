"""What `for_data` takes for a table, and what it chooses for one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from ..data import Table
from ..data.containers import container, is_pandas, is_scipy_sparse
from ..data.dependencies import dependencies
from ..data.reading import example, raw_chunks
from ..data.results import joined
from .training_defaults import TrainingDefaults

_STEPS_IN_AN_EPOCH = 64  # which a table has at least, unless it is tiny


def is_table(x: Any, given: Mapping[str, Any]) -> bool:
    """Whether it is asked for, or x is a frame or holds what no other likelihood takes."""
    if "likelihood" in given:
        return given["likelihood"] == Table.kind
    first = example(x)
    if not is_pandas(first):
        return isinstance(first, np.ndarray) and first.dtype.kind in "OUSMm" and first.ndim <= 2
    # The user's own networks are written for the numbers themselves.
    is_numeric = all(dtype.kind in "biuf" for dtype in np.atleast_1d(first.dtypes))
    return not (is_numeric and any(given.get(name) for name in ("encoder", "decoder")))


def table_defaults(x: Any, is_guided: bool) -> tuple[Table, dict[str, Any], TrainingDefaults]:
    """The form, the constructor's arguments and the training defaults."""
    x = joined(raw_chunks(x), None) if isinstance(x, DataLoader | Dataset) else container("x", x)
    x = x.toarray() if is_scipy_sparse(x) else x
    form = Table.of(x)
    likelihood = form.likelihood()
    classes = [len(counts) for counts in likelihood["counts"][: len(form.columns)]]
    determined = dependencies(form.encode("x", x).numpy()[:, : len(classes)], classes)
    rows, is_wide = x.shape[0], len(form.columns) > 48
    # The layers that touch the classes take most of the time, so with many they are narrower.
    has_many_classes = sum(classes[len(form.smooth) :]) > 200 and not is_wide
    arguments: dict[str, Any] = {
        "data_dim": form.shape,
        "likelihood": {**likelihood, "determined": determined},
        "latent_dim": 32 if is_wide else 16,
        "hidden": 256 if is_wide else (64, 128) if has_many_classes else 128,
    }
    if is_guided:
        # A row holds only a few nats, so the usual weights would leave z only the attributes.
        arguments |= {"excitation": 2.0, "reversal": 0.5}
    batch_size = 2 ** round(math.log2(rows / _STEPS_IN_AN_EPOCH))
    batch_size = min(max(batch_size, 16), 128 if rows < 2**16 else 256)
    lr = 5e-3 if has_many_classes and batch_size >= 128 else 2e-3
    return form, arguments, TrainingDefaults(lr=lr, batch_size=batch_size, warmup_epochs=20)
