"""Columns that another column determines, as a town does its country.

A decoder draws each column on its own, so it would break such a rule in some of its rows.
"""

from collections.abc import Sequence

import numpy as np

_ROWS_FOR_A_CLASS = 10  # of the source, on average, before a rule counts as more than chance
_SCREENED_ROWS = 256


def dependencies(codes: np.ndarray, classes: Sequence[int]) -> list[tuple[int, int, list[int]]]:
    """Each determined column, its source, and its class for each of the source's classes.

    `codes` are class indices `[rows, columns]`, and NaN where missing. No source is determined.
    """
    screened = codes[:: max(len(codes) // _SCREENED_ROWS, 1)]
    is_free, found = np.array(classes) > 1, []
    for source in sorted(range(len(classes)), key=lambda column: -classes[column]):
        if not is_free[source] or len(codes) < _ROWS_FOR_A_CLASS * classes[source]:
            continue
        is_free[source] = False
        steps = np.diff(screened[screened[:, source].argsort()], axis=0)
        may_follow = ~(abs(steps[steps[:, source] == 0]) > 0).any(0)
        for column in np.flatnonzero(is_free & may_follow).tolist():
            pairs = codes[:, [source, column]]
            keys, values = pairs[~np.isnan(pairs).any(1)].astype(int).T
            mapping = np.full(classes[source], -1)
            mapping[keys] = values
            is_proven = len(keys) >= _ROWS_FOR_A_CLASS * len(mapping) and mapping.min() >= 0
            if is_proven and (mapping[keys] == values).all():
                found.append((column, source, mapping.tolist()))
                is_free[column] = False
    return found
