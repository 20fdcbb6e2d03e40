"""What `for_data` chooses for a matrix of counts."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..data import Numbers, Schema
from ..data.containers import is_pandas, is_scipy_sparse
from ..data.reading import example
from ..likelihoods import LIKELIHOODS
from ..likelihoods.feature_summary import FeatureSummary
from ..likelihoods.negative_binomial import NegativeBinomial
from .training_defaults import TrainingDefaults

# From so many rows up: the networks' width and the training defaults. A warm-up keeps z in use
# where rows differ only faintly. With few rows it would, like wide networks, fill z with noise.
_BY_ROWS = {
    0: (32, TrainingDefaults(lr=6e-3)),
    1000: (64, TrainingDefaults(lr=3e-3, warmup_epochs=20)),
    10_000: (128, TrainingDefaults(lr=1e-3, warmup_epochs=20)),
}
_CHUNKS = 8  # that are looked at; `fit` checks the rest
_LEAST_FRAME_COLUMNS = 100  # a narrower frame is a table
_LEAST_LIBRARY = 50  # dense features, for a row's total to say more of its depth than of its kind


def are_counts(x: Any, given: Mapping[str, Any]) -> bool:
    """Whether a count likelihood is asked for, or x is a matrix that looks like counts."""
    if "likelihood" in given:
        kind = LIKELIHOODS.get(name) if isinstance(name := given["likelihood"], str) else None
        return kind is not None and kind.takes_size_factor
    first = example(x)
    if len(first.shape) != 2:
        return False
    if is_pandas(first):
        is_wide = first.shape[1] >= _LEAST_FRAME_COLUMNS
        return is_wide and all(d.kind in "iuf" for d in first.dtypes) and _look_like_counts(x)
    return not (isinstance(first, np.ndarray) and first.dtype.kind not in "iuf") and (
        _look_like_counts(x)
    )


def count_defaults(
    x: Any, given: Mapping[str, Any]
) -> tuple[Numbers, dict[str, Any], TrainingDefaults]:
    """The form, the constructor's arguments and the training defaults."""
    form = Numbers.of(x)
    features = math.prod(form.shape)
    rows = getattr(Schema(form).open(x), "rows", None) or math.inf  # a loader does not say
    hidden, training = _BY_ROWS[max(least for least in _BY_ROWS if least <= rows)]
    likelihood = {
        "name": given.get("likelihood", NegativeBinomial.name),
        "library_size": features >= _LEAST_LIBRARY or (_is_sparse(x) and features > 1),
    }
    arguments = {
        "data_dim": form.shape,
        "likelihood": likelihood,
        "latent_dim": min(features, 10),
        "hidden": hidden,
    }
    return form, arguments, training


def _is_sparse(x: Any) -> bool:
    return is_scipy_sparse(x) or (isinstance(x, torch.Tensor) and x.layout is not torch.strided)


def _look_like_counts(x: Any) -> bool:
    """Whole numbers from 0 up, and not all 0 or 1. Dense ones must also be spread as counts are."""
    summary, peaks = None, []
    for chunk in itertools.islice(Schema(Numbers.of(x)).open(x).chunks(), _CHUNKS):
        values = chunk.data.x.detach().cpu().double()
        observed = ~values.isnan()
        values = values.nan_to_num(0)
        if not ((values >= 0) & (values == values.round())).all():
            return False
        summary = FeatureSummary.of(values, observed).merged(summary)
        peaks.append((float(peak := values.max()), int((values == peak).sum())))
    if summary is None or (most := max(peaks)[0]) <= 1:
        return False
    # Pixels and ratings pile up at a limit, and years and heights vary too little for their mean.
    at_most = sum(number for peak, number in peaks if peak == most)
    has_limit = at_most > max(5, 0.002 * float(summary.number.sum()))
    is_narrow = (summary.std.square() < 0.3 * summary.mean).double().mean() > 0.1
    return _is_sparse(x) or not (has_limit or is_narrow)
