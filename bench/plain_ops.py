"""The ops as people write them in plain PyTorch."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

cross_entropy = functional.binary_cross_entropy_with_logits


def reparameterize_kl(
    mu: Tensor,
    logvar: Tensor,
    prior_mu: Tensor | None = None,
    prior_logvar: Tensor | None = None,
    *,
    eps: Tensor | None = None,
    clamp: tuple[float, float] | None = None,
    free_bits: float = 0.0,
    samples: int | None = None,
    reduction: str = "batchmean",
) -> tuple[Tensor, Tensor]:
    if clamp:
        logvar = logvar.clamp(*clamp)
    if eps is None:
        eps = mu.new_empty(samples, *mu.shape).normal_() if samples else torch.randn_like(mu)
    z = mu + torch.exp(0.5 * logvar) * eps
    if prior_mu is None:
        twice = mu * mu + logvar.exp() - 1 - logvar
    else:
        twice = (
            prior_logvar - logvar - 1 + (logvar.exp() + (mu - prior_mu) ** 2) / prior_logvar.exp()
        )
    if free_bits:
        return z, (0.5 * twice.mean(0)).clamp(min=free_bits).sum()
    return z, 0.5 * twice.flatten(1).sum(1) if reduction == "sample" else twice.sum() * (
        0.5 / len(mu)
    )


def reconstruction_loss(
    output: Tensor, target: Tensor, likelihood: str, spread: Tensor | None = None
) -> Tensor:
    if likelihood == "squared_error":
        total = functional.mse_loss(output, target, reduction="sum")
    elif likelihood == "bernoulli":
        total = cross_entropy(output, target, reduction="sum")
    elif likelihood == "gaussian":
        total = (
            0.5
            * ((output - target) ** 2 * torch.exp(-spread) + (spread + math.log(2 * math.pi))).sum()
        )
    elif likelihood == "poisson":
        total = (output.exp() - target * output + torch.lgamma(target + 1)).sum()
    else:
        counts = torch.distributions.NegativeBinomial(
            spread.exp(), logits=output - spread, validate_args=False
        )
        total = -counts.log_prob(target).sum()
    return total / len(target)


def padded_categorical_loss(classes: Sequence[int], like: Tensor) -> Callable[..., Tensor]:
    """One softmax over `[B, classes, columns]`, with the narrower columns padded."""
    counts = torch.tensor(classes, device=like.device)
    place = torch.arange(max(classes), device=like.device)[:, None]
    source = (counts.cumsum(0) - counts + torch.minimum(place, counts - 1)).flatten()
    padding = torch.where(place < counts, 0.0, -math.inf).to(like)

    def loss(output: Tensor, target: Tensor) -> Tensor:
        if min(classes) == max(classes):
            logits, labels = output.view(-1, classes[0]), target.flatten()
        else:
            logits = output.gather(1, source.expand(len(output), -1)).view(-1, *padding.shape)
            logits, labels = logits + padding, target
        return functional.cross_entropy(logits, labels, reduction="sum") / len(target)

    return loss


def segmented_categorical_loss(classes: Sequence[int], like: Tensor) -> Callable[..., Tensor]:
    """Each column's maximum by a scatter, and its sum by a product, with no padding."""
    counts = torch.tensor(classes, device=like.device)
    owner, first = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    members = functional.one_hot(owner).to(like)

    def loss(output: Tensor, target: Tensor) -> Tensor:
        top = output.new_full(target.shape, -math.inf)
        top.scatter_reduce_(1, owner.expand_as(output), output.detach(), "amax")
        shifted = output - top @ members.T
        terms = (shifted.exp() @ members).log() - shifted.gather(1, first + target)
        return terms.sum() / len(target)

    return loss


def looped_categorical_loss(classes: Sequence[int], like: Tensor) -> Callable[..., Tensor]:
    return lambda output, target: sum(
        map(functional.cross_entropy, output.split(list(classes), 1), target.T)
    )


def heads_batched(
    z: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], mask: Tensor
) -> Tensor:
    """The first layers as one masked product, and the rest as batched ones."""
    h = functional.linear(z, (weights[0] * mask[:, None]).flatten(0, 1), biases[0].flatten())
    h = h.unflatten(1, biases[0].shape).transpose(0, 1)
    for weight, bias in zip(weights[1:], biases[1:], strict=True):
        h = torch.baddbmm(bias[:, None], functional.leaky_relu(h, 0.2), weight.mT)
    return h.transpose(0, 1)


class HeadsLoop(torch.nn.Module):
    """A Sequential for each head, on the coordinates that it reads."""

    def __init__(self, mask: Tensor, hidden: Sequence[int]) -> None:
        super().__init__()
        self.reads = [row.nonzero()[:, 0] for row in mask]
        self.heads = torch.nn.ModuleList(
            sequential([len(reads), *hidden, 1], lambda: torch.nn.LeakyReLU(0.2))
            for reads in self.reads
        ).to(mask.device)

    def forward(self, z: Tensor) -> Tensor:
        return torch.stack(
            [
                head(z.index_select(1, reads))
                for head, reads in zip(self.heads, self.reads, strict=True)
            ],
            1,
        )


def sequential(
    widths: Sequence[int], activation: Callable[[], Any] = torch.nn.SiLU
) -> torch.nn.Sequential:
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs), activation()]
    return torch.nn.Sequential(*layers[:-1])


def adversary_mask(latent: int, attributes: int, device: torch.device) -> Tensor:
    own = torch.eye(attributes, latent, dtype=torch.bool, device=device)
    return ~torch.cat([own, own[:, :attributes]], 1)


def guidance(
    z: Tensor, y: Tensor, slope: Tensor, bias: Tensor, adversary: Callable[[Tensor], Tensor]
) -> Tensor:
    """For 0/1 labels with none missing."""
    excitation = cross_entropy(torch.addcmul(bias, slope, z[:, : y.shape[1]]), y, reduction="sum")
    seen = torch.cat([torch.lerp(z.detach(), z, -10.0), 2 * y - 1], 1)
    return (20 * excitation + cross_entropy(adversary(seen)[..., 0], y, reduction="sum")) / len(z)


def warp(image: Tensor, pose: Tensor) -> Tensor:
    x, y, log_scale, angle = pose.unbind(1)
    cos, sin = torch.exp(-log_scale) * angle.cos(), torch.exp(-log_scale) * angle.sin()
    theta = torch.stack([cos, sin, -cos * x - sin * y, -sin, cos, sin * x - cos * y], 1)
    grid = functional.affine_grid(theta.view(-1, 2, 3), image.shape, align_corners=False)
    return functional.grid_sample(image, grid, align_corners=False)
