"""Each op's work, for us and for each peer: a function, and the tensors that get gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import plain_ops
import torch
from ratios import OURS
from torch import Tensor

import lvae_fast as lv


class Work(NamedTuple):
    forward: Callable[[], Any]
    leaves: Sequence[Tensor]

    def as_run_by(self, contender: str) -> "Work":
        if "compiled" not in contender:
            return self
        return Work(torch.compile(self.forward, fullgraph=True, dynamic=False), self.leaves)

    def with_backward(self) -> Callable[[], Any]:
        def outputs() -> tuple[Tensor, ...]:
            out = self.forward()
            return out if isinstance(out, tuple) else (out,)

        upstream = [torch.rand_like(y) for y in outputs()]
        return lambda: torch.autograd.grad(outputs(), self.leaves, upstream)


def leaf(*shape: int, strided: bool = False, **options: Any) -> Tensor:
    """If `strided`, one half of a projection, and for images channels last."""
    if not strided or len(shape) < 2:
        return torch.randn(shape, **options).requires_grad_()
    whole = torch.randn(shape[0], 2 * shape[1], *shape[2:], **options)
    if len(shape) == 4:
        whole = whole.contiguous(memory_format=torch.channels_last)
    return whole.chunk(2, 1)[0].requires_grad_()


def reparameterize_kl(
    contender: str, shape: Sequence[int], variant: str = "", **options: Any
) -> Work:
    leaves = [leaf(*shape, **options), leaf(*shape, **options)]
    if variant == "prior":
        leaves += [leaf(*shape, **options), leaf(*shape, **options)]
    named = {
        "clamp": {"clamp": (-30.0, 20.0)},
        "free_bits": {"free_bits": 0.5},
        "samples": {"samples": 3},
        "sample": {"reduction": "sample"},
        "eps": {"eps": torch.randn_like(leaves[0])},
    }.get(variant, {})
    ops = lv if OURS in contender else plain_ops
    return Work(lambda: ops.reparameterize_kl(*leaves, **named), leaves)


def reconstruction_loss(
    contender: str, likelihood: str, shape: Sequence[int], **options: Any
) -> Work:
    output = leaf(*shape, **options)
    spread, target = output.new_empty(shape[1:]).normal_().requires_grad_(), torch.rand_like(output)
    if likelihood in ("poisson", "negative_binomial"):
        target = torch.poisson(4 * target.float()).to(target)
    name = {"gaussian": "logvar", "negative_binomial": "log_dispersion"}.get(likelihood)
    leaves, named = ([output, spread], {name: spread}) if name else ([output], {})
    if OURS in contender:
        return Work(lambda: lv.reconstruction_loss(output, target, likelihood, **named), leaves)
    return Work(lambda: plain_ops.reconstruction_loss(output, target, likelihood, spread), leaves)


def categorical_loss(contender: str, rows: int, classes: Sequence[int], **options: Any) -> Work:
    output = leaf(rows, sum(classes), **options)
    target = torch.stack([torch.randint(k, (rows,), device=output.device) for k in classes], 1)
    if OURS in contender:
        loss = functools.partial(lv.reconstruction_loss, likelihood="categorical", classes=classes)
    else:
        loss = getattr(plain_ops, f"{contender.split()[-1]}_categorical_loss")(classes, output)
    return Work(lambda: loss(output, target), [output])


def _plain_heads(
    contender: str, heads: lv.ClassifierHeads, mask: Tensor
) -> tuple[Any, list[Tensor]]:
    weights, biases = heads.weights, heads.biases
    if "loop" in contender:
        loop = plain_ops.HeadsLoop(mask, heads.widths[1:-1]).to(weights[0].dtype)
        return loop, list(loop.parameters())
    factors = mask.to(weights[0])
    return lambda z: plain_ops.heads_batched(z, weights, biases, factors), weights + biases


def head_logits(
    contender: str, rows: int, latent: int, count: int, hidden: Sequence[int], **options: Any
) -> Work:
    z = leaf(rows, latent, **options)
    mask = ~torch.eye(count, latent, dtype=torch.bool, device=z.device)
    ours = lv.ClassifierHeads(latent, count, hidden, mask=mask).to(z)
    heads, leaves = (
        (ours, ours.parameters()) if OURS in contender else _plain_heads(contender, ours, mask)
    )
    return Work(lambda: heads(z), [z, *leaves])


def guidance(contender: str, rows: int, latent: int, count: int, **options: Any) -> Work:
    z = leaf(rows, latent, **options)
    y = z.new_empty(rows, count).bernoulli_()
    ours = lv.Guidance(latent, count).to(z)
    if OURS in contender:
        return Work(lambda: ours(z, y).loss, [z, *ours.parameters()])
    heads, leaves = _plain_heads(
        contender, ours.adversary, plain_ops.adversary_mask(latent, count, z.device)
    )
    slope, bias = ours.slope, ours.bias
    return Work(lambda: plain_ops.guidance(z, y, slope, bias, heads), [z, slope, bias, *leaves])


def mlp(
    contender: str,
    rows: int,
    widths: Sequence[int],
    activation: Any = torch.nn.SiLU,
    **options: Any,
) -> Work:
    x = leaf(rows, widths[0], **options)
    network = plain_ops.sequential(widths, activation).to(x)
    network = lv.MLP.from_torch(network) if OURS in contender else network
    return Work(lambda: network(x), [x, *network.parameters()])


def warp(contender: str, shape: Sequence[int], **options: Any) -> Work:
    image = leaf(*shape, **options)
    pose = image.new_empty(shape[0], 4).normal_(std=0.2).requires_grad_()
    ops = lv if OURS in contender else plain_ops
    return Work(lambda: ops.warp(image, pose), [image, pose])
