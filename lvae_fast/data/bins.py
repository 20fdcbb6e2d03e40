"""A column of numbers as a few ordered classes, and the way back to numbers."""

from typing import Any, NamedTuple

import numpy as np

_LEAST_REPEATS, _MOST_POINT_MASSES = 3, 1000
_LEAST_INTERVAL, _MOST_INTERVALS = 5, 256  # rows in an interval, and intervals in a column


class Bins(NamedTuple):
    """A fine histogram of *intervals*, and the bins, which are runs of them.

    A model chooses the bin, and the histogram the value within it. A value that repeats is an
    interval of no width. Other intervals end halfway between two values, so the only single
    values that are kept are the column's least and greatest.

    Attributes:
        lows, highs, counts: of each interval.
        starts: each bin's first interval.
    """

    lows: np.ndarray
    highs: np.ndarray
    counts: np.ndarray
    starts: np.ndarray

    @staticmethod
    def of(numbers: np.ndarray, bins: int) -> "Bins":
        """About that many bins, for at least one finite number."""
        values, repeats = np.unique(numbers, return_counts=True)
        rows, before = len(numbers), np.cumsum(repeats) - repeats
        is_discrete = len(values) <= min(bins, rows / _LEAST_REPEATS)
        is_mass = is_discrete | (repeats >= max(_LEAST_REPEATS, rows / _MOST_POINT_MASSES))
        # Intervals halve towards each end, so that an outlier stretches only a narrow one.
        size = max(_LEAST_INTERVAL, rows // _MOST_INTERVALS)
        tail = size >> np.arange(1, size.bit_length() - 1)
        marks = np.concatenate([tail, np.arange(size, rows - size // 2, size), rows - tail])
        first = _cuts(before, marks, is_mass)
        edges = np.concatenate([values[:1], values[:-1] / 2 + values[1:] / 2, values[-1:]])
        ends = np.append(first[1:], len(values))
        lows, highs = (np.where(is_mass[first], values[first], edges[at]) for at in (first, ends))
        counts = np.add.reduceat(repeats, first)
        # A frequent value has a bin of its own. The rest share theirs, which narrow in the tails.
        is_frequent = is_discrete | (is_mass[first] & (counts >= 2 * rows / bins))
        shared = np.where(is_frequent, 0, counts)
        left = min(bins - is_frequent.sum(), shared.sum() // _LEAST_INTERVAL)
        marks = shared.sum() * np.sin(np.linspace(0, np.pi / 2, max(left, 1) + 1)[1:-1]) ** 2
        return Bins(lows, highs, counts, _cuts(np.cumsum(shared) - shared, marks, is_frequent))

    def bin_counts(self) -> np.ndarray:
        return np.add.reduceat(self.counts, self.starts)

    def bin_means(self) -> np.ndarray:
        shares = self.counts / np.repeat(
            self.bin_counts(), np.diff(self.starts, append=len(self.counts))
        )
        return np.add.reduceat(shares * (self.lows / 2 + self.highs / 2), self.starts)

    def encode(self, numbers: np.ndarray) -> np.ndarray:
        """Each number's bin, or the nearest one."""
        later = self.starts[1:]
        return np.searchsorted(self.highs[later - 1] / 2 + self.lows[later] / 2, numbers)

    def draw(self, bins: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """A number in each of the bins, from a uniform one in [0, 1)."""
        before = np.cumsum(self.counts) - self.counts
        rank = before[self.starts[bins]] + uniform * self.bin_counts()[bins]
        interval = np.searchsorted(before, rank, side="right") - 1
        share = (rank - before[interval]) / self.counts[interval]
        low, high = self.lows[interval], self.highs[interval]
        return (low * (1 - share) + high * share).clip(low, high)

    def nearest(self, places: np.ndarray) -> np.ndarray:
        """The number nearest to each place among the bins' means that the column can take."""
        numbers = np.interp(places, np.arange(len(self.starts)), self.bin_means())
        interval = np.searchsorted(self.highs[:-1] / 2 + self.lows[1:] / 2, numbers)
        return numbers.clip(self.lows[interval], self.highs[interval])

    def describe(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in self._asdict().items()}

    @staticmethod
    def from_description(description: dict[str, Any]) -> "Bins":
        return Bins(**{name: np.array(values) for name, values in description.items()})


def _cuts(before: np.ndarray, marks: np.ndarray, stands_alone: np.ndarray) -> np.ndarray:
    """Where groups of items start, given the number of rows before each item.

    A group ends near each mark, which is a number of rows, and around each item that stands alone.
    """
    alone = np.flatnonzero(stands_alone)
    nearest = np.searchsorted((before[:-1] + before[1:]) / 2, marks)
    cuts = np.unique(np.concatenate([[0], nearest, alone, alone + 1]))
    return cuts[cuts < len(before)]
