from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..likelihoods import LikelihoodChoice
from ..ops import checks, mlp, reconstruction_loss, warp
from .batch import Batch, as_latents
from .core import Sizes
from .defaults import build_for_data
from .output import ModelOutput
from .vae import VAE

# What one unit of each pose coordinate does: shifts in half widths, log scale, radians.
_POSE_UNITS = (0.2, 0.2, 0.2, 0.35)
_POSE = len(_POSE_UNITS)
_ORTHOGONALITY = 100.0


class UnsupervisedGuidedVAE(VAE):
    """The unsupervised model of Ding et al. 2020: a VAE with a second, light decoder.

        template = basis @ z[4:] + mean
        light    = warp(template, z[:4]) + background
        guidance = weight * |light - x|^2 + 100 * |basis^T basis - I|^2

    A linear template cannot move, so z[0:4] come to hold x and y position, scale and rotation. Here
    x is what the encoder reads: standardised for "gaussian", and log(1 + x) for counts.

    Args:
        image_shape: `(height, width)` or `(channels, height, width)`.
        weight: of the light decoder's error. None is 30 for pixels from 0 to 1 ("bernoulli",
            "squared_error"), and 4 for the other likelihoods, whose x varies more.

    The rest is as for `VAE`.
    """

    pose_units: Tensor
    metric_names = (*VAE.metric_names, "guidance")

    def __init__(
        self,
        image_shape: Sizes,
        latent_dim: int,
        hidden: Sizes = 128,
        likelihood: LikelihoodChoice = "gaussian",
        *,
        weight: float | None = None,
        convolutions: Sequence[int] = (),
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
    ) -> None:
        shape = checks.counts("image_shape", image_shape)
        if len(shape) not in (2, 3):
            raise ValueError(
                "image_shape must be (height, width) or (channels, height, width), not "
                f"{image_shape}"
            )
        checks.count("latent_dim, with its four pose coordinates,", latent_dim, _POSE + 1)
        super().__init__(
            shape,
            latent_dim,
            hidden,
            likelihood,
            convolutions=convolutions,
            encoder=encoder,
            decoder=decoder,
        )
        default = 30.0 if self.observation.has_unit_range else 4.0
        self.weight = checks.finite("weight", default if weight is None else weight, 0)
        self.planes = (1, *shape)[-3:]
        self.basis = nn.Parameter(
            nn.init.orthogonal_(torch.empty(self.data_dim, latent_dim - _POSE)).contiguous()
        )
        self.mean = nn.Parameter(torch.zeros(self.data_dim))
        self.background = nn.Parameter(torch.zeros(self.planes[0], 1, 1))
        self.register_buffer("pose_units", torch.tensor(_POSE_UNITS))

    @classmethod
    def for_data(cls, x: Any, **arguments: Any) -> "UnsupervisedGuidedVAE":
        """As `VAE.for_data`, for images."""

        def build(data_dim: Sizes, **rest: Any) -> UnsupervisedGuidedVAE:
            return cls(**{"image_shape": data_dim, **rest})

        return build_for_data(build, x, None, {}, arguments)

    def pose(self, z: Any) -> Tensor:
        """`[B, 4]`, as `warp` takes it: relative to the template, not to the frame."""
        return as_latents(self, z)[:, :_POSE] * self.pose_units

    def template(self, z: Any) -> Tensor:
        """The light decoder's image before the warp, `[B, channels, height, width]`."""
        content = as_latents(self, z)[:, _POSE:]
        image = mlp(content, [self.basis], [self.mean], ["identity"]).unflatten(1, self.planes)
        return image if isinstance(z, Tensor) else image.detach()

    def add_guidance(
        self, out: ModelOutput, batch: Batch, y: Any, beta: float | Tensor
    ) -> ModelOutput:
        light = warp(self.template(out.z), self.pose(out.z)) + self.background
        x = self.observation.encoder_input(batch.target)
        error = reconstruction_loss(light.flatten(1), x, "squared_error", mask=batch.target.mask)
        gram = mlp(self.basis.T, [self.basis.T], [None], ["identity"])
        identity = torch.eye(gram.shape[0], device=gram.device)
        overlap = reconstruction_loss(gram, identity, "squared_error", reduction="sum")
        guidance = self.weight * error + _ORTHOGONALITY * overlap
        return ModelOutput(out.loss + guidance, *out[1:7], guidance)

    def high_rate_parameters(self) -> list[nn.Parameter]:
        return [*super().high_rate_parameters(), self.mean, self.background]

    def config(self) -> dict[str, Any]:
        config = super().config()
        return {"image_shape": config.pop("data_dim"), **config, "weight": self.weight}
