"""A row of categorical columns, some of which are the bins of a number."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..ops import categorical_loss, checks
from ..ops.internals import member
from ..reference.categorical_loss import parabola_precision
from ..reference.common import precision
from ..reference.mlp import with_one_hot
from .base import Likelihood, Target


class Table(Likelihood):
    """The data are class indices, and NaN where a cell is not observed. `for_data` makes them.

    The decoder gives each class a logit. For a number it also gives a centre and a precision, which
    add a parabola over the bins' normal scores. A *smooth* number has only those two, and logits
    that all rows share: with few rows, logits of its own would learn each row by heart.

    Args:
        counts: for each column, how often each class occurs.
        means: for each of the first columns, which are numbers, the mean of each bin.
        smooth: how many of the first numbers are smooth.
        indicated: for each of the last columns, the column whose missing cells it marks with a 1.
        determined: columns that follow from another in every draw, each with that other column and
            its own class for each of that one's.
    """

    name = "table"
    samples_from_mixture = True
    scores: Tensor
    levels: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        counts: Sequence[Sequence[int]] = (),
        means: Sequence[Sequence[float]] = (),
        smooth: int = 0,
        indicated: Sequence[int] = (),
        determined: Sequence[tuple[int, int, Sequence[int]]] = (),
    ) -> None:
        super().__init__(shape)
        if len(counts) != self.features:
            raise ValueError(
                "the 'table' likelihood takes its columns from the data, so build the model with "
                "for_data, and leave data_dim out"
            )
        self.options = dict(counts=counts, means=means, smooth=smooth, indicated=indicated)
        self.determined = determined
        self.classes, self.indicated = tuple(map(len, counts)), tuple(indicated)
        self.ordinal, self.smooth = len(means), smooth
        # The encoder reads each number's place among its bins, and a one-hot code of every column
        # that is not smooth, with one more class for a cell that is not observed.
        self.reals = max(self.ordinal, 1)
        self.encoder_counts = tuple(count + 1 for count in self.classes[smooth:])
        self.input_width = self.reals + sum(self.encoder_counts)
        self.output_width = sum(self.classes[smooth:]) + 2 * self.ordinal

        shares = self._shares()
        sizes = np.array(self.classes)
        middles = np.array([own @ np.arange(len(own)) for own in shares])
        buffers = {
            "unobserved": sizes,
            "slopes": 4 / sizes[: self.reals],
            "intercepts": -4 * (middles / sizes)[: self.reals],
        }
        if means:
            buffers["scores"] = self._normal_scores()
            buffers["levels"] = np.concatenate([_centred(np.array(own)) for own in means])
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.get_default_dtype()))
        if smooth:
            start = self._first_output()[: sum(self.classes[:smooth])]
            self.shared_logits = nn.Parameter(start.clone())

    def config(self) -> dict[str, Any]:
        return {"name": self.name, **self.options, "determined": self.determined}

    def data_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype is torch.float64 else torch.float32

    def check_values(
        self, x: Tensor, mask: Tensor | None, dtype: torch.dtype, name: str, first_row: int
    ) -> None:
        codes = x.nan_to_num(0)
        checks.class_labels(
            name, codes if mask is None else codes.where(mask, 0), self.classes, first_row
        )

    def output_start(self) -> Tensor:
        return self._first_output()[-self.output_width :]

    def target(
        self, x: Tensor, mask: Tensor | None, size_factor: Tensor | None, dtype: torch.dtype
    ) -> Target:
        x = x.to(self.data_dtype(dtype))
        observed = x == x if mask is None else (x == x).logical_and(mask)
        return Target(torch.where(observed, x, member(self, "unobserved")), observed)

    def encoder_parts(self, target: Target) -> tuple[Tensor, Tensor | None, tuple[int, ...]]:
        codes, observed, slopes = target.values, target.mask, member(self, "slopes")
        assert observed is not None
        places = codes[:, : self.reals] * slopes + member(self, "intercepts")
        places = torch.where(observed[:, : self.reals], places, 0.0).to(slopes.dtype)
        return places, codes[:, self.smooth :] if self.encoder_counts else None, self.encoder_counts

    def encoder_input(self, target: Target) -> Tensor:
        places, codes, counts = self.encoder_parts(target)
        return places if codes is None else with_one_hot(places, codes, counts)

    def nll(self, output: Tensor, target: Target, reduction: str = "batchmean") -> Tensor:
        """Of the classes: a number's place within its bin is not scored."""
        return categorical_loss(
            self._whole(output),
            target.values,
            self.classes,
            ordinal=self.ordinal,
            scores=member(self, "scores") if self.ordinal else None,
            mask=target.mask,
            reduction=reduction,
        )

    def mean(self, output: Tensor, size_factor: Tensor | None, reuse: bool) -> Tensor:
        """The likeliest class of a category. A number's mean is a place between two bins."""
        return self._without_missing(self.best_guess(self.expectations(output, None)))

    def draw(
        self,
        output: Tensor,
        size_factor: Tensor | None,
        reuse: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        columns = self._probabilities(output)
        uniform = columns[0].new_empty(len(columns), len(output)).uniform_(generator=generator)
        codes = []
        for probabilities, own in zip(columns, uniform, strict=True):
            below = probabilities.cumsum(0)
            codes.append((below[:-1] <= own * below[-1]).sum(0, dtype=torch.int32))
        for column, source, mapping in self.determined:
            codes[column] = codes[source].new_tensor(mapping)[codes[source]]
        return self._without_missing(torch.stack(codes, 1).to(uniform.dtype))

    def expectations(self, output: Tensor, size_factor: Tensor | None) -> Tensor:
        return torch.cat(self._probabilities(output)).T

    def best_guess(self, expectations: Tensor, known: Tensor | None = None) -> Tensor:
        columns = list(expectations.split(self.classes, 1))
        self._follow_rules(columns, known)
        codes = [own.argmax(1).to(own.dtype) for own in columns[self.ordinal :]]
        if self.ordinal:
            levels = self.levels.to(expectations).split(self.classes[: self.ordinal])
            numbers = zip(columns, levels, strict=False)
            codes = [_place(own @ means, means) for own, means in numbers] + codes
        return torch.stack(codes, 1)

    def _follow_rules(self, columns: list[Tensor], known: Tensor | None) -> None:
        """Makes the probabilities `[B, classes]` of determined columns and their sources agree."""
        for column, source, mapping in self.determined:
            if known is None:
                break
            own, follower = known[:, source, None], known[:, column, None]
            is_possible = follower.isnan() | (follower == known.new_tensor(mapping))
            is_given = own == torch.arange(len(mapping), device=known.device)
            odds = (columns[source] + 1e-12) * is_possible + 1e-24  # the row may break the rule
            odds = torch.where(own.isnan(), odds, is_given)
            columns[source] = odds / odds.sum(1, keepdim=True)
        for column, source, mapping in self.determined:
            places = torch.tensor(mapping, device=columns[source].device)
            columns[column] = torch.zeros_like(columns[column]).index_add(
                1, places, columns[source]
            )

    def _whole(self, output: Tensor) -> Tensor:
        """With the smooth numbers' logits before the decoder's."""
        if not self.smooth:
            return output
        shared = member(self, "shared_logits").expand(*output.shape[:-1], -1)
        return torch.cat([shared, output], -1)

    def _probabilities(self, output: Tensor) -> list[Tensor]:
        """For each column, `[classes, B]`: torch's softmax is slow along a short last axis."""
        whole = self._whole(output).to(precision(output)).T.contiguous()
        *logits, centres, log_precisions = whole.split([*self.classes, self.ordinal, self.ordinal])
        if self.ordinal:
            # The parabola, less a constant that the softmax ignores, as one product.
            factors = torch.stack([centres, torch.full_like(centres, -0.5)], 1)
            factors = factors * parabola_precision(log_precisions)[:, None]
            powers = torch.stack([self.scores, self.scores**2], 1).to(whole)
            for c, own in enumerate(powers.split(self.classes[: self.ordinal])):
                logits[c] = torch.addmm(logits[c], own, factors[c])
        return [own.softmax(0) for own in logits]

    def _without_missing(self, codes: Tensor) -> Tensor:
        """NaN in the cells that their indicators say are missing."""
        if self.indicated:
            marked = list(self.indicated)
            codes[:, marked] = codes[:, marked].where(codes[:, -len(marked) :] == 0, torch.nan)
        return codes

    def _shares(self) -> list[np.ndarray]:
        counts: Any = self.options["counts"]
        return [np.array(own) / sum(own) for own in counts]

    def _normal_scores(self) -> np.ndarray:
        """Of the numbers' bins, standardised."""
        from scipy.special import ndtri

        found = [np.empty(0)]
        for shares in self._shares()[: self.ordinal]:
            scores = ndtri(np.cumsum(shares) - shares / 2)
            scores -= shares @ scores
            found.append(scores / (np.sqrt(shares @ scores**2) or 1))
        return np.concatenate(found)

    def _first_output(self) -> Tensor:
        """The whole output that gives each class its frequency, with parabolas of N(0, 1)."""
        logits, scores = np.log(np.concatenate(self._shares())), self._normal_scores()
        logits[: len(scores)] += scores**2 / 2
        return torch.tensor(np.pad(logits, (0, 2 * self.ordinal)), dtype=torch.get_default_dtype())


def _centred(means: np.ndarray) -> np.ndarray:
    """Within the range and the digits of float32, whatever the column's units."""
    means = means / 2 - np.median(means) / 2
    return means / (abs(means).max() or 1)


def _place(values: Tensor, levels: Tensor) -> Tensor:
    """Where the values lie among the ascending levels, from 0 to the last one's index."""
    gaps = levels.diff().clamp(min=torch.finfo(levels.dtype).tiny)
    return ((values[:, None] - levels[:-1]) / gaps).clamp(0, 1).sum(1)
