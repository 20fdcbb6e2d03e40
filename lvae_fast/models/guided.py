from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data import Attributes, Numbers
from ..data.inputs import Chunk
from ..data.names import listed
from ..layers import Guidance
from ..likelihoods import LikelihoodChoice
from ..likelihoods.summary import Summary
from ..ops import checks, class_sums
from ..ops.confine import confine
from ..ops.internals import in_transform, member
from .batch import Batch, as_batch, on_device
from .core import Sizes
from .defaults import attributes_of, build_for_data
from .generation import observe_changed
from .method_call import MethodCall
from .mixture import sample_rows
from .modes import inference
from .output import ModelOutput
from .residual import Residual, without_unused
from .vae import VAE

_CLASS_SUMS = "moments"  # the buffer's name in saved files
_DECAY = 0.98  # of the running class means, at each training step
_REACH = 4.0  # how far from 0 a coordinate of z goes unpenalised
_CURVATURE, _MOST_EMPHASIS = 40.0, 30.0  # where the emphasis starts to grow, and where it stops


class _Codings(NamedTuple):
    """Two rows of labels, which hold -1 and 0 in the columns where a data set's labels do."""

    rows: Tensor

    @staticmethod
    def of(y: Tensor) -> "_Codings":
        y = y.float()
        rows = [torch.where((y == label).any(0), label, 1.0) for label in (-1, 0)]
        return _Codings(torch.stack(rows).cpu())

    def merged(self, other: "_Codings") -> "_Codings":
        checks.one_coding(both := torch.cat([self.rows, other.rows]))
        return _Codings.of(both)


class GuidedVAE(VAE):
    """loss = nll + beta * kl + guidance(z, y)  (the supervised model of Ding et al. 2020).

    The first coordinates of z come to hold the attributes, and the rest to lack them.

    Args:
        n_attributes: the number of binary attributes, or each attribute's number of classes.
        excitation, reversal, adversary: the options of `Guidance`; the last is its `hidden`.

    The rest is as for `VAE`.
    """

    metric_names = (*VAE.metric_names, "guidance", "excitation", "inhibition")

    def __init__(
        self,
        data_dim: Sizes,
        latent_dim: int,
        n_attributes: Sizes,
        hidden: Sizes = 128,
        likelihood: LikelihoodChoice = "gaussian",
        *,
        excitation: float = 20.0,
        reversal: float = 10.0,
        adversary: Sizes = (64, 64),
        convolutions: Sequence[int] = (),
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
    ) -> None:
        super().__init__(
            data_dim,
            latent_dim,
            hidden,
            likelihood,
            convolutions=convolutions,
            encoder=encoder,
            decoder=decoder,
        )
        self.guidance = Guidance(latent_dim, n_attributes, adversary, excitation, reversal)
        self.n_classes = self.guidance.n_classes
        self.schema = self.schema._replace(y=Numbers((len(self.n_classes),)))
        self._residual: Residual | None = None
        guided = len(self.guidance.slope)
        self.register_buffer(_CLASS_SUMS, torch.zeros(2, max(self.n_classes), guided))

    @classmethod
    def for_data(cls, x: Any, y: Any = None, **arguments: Any) -> "GuidedVAE":
        """As `VAE.for_data`, with an attribute for each column of `y`."""
        return build_for_data(cls, x, *attributes_of(x, y, arguments), arguments)

    def add_guidance(
        self, out: ModelOutput, batch: Batch, y: Any, beta: float | Tensor
    ) -> ModelOutput:
        z, y = out.z, on_device(self, "y", self.labels(y, out.z))
        # An encoder can beat its adversary by outgrowing it, and training then blows up. So beyond
        # a reach, z gains nothing from the guidance and is pulled back, whatever beta is.
        # Each row's weight keeps the guidance up with a sharp likelihood. A trained posterior has
        # precision 1 + curvature / beta, so it shows the reconstruction's curvature whatever the
        # likelihood. The guided coordinates would show the guidance's own.
        free_logvar = out.logvar.detach()[:, sum(self.n_classes) - len(self.n_classes) :]
        near, penalty, weight = confine(
            z, free_logvar, beta, reach=_REACH, sharpness=1 / _CURVATURE, most=_MOST_EMPHASIS
        )
        loss, excitation, inhibition = member(self, "guidance")(near, y, weight)
        loss = loss + penalty
        if self.training and not in_transform():  # torch.func forbids writing to a buffer
            sums = self._class_sums
            sums.copy_(class_sums(out.mu, y, sums, self.n_classes, _DECAY))
        return ModelOutput(out.loss + loss, *out[1:7], loss, excitation, inhibition)

    @property
    def _class_sums(self) -> Tensor:
        """`[2, class, guided coordinate]`: the running sums of `mu`, and their numbers of rows."""
        return member(self, _CLASS_SUMS)

    @property
    def class_means(self) -> Tensor:
        """`[class, guided coordinate]`: the mean of `mu` in training; NaN for a class not seen."""
        return self._class_sums[0] / self._class_sums[1]

    def summarize(
        self,
        x: Tensor,
        y: Tensor | None = None,
        mask: Tensor | None = None,
        size_factor: Tensor | None = None,
        first_row: int = 0,
        parts: Collection[str] = ("x", "y"),
    ) -> dict[str, Summary]:
        found = super().summarize(x, y, mask, size_factor, first_row, parts)
        return found if y is None else {**found, "codings": _Codings.of(y)}

    def finish_training(
        self,
        batches: Callable[[], Iterable[tuple[Any, ...]]],
        total: Callable[[Any], Any],
    ) -> None:
        """Replaces the running class means with those of the final weights, and sets `residual`."""
        super().finish_training(batches, total)
        sums = torch.zeros_like(self._class_sums, dtype=torch.float64, device="cpu")

        def posteriors() -> Iterator[tuple[Tensor, Tensor]]:
            nonlocal sums
            for x, y, mask, size_factor in batches():
                mu, logvar = self.posterior(as_batch(self, x, None, mask, size_factor))
                guided = (mu := mu.cpu())[:, : sums.shape[2]]
                sums = class_sums(guided, y.cpu(), sums, self.n_classes)
                yield mu, logvar

        self._set_residual(posteriors(), total)
        sums = total(sums)
        # They weigh as at most 1,000 rows, so that further training can move them.
        self._class_sums.copy_(sums * (1000 / sums[1].sum(0).clamp(min=1000)))

    @inference
    def edit(
        self,
        x: Any,
        attribute: Any,
        value: Any,
        *,
        mask: Any = None,
        size_factor: Any = None,
    ) -> Any:
        """`x` decoded with one attribute's coordinates at their training mean for `value`.

        Args:
            attribute: the name of a column of y, or its position.
            value: a label as y holds it.
        """
        position = self._position(attribute)
        own = self.guidance.coordinates(position)
        means = self.class_means[self._class(position, value), own]
        if means.isnan().any():
            raise ValueError(
                f"the model has not been trained on a row whose attribute {attribute!r} is {value}"
            )

        def edited(chunk: Chunk) -> Tensor:
            batch = as_batch(self, *chunk.data)
            mu = self.posterior(batch)[0]
            z = mu.clone()
            z[:, own] = means
            return observe_changed(self, batch, mu, z, None, chunk.data.size_factor)

        return MethodCall.on_data(self, x, None, mask, size_factor).rows(edited)

    @inference
    def residual(self, x: Any, *, mask: Any = None, size_factor: Any = None) -> Tensor:
        """What the model knows of `x` besides its attributes: `[rows, unguided coordinates]`.

        They are `mu`'s. Unused ones are 0, and the others are shifted a little, so that in the
        training data every class of every attribute has the same distribution of them.
        """
        return self.residual_of(*self.encode(x, mask=mask, size_factor=size_factor))

    def residual_of(self, mu: Tensor, logvar: Tensor) -> Tensor:
        """`residual`, from what `encode` gave."""
        if known := self._known_residual():
            return known(mu, self.n_classes)
        return without_unused(mu, logvar)[:, self._class_sums.shape[2] :]

    @inference
    def fit_residual(self, x: Any, *, mask: Any = None, size_factor: Any = None) -> None:
        """Learns `residual`'s shifts from the training data, after a loop of your own.

        `fit` does this itself. Without it, `residual` only zeroes the unused coordinates.
        """
        self._set_residual([self.encode(x, mask=mask, size_factor=size_factor)], lambda own: own)

    def derived_tensors(self) -> dict[str, Tensor]:
        return known.tensors(self.n_classes) if (known := self._known_residual()) else {}

    def restore_derived(self, tensors: Mapping[str, Tensor]) -> None:
        self._residual = Residual.from_tensors(tensors) if tensors else None

    def _set_residual(
        self, posteriors: Iterable[tuple[Tensor, Tensor]], total: Callable[[Any], Any]
    ) -> None:
        own = sample_rows(posteriors, self.latent_dim, torch.Generator("cpu").manual_seed(0))
        mu, logvar = map(torch.cat, zip(*total([own]), strict=True))  # a sum of lists joins them
        self._residual = Residual.of(mu, logvar, self.guidance, self.encoder) if len(mu) else None

    def _known_residual(self) -> Residual | None:
        known = self._residual
        return known if known and known.is_of(self.encoder) else None

    def _position(self, attribute: Any) -> int:
        names = (self.schema.y and self.schema.y.names) or ()
        if attribute in names:
            return names.index(attribute)
        if isinstance(attribute, int | np.integer):
            return int(attribute)
        allowed = (
            f"one of {listed(names)} or a position" if names else "a position, as y had no names"
        )
        raise ValueError(f"attribute must be {allowed}, not {attribute!r}")

    def _class(self, position: int, value: Any) -> int:
        if isinstance(self.schema.y, Attributes):
            return self.schema.y.class_of(position, value)
        classes = self.n_classes[position]
        index = 0 if value == -1 and classes == 2 else value
        if index not in range(classes):
            raise ValueError(
                f"value must be a bool or a class from 0 to {classes - 1}, not {value!r}"
            )
        return int(index)

    def labels(self, y: Any, like: Tensor) -> Tensor:
        return checks.rows("y", checks.data("y", y, like.device), (len(self.n_classes),))

    def check_labels(self, y: Tensor, first_row: int = 0) -> None:
        checks.attribute_labels(y, self.n_classes, first_row)

    def check_batch_labels(self, y: Tensor) -> None:
        if y.dtype is torch.bool:
            return
        # NumPy passes the usual labels, and NaN, in a tenth of the time of the full check.
        values = (y.float() if y.dtype is torch.bfloat16 else y).numpy()
        if max(self.n_classes) == 2:
            doubtful = (values != 0) & (np.abs(values) != 1) & (values == values)
        else:
            doubtful = (values < 0) | (values >= self.n_classes) | (values > np.floor(values))
        if np.count_nonzero(doubtful):
            self.check_labels(y)

    def high_rate_parameters(self) -> list[nn.Parameter]:
        return [*super().high_rate_parameters(), *self.guidance.parameters()]

    def config(self) -> dict[str, Any]:
        guidance = self.guidance
        return {
            **super().config(),
            "n_attributes": self.n_classes,
            "excitation": guidance.excitation,
            "reversal": guidance.reversal,
            "adversary": guidance.adversary.widths[1:-1],
        }
