"""What all models share: the equations of the ELBO."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..data import Numbers, Schema, are_tensors, is_encoded
from ..likelihoods import LikelihoodChoice, make_likelihood
from ..ops import checks, reparameterize_kl
from ..ops.internals import member
from ..reference.common import with_free_bits
from .batch import Batch, as_batch
from .condition import Condition
from .decoder_ending import read_layers
from .mixture import Mixture, attach_mixture
from .networks import call_with_classes, checked_convolutions, make_decoder, make_encoder
from .output import ModelOutput
from .saving import Saveable
from .statistics import DataStatistics
from .training_defaults import TrainingDefaults
from .user_networks import call_user_decoder, call_user_encoder, names_of_given
from .weight_sample import WeightSample

CLAMP = (-30.0, 20.0)  # on every log variance of z
HIGH_RATE = 10.0  # times the learning rate, for the few parameters that the networks must follow
Sizes = int | Sequence[int]


class Terms(NamedTuple):
    """The results of one pass through the encoder, the draw of z and the decoder."""

    nll: Tensor
    kl: Tensor
    z: Tensor
    mu: Tensor
    logvar: Tensor
    output: Tensor
    prior_mu: Tensor | None
    prior_logvar: Tensor | None


def add_scaled(a: Tensor, b: Tensor, factor: float | Tensor) -> Tensor:
    """`a + factor * b`, in one op where the factor is a number."""
    return a + factor * b if isinstance(factor, Tensor) else a.add(b, alpha=factor)


class Autoencoder(DataStatistics, Saveable):
    """The base of the models.

    Attributes:
        observation, likelihood: the observation model, which is a `Likelihood`, and its name.
        user_networks: which of "encoder" and "decoder" the user gave.
        mixture: what `sample` draws z from in place of the prior, for tables and images.
    """

    # The fields of `ModelOutput` that training reports.
    metric_names: ClassVar[tuple[str, ...]] = ("loss", "nll", "kl")

    def __init__(
        self,
        data_dim: Sizes,
        latent_dim: int,
        hidden: Sizes,
        likelihood: LikelihoodChoice,
        encoder: nn.Module | None,
        decoder: nn.Module | None,
        condition: Condition,
        convolutions: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.data_shape = checks.counts("data_dim", data_dim)
        self.data_dim = math.prod(self.data_shape)
        self.latent_dim = checks.count("latent_dim", latent_dim)
        self.hidden = checks.counts("hidden", hidden) * (1 if hasattr(hidden, "__len__") else 2)
        observation = make_likelihood(likelihood, self.data_shape)
        self.likelihood = observation.name
        self.user_networks = names_of_given(encoder=encoder, decoder=decoder)
        self.convolutions = checked_convolutions(convolutions, observation)
        if encoder is None:
            widths = [condition.width, *self.hidden, 2 * latent_dim]
            encoder = make_encoder(observation, self.convolutions, widths)
        if decoder is None:
            widths = [latent_dim + condition.width, *self.hidden[::-1]]
            decoder = make_decoder(observation, self.convolutions, widths)
        self.encoder, self.decoder = encoder, decoder
        self.mixture: Mixture | None = None
        if observation.samples_from_mixture:
            attach_mixture(self)
        self.condition, self.observation = condition, observation
        self.training_defaults = TrainingDefaults()
        self.schema = Schema(
            Numbers(self.data_shape), Numbers(condition.shape) if condition.width else None
        )
        self.register_buffer("anchor", torch.zeros(()))
        read_layers(observation, decoder)

    @property
    def has_only_mlps(self) -> bool:
        """Any other network's activations may be far larger than the data."""
        return not (self.user_networks or self.convolutions)

    def forward(
        self,
        x: Any,
        y: Any = None,
        beta: float | Tensor = 1.0,
        eps: Tensor | None = None,
        *,
        mask: Any = None,
        size_factor: Any = None,
        free_bits: float = 0.0,
        seed: Tensor | int | None = None,
    ) -> ModelOutput:
        """The negative ELBO of a batch.

        Args:
            y: a CVAE's conditions or a GuidedVAE's labels. Other models ignore it.
            eps: the noise `[B, latent_dim]`, in place of a fresh draw.
            mask: True where `x` is observed. The rest may be NaN.
            size_factor: `[B]`, a factor on each row's mean count.
            free_bits: a floor, in nats, on each coordinate's mean KL in the loss.
            seed: an int64 that fixes the noise, the same on every device.
        """
        if not (
            are_tensors(x, y, mask, size_factor) and (self.schema.is_plain or is_encoded.get())
        ):
            x, y, mask, size_factor = self.schema.open_batch(x, y, mask, size_factor).read()
        batch = as_batch(self, x, y, mask, size_factor)
        if size_factor is not None and self.training and torch.is_grad_enabled():
            member(self, "observation").notes.needs_size_factor = True
        kl_reduction = "none" if free_bits else "batchmean"
        terms = self.terms(batch, "batchmean", kl_reduction, eps=eps, seed=seed)
        nll, kl, z, mu, logvar, output, _, _ = terms
        penalty = kl
        if free_bits:
            penalty = with_free_bits(kl, checks.finite("free_bits", free_bits, 0), "batchmean")
            kl = kl.sum() / max(kl.shape[0], 1)
        loss = add_scaled(nll, penalty, beta)
        return self.add_guidance(ModelOutput(loss, nll, kl, z, mu, logvar, output), batch, y, beta)

    def terms(
        self,
        batch: Batch,
        nll_reduction: str = "sample",
        kl_reduction: str = "none",
        *,
        samples: int | None = None,
        eps: Tensor | None = None,
        seed: Tensor | int | None = None,
        generator: torch.Generator | None = None,
    ) -> Terms:
        """Encodes, draws z and decodes, for training and for every score.

        By default the nll is each row's, and the KL is each row's for each coordinate. With
        `samples`, z, the output and the nll have a first axis of that many draws.
        """
        mu, logvar = self.posterior(batch)
        prior_mu, prior_logvar = self.prior(c := batch.c)
        z, kl = reparameterize_kl(
            mu,
            logvar,
            prior_mu,
            prior_logvar,
            eps=eps,
            seed=seed,
            generator=generator,
            clamp=CLAMP,
            samples=samples,
            reduction=kl_reduction,
        )
        if samples is None:
            output = self.output(z, c).flatten(1)
        else:
            c = None if c is None else c.expand(samples, *c.shape).flatten(0, 1)
            output = self.output(z.flatten(0, 1), c).flatten(1).unflatten(0, z.shape[:2])
        nll = member(self, "observation").nll(output, batch.target, nll_reduction)
        return Terms(nll, kl, z, mu, logvar, output, prior_mu, prior_logvar)

    def posterior(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean and log variance of q(z | x, c)."""
        if "encoder" in self.user_networks:
            return call_user_encoder(self, batch)
        x, classes, counts = member(self, "observation").encoder_parts(batch.target)
        encoder = member(self, "encoder")
        if classes is not None:
            encoder = functools.partial(call_with_classes, encoder, classes, counts)
        return member(self, "condition").feed(encoder, x, batch.c).chunk(2, 1)

    def output(self, z: Tensor, c: Any) -> Tensor:
        """The decoder's output: flat rows, or whatever shape the user's decoder gives."""
        if "decoder" in self.user_networks:
            out = call_user_decoder(self, z, c)
        else:
            out = member(self, "condition").feed(member(self, "decoder"), z, c)
        likelihood = member(self, "observation")
        if likelihood.ending is None:
            return out
        likelihood.check_ending(likelihood.ending)
        return likelihood.link(out.flatten(1), likelihood.ending).reshape(out.shape)

    def apply_statistics(self, summaries: Mapping[str, Any]) -> None:
        """It also checks that the decoder, which may have been edited, can give such data."""
        super().apply_statistics(summaries)
        likelihood = self.observation
        if "decoder" not in self.user_networks:
            read_layers(likelihood, self.decoder)
        if likelihood.ending is not None:
            likelihood.check_ending(likelihood.ending)

    def finish_training(
        self,
        batches: Callable[[], Iterable[tuple[Any, ...]]],
        total: Callable[[Tensor], Tensor],
    ) -> None:
        if self.mixture is not None:
            posteriors = (self._in_prior_units(as_batch(self, *data)) for data in batches())
            self.mixture.fit(posteriors, total)
            self.mixture.fitted_to = WeightSample.of(self.encoder)

    def _in_prior_units(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The posterior's mean and standard deviation, where the prior's are 0 and 1."""
        mu, logvar = self.posterior(batch)
        prior_mu, prior_logvar = self.prior(batch.c)
        if prior_mu is not None and prior_logvar is not None:
            mu, logvar = (mu - prior_mu) * (-prior_logvar / 2).exp(), logvar - prior_logvar
        return mu, (logvar.clamp(*CLAMP) / 2).exp()

    # What the models override.

    def prior(self, c: Any) -> tuple[Tensor | None, Tensor | None]:
        """The mean and log variance of p(z | c); None for N(0, I)."""
        return None, None

    def add_guidance(
        self, out: ModelOutput, batch: Batch, y: Any, beta: float | Tensor
    ) -> ModelOutput:
        """`out`, with whatever the model adds to the ELBO."""
        return out

    def high_rate_parameters(self) -> list[nn.Parameter]:
        """The parameters that learn at `HIGH_RATE`."""
        return list(self.observation.parameters())

    def config(self) -> dict[str, Any]:
        return {
            "data_dim": self.data_shape,
            "latent_dim": self.latent_dim,
            "hidden": self.hidden,
            "likelihood": self.observation.config(),
            **({"convolutions": self.convolutions} if self.convolutions else {}),
        }

    def parameter_groups(self, lr: float = 1e-3) -> list[dict[str, Any]]:
        """The groups that `fit` uses, for a `torch.optim` optimizer.

        Guidance heads and the likelihood's own parameters learn at ten times `lr`.
        """
        quick = self.high_rate_parameters()
        taken = set(quick)
        rest = [p for p in self.parameters() if p not in taken]
        groups = [(rest, lr), (quick, HIGH_RATE * lr)]
        return [{"params": params, "lr": rate} for params, rate in groups if params]

    def extra_repr(self) -> str:
        sizes = f"data_dim={self.data_shape}, latent_dim={self.latent_dim}, hidden={self.hidden}"
        sizes += f", convolutions={self.convolutions}" if self.convolutions else ""
        forms = [f"{role}: {form}" for role, form in self.schema._asdict().items() if form]
        lines = [f"{sizes}, likelihood={self.likelihood!r}", *forms, str(self.training_defaults)]
        return "\n".join(lines)
