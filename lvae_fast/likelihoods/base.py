"""What a model asks of its likelihood."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..ops import checks
from ..ops.reconstruction_loss import reconstruction_loss
from .endings import ENDINGS, Ending
from .feature_summary import FeatureSummary
from .summary import Summary


class Target(NamedTuple):
    """A batch of data as a likelihood scores it."""

    values: Tensor
    """`[B, any width]`, in the decoder's units, and finite where the data is missing."""
    mask: Tensor | None = None
    """True where a value is observed."""
    size_factor: Tensor | None = None
    """`[B]`, a factor on each row's mean."""
    log_jacobian: Tensor | None = None
    """`[B]`, log |dx / d values|, which puts a density back in the data's units."""


class Likelihood(nn.Module):
    """The base class. Its defaults suit data that is scored as it is, by `reconstruction_loss`.

    Data is given as flat rows, `[B, features]`, except to `check_values` and `summarize`.

    Attributes:
        shape, features: of one row of the data.
        input_width: of `encoder_input`.
        output_width: of the decoder's output.
        ending: the bounded activation that the decoder ends in, if any.
    """

    name: ClassVar[str]
    is_density: ClassVar[bool] = True
    takes_size_factor: ClassVar[bool] = False
    # Whether the model draws z from a mixture that `fit` leaves, rather than from the prior.
    samples_from_mixture: ClassVar[bool] = False
    # Whether `encoder_input` is on the scale of pixels from 0 to 1, rather than standard scores.
    has_unit_range: ClassVar[bool] = False
    ending_code: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.features = self.input_width = self.output_width = math.prod(shape)
        self.ending: Ending | None = None
        # Apart from the module's attributes, whose changes make training record its step again.
        self.notes = SimpleNamespace(knows_ending=False, needs_size_factor=False)
        self.register_buffer("ending_code", torch.tensor(-1))
        self.register_state_dict_pre_hook(type(self).write_buffers)
        self.register_load_state_dict_post_hook(type(self).read_buffers)

    def write_buffers(self, *_: Any) -> None:
        """What every call reads is held in Python, so that none waits for a GPU. This saves it."""
        code = (None, *ENDINGS.values()).index(self.ending)
        self.ending_code.data.fill_(code if self.notes.knows_ending else -1)

    def read_buffers(self, *_: Any) -> None:
        code = int(self.ending_code)
        self.set_ending((None, *ENDINGS.values())[max(code, 0)])
        self.notes.knows_ending = code >= 0

    def set_ending(self, ending: Ending | None) -> None:
        self.ending, self.notes.knows_ending = ending, True

    def config(self) -> str | dict[str, Any]:
        """JSON for `make_likelihood`: the name, or `{"name": name, **options}`."""
        return self.name

    def data_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that keeps the digits that matter in the data of a model of that dtype."""
        return dtype

    def output_start(self) -> Tensor | None:
        """The built-in decoder's last bias before training, if the likelihood knows a good one."""
        return None

    # Checks.

    def support(self, dtype: torch.dtype) -> tuple[float, float, str]:
        """The least and the greatest value of the data, and that rule in words."""
        largest = torch.finfo(dtype).max
        return -largest, largest, f"must be finite in {dtype}"

    def check_values(
        self, x: Tensor, mask: Tensor | None, dtype: torch.dtype, name: str, first_row: int
    ) -> None:
        """Names the first observed value that a model of that dtype cannot score."""
        low, high, rule = self.support(dtype)
        observed = x if mask is None else x.where(mask, 0)
        checks.within(name, observed, f"{rule}; mask= marks missing values", low, high, first_row)

    def check_size_factor(self, is_given: bool) -> None:
        """Refuses data that has size factors and should not, or the reverse."""
        if is_given and not self.takes_size_factor:
            raise ValueError(f"size_factor belongs to count likelihoods, not to {self.name!r}")

    def check_ending(self, ending: Ending) -> None:
        """Refuses a decoder that `link` cannot read."""
        raise ending.refusal(f"which the {self.name!r} likelihood cannot read", "unbounded values")

    # Statistics, which are gathered from the training data a chunk at a time.

    def lacks_statistics(self) -> bool:
        return False

    def summarize(
        self,
        x: Tensor,
        mask: Tensor | None,
        size_factor: Tensor | None,
        dtype: torch.dtype,
        first_row: int,
    ) -> Summary | None:
        """What `set_statistics` needs of these rows, or None if there are no statistics."""
        return None

    def set_statistics(self, summary: Any) -> None:
        """Takes the merged summaries of all rows."""

    def set_size_units(self, log_size: FeatureSummary) -> None:
        """Takes the summary of the logarithms of the training data's size factors."""

    # The equations.

    def target(
        self, x: Tensor, mask: Tensor | None, size_factor: Tensor | None, dtype: torch.dtype
    ) -> Target:
        """`x` may have any dtype, and `dtype` is the model's."""
        x = x if x.dtype is dtype else x.to(dtype)
        return Target(x if mask is None else torch.where(mask, x, 0.0), mask, size_factor)

    def link(self, result: Tensor, ending: Ending) -> Tensor:
        """The output that the flat `result` of a decoder with that ending stands for."""
        return result

    def encoder_input(self, target: Target) -> Tensor:
        return target.values

    def encoder_parts(self, target: Target) -> tuple[Tensor, Tensor | None, tuple[int, ...]]:
        """`encoder_input` as an `MLP` takes it: real values, class indices, and their counts."""
        return self.encoder_input(target), None, ()

    def nll(self, output: Tensor, target: Target, reduction: str = "batchmean") -> Tensor:
        """In the data's units. For the reduction "sample", `output` may be `[K, B, width]`."""
        return reconstruction_loss(
            output, target.values, self.name, mask=target.mask, reduction=reduction
        )

    def mean(self, output: Tensor, size_factor: Tensor | None, reuse: bool) -> Tensor:
        """In the data's units. With `reuse`, the result may take the memory of `output`."""
        raise NotImplementedError

    def draw(
        self,
        output: Tensor,
        size_factor: Tensor | None,
        reuse: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        """A sample in the data's units. The arguments are as for `mean`."""
        raise NotImplementedError

    # Imputation, which averages `expectations` over many outputs and ends with `best_guess`.

    def completed(
        self,
        x: Tensor,
        mask: Tensor,
        output: Tensor,
        size_factor: Tensor | None,
        generator: torch.Generator | None,
    ) -> Tensor:
        """`x` with a draw wherever the mask is False."""
        return torch.where(mask, x, self.draw(output, size_factor, False, generator))

    def expectations(self, output: Tensor, size_factor: Tensor | None) -> Tensor:
        return self.mean(output, size_factor, False)

    def best_guess(self, expectations: Tensor, known: Tensor | None = None) -> Tensor:
        """In the data's units. `known` has the rows' observed values, and NaN for the others."""
        return expectations
