"""Finds each feature's shift and scale, whatever strays or large offsets the data has."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .feature_summary import FeatureSummary
from .row_sample import RowSample

_STRAY_SHARE = 0.1  # the most of a feature's values that may be strays
_STRAY = 12.0  # usual deviations from the median: 20 standard deviations of a Gaussian
_LEAST_DEVIATIONS = 8  # in the sample, to tell what is usual
_OTHER_UNITS = 6.0  # how many times narrower than the whole a slice of an image may be
_LEAST_REACH = 8.0
_LARGE_OFFSET = 1e4  # scales, at which float32 rounds to a thousandth of one
_CONSTANT_SCALE = 3e-5


class Spread(NamedTuple):
    """The summary of real-valued data."""

    summary: FeatureSummary
    sample: RowSample

    def merged(self, other: "Spread") -> "Spread":
        return Spread(self.summary.merged(other.summary), self.sample.merged(other.sample))


class Units(NamedTuple):
    """For each feature, in float64. `Scaling` has buffers of the same names and meanings."""

    origin: Tensor
    shift: Tensor
    scale: Tensor
    reach: Tensor
    tail: Tensor
    is_constant: Tensor


def find_units(spread: Spread, shape: tuple[int, ...]) -> Units:
    """The mean and standard deviation, without strays. Pixels share those of their channel.

    Rows have the declared `shape`, or if that is flat, the one that they were given in.
    """
    shape = shape if len(shape) > 1 else tuple(spread.summary.mean.shape)
    rows = spread.sample.rows().reshape(-1, *shape)
    axes = _pixel_axes(rows)
    everything = FeatureSummary(*(t.reshape(shape) for t in spread.summary)).pooled(axes)
    usual = _without_strays(everything, rows, axes)

    has_digits = rows.dtype == np.float64
    mean, size = usual.mean, usual.mean.abs()
    is_constant = usual.std <= size * np.finfo(rows.dtype).eps * (4 if has_digits else 1)
    has_offset = has_digits & torch.where(
        is_constant, size > 2**24, size > _LARGE_OFFSET * usual.std
    )
    rounding = size * torch.where(has_offset, 1e-14, 1e-6)
    scale = torch.where(is_constant, rounding.clamp(min=_CONSTANT_SCALE), usual.std)

    def farthest(summary: FeatureSummary) -> Tensor:
        return (summary.most - mean).maximum(mean - summary.least).clamp(min=0) / scale

    reach = (1.25 * farthest(usual)).clamp(min=_LEAST_REACH)
    tail = (farthest(everything) - reach).clamp(min=0).log1p()
    origin = torch.where(has_offset, mean, 0.0)
    units = (origin, mean - origin, scale, reach, tail, is_constant)
    return Units(*(t.expand(shape).flatten() for t in units))


def _usual_range(rows: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The median and the usual deviation from it, over the rows and those axes of a row.

    Values that equal the median have no say in the deviation, so it suits sparse features too.
    It is NaN where too few others are left.
    """
    pooled = (0, *(axis + 1 for axis in axes))
    shape = [1 if axis in pooled else size for axis, size in enumerate(rows.shape)][1:]
    groups = np.moveaxis(rows, pooled, range(-len(pooled), 0)).reshape(int(np.prod(shape)), -1)
    values = np.sort(np.ascontiguousarray(groups))  # with NaN last
    number = np.count_nonzero(values == values, axis=1, keepdims=True)
    median = np.take_along_axis(values, number // 2, 1)
    with np.errstate(over="ignore"):
        deviations = np.sort(np.abs(values - median))
    others = np.count_nonzero(deviations > 0, axis=1, keepdims=True)

    def without_largest(count: np.ndarray) -> np.ndarray:
        return np.take_along_axis(deviations, number - 1 - np.ceil(count).astype(int), 1)

    # In a sparse feature a few strays are a large share of the others. Those must lie farther out.
    crowded = without_largest(np.minimum(_STRAY_SHARE * number, others / 3))
    deviation = np.minimum(without_largest(_STRAY_SHARE * others), 25 * crowded.astype(float))
    deviation[others < _LEAST_DEVIATIONS] = np.nan
    return median.reshape(shape).astype(float), deviation.reshape(shape)


def _pixel_axes(rows: np.ndarray) -> tuple[int, ...]:
    """The axes of a row along which all values have the same units.

    Those are an image's height and width, and the time of `[time, feature]`. The first of three or
    more axes is taken for channels.
    """
    rank = rows.ndim - 1
    axes = tuple(range(rank > 2, rank)) if rank > 1 else ()
    while (other := next((a for a in axes[::-1] if _has_other_units(rows, axes, a)), -1)) >= 0:
        axes = tuple(axis for axis in axes if axis != other)
    return axes


def _has_other_units(rows: np.ndarray, axes: tuple[int, ...], axis: int) -> bool:
    """Whether some slice along that one of the pooled axes is much narrower than all together."""
    median, deviation = _usual_range(rows, tuple(other for other in axes if other != axis))
    width = np.nan_to_num(deviation)
    top = np.fmax.reduce(median + width, axis, keepdims=True)
    bottom = np.fmin.reduce(median - width, axis, keepdims=True)
    return bool((top - bottom > 2 * _OTHER_UNITS * deviation).any())


def _without_strays(
    summary: FeatureSummary, rows: np.ndarray, axes: tuple[int, ...]
) -> FeatureSummary:
    """The summary, but for features that have strays: there, that of the sample's other values."""
    median, deviation = map(torch.from_numpy, _usual_range(rows, axes))
    low, high = median - _STRAY * deviation, median + _STRAY * deviation
    has_strays = (summary.least < low) | (summary.most > high)
    if not has_strays.any():
        return summary
    sample = torch.from_numpy(rows).double()
    usual = FeatureSummary.of(sample, (sample >= low) & (sample <= high)).pooled(axes)
    return FeatureSummary(
        *(torch.where(has_strays, *pair) for pair in zip(usual, summary, strict=True))
    )
