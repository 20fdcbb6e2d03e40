"""Which data `for_data` takes for images, and what it chooses for them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..data import Images, Schema
from ..data.reading import example, first_rows
from ..likelihoods.pixels import Pixels
from ..ops import checks
from .training_defaults import TrainingDefaults

_LEAST_SIDE = 8
_CONVOLUTIONAL_SIDE = 32  # below it, dense networks are nearly as good and five times as fast
_CHANNELS = (1, 3, 4)
# The cross-entropy is flat beside small or faint images, and z would hold next to nothing of them.
# So it is weighted as if the pixels' variances had this sum.
_ENOUGH_VARIANCE, _MOST_WEIGHT = 200.0, 200.0
_PIXEL_LIKELIHOODS = ("pixels", "bernoulli", "gaussian", "squared_error")


def are_images(x: Any, given: Mapping[str, Any]) -> bool:
    """Rows of two or three axes may also be sequences, or grids of counts or of measurements."""
    shape, likelihood = tuple(example(x).shape[1:]), given.get("likelihood", "pixels")
    name = likelihood.get("name") if isinstance(likelihood, Mapping) else likelihood
    if len(shape) not in (2, 3) or getattr(name, "name", name) not in _PIXEL_LIKELIHOODS:
        return False
    if given.get("likelihood") is not None and name == "pixels":
        return True
    rows = checks.data("x", first_rows(x, 64)).detach().cpu()
    if len(shape) == 3:
        is_last = shape[2] in _CHANNELS and shape[2] < shape[0]
        if not (is_last or shape[0] in _CHANNELS):
            return False
        rows = rows.movedim(3, 1) if is_last else rows
    if min(rows.shape[-2:]) < _LEAST_SIDE:
        return False
    values = rows.double().nan_to_num()
    low, high = float(values.min()), float(values.max())
    if rows.dtype is torch.uint8 or (low >= 0 and high <= 1):
        return True
    is_square_of_shades = shape[0] == shape[1] and low >= 0 and not values.frac().any()
    is_typical = max(-low, high) <= 255 and (len(shape) == 3 or is_square_of_shades)
    return is_typical or _is_smooth(values)


def image_defaults(x: Any, is_guided: bool) -> tuple[Images, dict[str, Any], TrainingDefaults]:
    """The form, the constructor's arguments and the training defaults."""
    form = Images.of(x)
    channels, height, width = form.shape
    rows = min(max(2**22 // (channels * height * width), 16), 1024)
    pixels = Schema(form).open_batch(first_rows(x, rows)).read().x.detach().cpu().float()
    mean = pixels.nanmean(0)
    variance = float((pixels - mean).square().nanmean(0).nansum())
    weight = min(max(_ENOUGH_VARIANCE / max(variance, 1e-9), 1.0), _MOST_WEIGHT)
    arguments: dict[str, Any] = {
        "data_dim": form.shape,
        "likelihood": Pixels(form.shape, float(f"{weight:.2g}"), mean.nan_to_num(0.5)),
        "latent_dim": 16,
        "hidden": 256,
    }
    training = TrainingDefaults()
    if is_guided:
        # Without a warm-up, the guided coordinates come to hold nearly everything. With one, a
        # strong reversal can make training blow up, and `residual` removes what a weak one leaves.
        arguments |= {"excitation": 50.0, "reversal": 5.0}
        training = training._replace(warmup_epochs=5)
    if min(height, width) >= _CONVOLUTIONAL_SIDE:
        # Enough stages to leave about 4 x 4 places, and at least two along the shorter side.
        stages = min(
            ((height * width).bit_length() - 1) // 2 - 2, min(height, width).bit_length() - 2
        )
        convolutions = tuple(min(16 * 2**stage, 128) for stage in range(stages))
        arguments |= {"latent_dim": 32, "hidden": (256,), "convolutions": convolutions}
        training = training._replace(batch_size=64)
    return form, arguments, training


def _is_smooth(rows: Tensor) -> bool:
    """Whether neighbours go together along both axes. In a sequence, they do along time alone."""
    deviations = rows - rows.mean(0)
    spread = deviations.square().mean()
    steps = [deviations.diff(dim=axis).square().mean() for axis in (-2, -1)]
    return bool(max(steps) < 1.4 * spread)
