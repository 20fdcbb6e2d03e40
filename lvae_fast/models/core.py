"""What all models share: the networks, and the equations of the ELBO."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..data import Numbers, Schema, are_tensors, is_encoded
from ..layers import MLP
from ..likelihoods import LikelihoodChoice, make_likelihood
from ..ops import checks, reparameterize_kl
from ..ops.internals import member
from ..reference.common import with_free_bits
from . import files
from .batch import Batch, as_batch
from .condition import Condition
from .decoder_ending import read_graph, read_layers
from .edits import find_edits
from .mixture import Mixture
from .networks import checked_convolutions, make_decoder, make_encoder
from .statistics import DataStatistics
from .training_defaults import TrainingDefaults

CLAMP = (-30.0, 20.0)  # on every log variance of z
HEAD_RATE = 10.0  # times the learning rate, for the few parameters that the networks must follow
Sizes = int | Sequence[int]


class ModelOutput(NamedTuple):
    """The scalars are means over the batch. Fields that a model lacks are None."""

    loss: Tensor
    """`nll + beta * kl + guidance`."""
    nll: Tensor
    """In the data's units."""
    kl: Tensor
    """Never weighted or floored."""
    z: Tensor
    mu: Tensor
    logvar: Tensor
    output: Tensor
    """The decoder's, as flat rows, before the likelihood turns it into the data's units."""
    guidance: Tensor | None = None
    """All that a guided model adds to the loss."""
    excitation: Tensor | None = None
    inhibition: Tensor | None = None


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


def _with_classes(
    network: MLP,
    classes: Tensor,
    counts: tuple[int, ...],
    x: Tensor,
    condition: Tensor | None = None,
    condition_counts: Sequence[int] = (),
) -> Tensor:
    """Calls a network that reads the data's own classes before those of the condition."""
    if condition is not None:
        classes = torch.cat([classes, condition[:, None] if condition.ndim == 1 else condition], 1)
    return network(x, classes, (*counts, *condition_counts))


class Autoencoder(DataStatistics):
    """The base of the models. `observation` is the likelihood, and `likelihood` is its name."""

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
        self.own_networks = []
        for name, network in (("encoder", encoder), ("decoder", decoder)):
            if network is not None:
                if not isinstance(network, nn.Module):
                    raise TypeError(f"{name} must be an nn.Module, not {type(network).__name__}")
                self.own_networks.append(name)
        self.convolutions = checked_convolutions(convolutions, observation)
        if encoder is None:
            widths = [condition.width, *self.hidden, 2 * latent_dim]
            encoder = make_encoder(observation, self.convolutions, widths)
        if decoder is None:
            widths = [latent_dim + condition.width, *self.hidden[::-1]]
            decoder = make_decoder(observation, self.convolutions, widths)
        self.encoder, self.decoder = encoder, decoder
        self.mixture = Mixture(latent_dim) if observation.samples_from_mixture else None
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
        return not (self.own_networks or self.convolutions)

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
        return self.guide(ModelOutput(loss, nll, kl, z, mu, logvar, output), batch, y, beta)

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
        if "encoder" not in self.own_networks:
            x, classes, counts = member(self, "observation").encoder_parts(batch.target)
            encoder = member(self, "encoder")
            if classes is not None:
                encoder = functools.partial(_with_classes, encoder, classes, counts)
            return member(self, "condition").feed(encoder, x, batch.c).chunk(2, 1)
        x = member(self, "observation").encoder_input(batch.target)
        if x.shape[1] == self.data_dim:
            x = x.unflatten(1, batch.shape if len(self.data_shape) == 1 else self.data_shape)
        out = self.encoder(x, *self.condition.for_user(batch.c))
        if not isinstance(out, tuple | list) or len(out) != 2:
            raise TypeError(f"the encoder must return (mu, logvar), not {type(out).__name__}")
        checks.shape("the encoder's mu", out[0], (x.shape[0], self.latent_dim), "batch, latent_dim")
        return out[0], out[1]

    def output(self, z: Tensor, c: Any) -> Tensor:
        """The decoder's output: flat rows, or whatever shape the user's decoder gives."""
        likelihood = member(self, "observation")
        if "decoder" not in self.own_networks:
            out = member(self, "condition").feed(member(self, "decoder"), z, c)
        else:
            out = self.decoder(z, *self.condition.for_user(c))
            has_data_shape = likelihood.output_width == self.data_dim
            shape = self.data_shape if has_data_shape else (likelihood.output_width,)
            out = checks.rows("the decoder's output", out, shape)
            out = out if has_data_shape else out.flatten(1)
            if not likelihood.notes.knows_ending:
                read_graph(likelihood, out)
        if likelihood.ending is None:
            return out
        likelihood.check_ending(likelihood.ending)
        return likelihood.link(out.flatten(1), likelihood.ending).reshape(out.shape)

    def apply_statistics(self, summaries: Mapping[str, Any]) -> None:
        """It also checks that the decoder, which may have been edited, can give such data."""
        super().apply_statistics(summaries)
        likelihood = self.observation
        if "decoder" not in self.own_networks:
            read_layers(likelihood, self.decoder)
        if likelihood.ending is not None:
            likelihood.check_ending(likelihood.ending)

    def finish_training(
        self,
        batches: Callable[[], Iterable[tuple[Any, ...]]],
        total: Callable[[Tensor], Tensor],
    ) -> None:
        def standardised(data: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
            batch = as_batch(self, *data)
            mu, logvar = self.posterior(batch)
            prior_mu, prior_logvar = self.prior(batch.c)
            if prior_mu is not None and prior_logvar is not None:
                mu, logvar = (mu - prior_mu) * (-prior_logvar / 2).exp(), logvar - prior_logvar
            return mu, (logvar.clamp(*CLAMP) / 2).exp()

        if self.mixture is not None:
            self.mixture.fit(map(standardised, batches()), total)

    # What the models override.

    def prior(self, c: Any) -> tuple[Tensor | None, Tensor | None]:
        """The mean and log variance of p(z | c); None for N(0, I)."""
        return None, None

    def guide(self, out: ModelOutput, batch: Batch, y: Any, beta: float | Tensor) -> ModelOutput:
        """`out`, with whatever the model adds to the ELBO."""
        return out

    def heads(self) -> list[nn.Parameter]:
        """The parameters that learn at `HEAD_RATE`."""
        return list(self.observation.parameters())

    def config(self) -> dict[str, Any]:
        """The constructor's arguments, but for the networks."""
        return {
            "data_dim": self.data_shape,
            "latent_dim": self.latent_dim,
            "hidden": self.hidden,
            "likelihood": self.observation.config(),
            **({"convolutions": self.convolutions} if self.convolutions else {}),
        }

    # For optimizers and files.

    def parameter_groups(self, lr: float = 1e-3) -> list[dict[str, Any]]:
        """The groups that `fit` uses, for a `torch.optim` optimizer.

        Guidance heads and the likelihood's own parameters learn at ten times `lr`.
        """
        heads = self.heads()
        taken = set(heads)
        rest = [p for p in self.parameters() if p not in taken]
        groups = [(rest, lr), (heads, HEAD_RATE * lr)]
        return [{"params": params, "lr": rate} for params, rate in groups if params]

    def description(self) -> dict[str, Any]:
        kind = next(k for k in type(self).__mro__ if k.__module__.startswith(__package__))
        return {
            "model": kind.__name__,
            "config": self.config(),
            "own_networks": self.own_networks,
            "edits": find_edits(self, kind),
            "training_defaults": self.training_defaults._asdict(),
            "schema": self.schema.describe(),
        }

    def restore(self, description: Mapping[str, Any]) -> None:
        """Takes the parts of a `description` that the constructor does not."""
        self.training_defaults = TrainingDefaults(**description.get("training_defaults", {}))
        if "schema" in description:
            self.schema = Schema.from_description(description["schema"])

    def extra_repr(self) -> str:
        sizes = f"data_dim={self.data_shape}, latent_dim={self.latent_dim}, hidden={self.hidden}"
        sizes += f", convolutions={self.convolutions}" if self.convolutions else ""
        forms = [f"{role}: {form}" for role, form in self.schema._asdict().items() if form]
        lines = [f"{sizes}, likelihood={self.likelihood!r}", *forms, str(self.training_defaults)]
        return "\n".join(lines)

    def save(self, path: files.PathLike) -> None:
        """Writes the model to one safetensors file, which `lvae_fast.load` reads."""
        derived = files.prefixed(self.derived_tensors(), files.DERIVED)
        files.write(path, {**self.state_dict(), **derived}, self.description())

    def derived_tensors(self) -> dict[str, Tensor]:
        """What `save` writes besides the `state_dict`, for `load` to give to `restore_derived`."""
        return {}

    def restore_derived(self, tensors: Mapping[str, Tensor]) -> None:
        pass
