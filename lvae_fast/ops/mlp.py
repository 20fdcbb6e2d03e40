"""The MLP engine: one network for `MLP`, and a group of them for `head_logits`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..reference.common import precision
from ..reference.mlp import LEAKY_SLOPE
from . import checks, native
from .function import KernelFunction
from .internals import constant_when_traced
from .native import any_autocast
from .op import Call, Fields, Ints, Launch, Needs, Op, Tensors
from .router import is_for_export, register, route
from .sizes import is_known

ACTIVATIONS: tuple[str, ...] = native.cpu.activations
_IDENTITY = ACTIVATIONS.index("identity")


class Network(NamedTuple):
    """The struct of this name in csrc/kernels.h."""

    weights: Tensors
    biases: Tensors
    activations: Sequence[str]
    slope: float


def split_network(parameters: Tensors, ints: Ints, slope: float) -> tuple[Network, Ints]:
    """A network from its weights and then its biases, and the ints after its activations' codes."""
    depth = len(parameters) // 2
    activations = [ACTIVATIONS[code] for code in ints[:depth]]
    return Network(parameters[:depth], parameters[depth:], activations, slope), ints[depth:]


class _Arguments(NamedTuple):
    x: Tensor
    classes: Any
    mask: Any
    counts: Ints
    network: Network

    def mlp_input(self) -> Fields:
        """The fields of MlpInput in csrc/kernels.h."""
        return dict(self._asdict(), network=self.network._asdict())


class Mlp(Op[_Arguments]):
    name = "mlp"
    tensor_names = ("the input", "the condition", "mask", "a weight or bias")

    def named(self, call: Call) -> _Arguments:
        (x, classes, mask, *parameters), ints, (slope,) = call
        network, counts = split_network(parameters, ints, slope)
        return _Arguments(x, classes, mask, counts, network)

    def check(self, args: _Arguments) -> None:
        classes, counts, network = args.classes, args.counts, args.network
        checks.floating("the input", args.x)
        rows, width = args.x.shape
        if classes is not None:
            columns = () if classes.ndim == len(counts) == 1 else (len(counts),)
            checks.shape("classes", classes, (rows, *columns), "a column for each count")
            width += sum(counts)
        for i, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
            checks.floating(f"the weight of layer {i}", weight)
            units, expected = weight.shape
            if expected != width:
                raise ValueError(f"layer {i} takes {expected} features, but its input has {width}")
            if bias is not None:
                checks.shape(f"the bias of layer {i}", bias, (units,), "its weight's rows")
            width = units

    def has_kernel(self, args: _Arguments) -> bool:
        return suits_kernels(args.x, args.network.weights)

    def nanoseconds_saved(self, args: _Arguments) -> int | None:
        """The compiler calls a library for each product, and has a loop for each activation."""
        # The reference would multiply by one-hot codes, and follow autocast out of float32.
        if args.classes is not None or any_autocast():
            return None
        weights = args.network.weights
        units = sum([math.prod(weight.shape[:-1]) for weight in weights])
        products = sum([weight.numel() for weight in weights])
        return 25_000 + 8000 * len(weights) + args.x.shape[0] * (units + products // 100)

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        network = args.network
        out = reference.mlp(
            args.x,
            network.weights,
            network.biases,
            network.activations,
            slope=network.slope,
            classes=args.classes,
            counts=args.counts,
        )
        return (out,)

    def forward(self, args: _Arguments, save: bool) -> Launch:
        x, network, saved = args.x, args.network, None
        rows, last = x.shape[0], network.weights[-1].shape
        out = x.new_empty((rows, *last[:-1]))
        if save:
            widths = [weight.shape[-2] for weight in network.weights]
            size_of = native.cpu.mlp_saved
            if native.is_gpu(x):
                size_of = native.cpu.mlp_saved_on_gpu
                widths.insert(0, network.weights[0].shape[-1])
            size = size_of(
                rows=rows,
                groups=math.prod(last[:-2]),
                widths=widths,
                activations=network.activations,
            )
            saved = None if size is None else x.new_empty(size, dtype=precision(x))
        return Launch("mlp_forward", dict(args.mlp_input(), out=out, saved=saved), (out, saved))

    def backward(
        self, args: _Arguments, saved: Tensor | None, grads: Tensors, needs: Any
    ) -> Launch:
        def gradients(parameters: Tensors, wanted: Needs) -> list[Tensor | None]:
            return [
                x.new_empty(t.shape, dtype=precision(x)) if need else None
                for t, need in zip(parameters, wanted, strict=True)
            ]

        x, (grad_out,) = args.x, grads
        grad_x = x.new_empty(x.shape) if needs.x else None
        grad_weights = gradients(args.network.weights, needs.network.weights)
        grad_biases = gradients(args.network.biases, needs.network.biases)
        fields = dict(
            args.mlp_input(),
            saved=saved,
            grad_out=grad_out,
            grad_x=grad_x,
            grad_weights=grad_weights,
            grad_biases=grad_biases,
        )
        return Launch("mlp_backward", fields, (grad_x, None, None, *grad_weights, *grad_biases))


class HeadLogits(Mlp):
    """The same kernels, on weights with an axis of heads."""

    name = "head_logits"
    tensor_names = ("z", *Mlp.tensor_names[1:])

    def check(self, args: _Arguments) -> None:
        z, mask, weights = args.x, args.mask, args.network.weights
        if z.ndim != 2:
            raise ValueError(f"z must have shape (batch, features), not {tuple(z.shape)}")
        check_heads(z.shape[1], weights, args.network.biases)
        if mask is not None:
            if mask.dtype is not torch.bool:
                raise TypeError(f"mask must be bool, not {mask.dtype}")
            checks.shape("mask", mask, (weights[0].shape[0], z.shape[1]), "heads, features")

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        z, mask, (weights, biases, activations, _) = args.x, args.mask, args.network
        if mask is None or not native.is_gpu(z):
            return (
                reference.head_logits(z, weights, biases, mask=mask, activation=activations[0]),
            )
        # For cuBLAS the weights are masked, which spares a copy of z for each head. A NaN would
        # pass a weight of zero, so it is left out, and then spoils the heads that read it.
        is_spoilt = (z.detach() * 0).isnan()
        masked = [torch.where(mask[:, None], weights[0], 0), *weights[1:]]
        logits = reference.head_logits(
            torch.where(is_spoilt, 0, z), masked, biases, activation=activations[0]
        )
        spoilt_reads = is_spoilt.float() @ mask.float().T
        return (logits * torch.where(spoilt_reads > 0, torch.nan, 1).to(logits.dtype)[..., None],)


class MlpFunction(KernelFunction):
    """Runs the kernels that `forward` and `backward` of `Mlp` name."""


class HeadLogitsFunction(KernelFunction):
    """Runs the kernels that `forward` and `backward` of `HeadLogits` name."""


_MLP, _HEADS = register(Mlp, MlpFunction), register(HeadLogits, HeadLogitsFunction)


def _autocast(out: Tensor) -> Tensor:
    """Autocast's dtype, as a Linear layer would give it. The arithmetic stays in float32."""
    device = out.device.type
    if device == "meta" or out.dtype is torch.float64 or not torch.is_autocast_enabled(device):
        return out
    return out.to(torch.get_autocast_dtype(device))


def mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activations: Sequence[str],
    *,
    slope: float = LEAKY_SLOPE,
    classes: Tensor | None = None,
    counts: Sequence[int] = (),
) -> Tensor:
    """Linear layers `[out, in]`, each followed by its activation, as one autograd node.

    The first layer reads `x [B, D]`, and then a one-hot code of each column of `classes [B, C]`
    with `counts[c]` places. One column may be `[B]`. A label that is no class makes its row NaN.
    """
    if not len(weights) == len(biases) == len(activations) > 0:
        raise ValueError("weights, biases and activations must hold one entry for each layer")
    if classes is not None and not isinstance(classes, Tensor):
        classes = checks.data("classes", classes, x.device)
    ints = (*map(ACTIVATIONS.index, activations), *(() if classes is None else counts))
    out = route(_MLP, (x, classes, None, *weights, *biases), ints, (slope,))[0]
    return _autocast(out) if any_autocast() else out


def head_activations(weights: Sequence[Tensor], biases: Sequence[Tensor], activation: str) -> Ints:
    """Each layer's, for a group of networks."""
    if len(weights) != len(biases) or not len(weights):
        raise ValueError(
            f"weights and biases must hold one tensor for each layer, not {len(weights)} and "
            f"{len(biases)}"
        )
    hidden = checks.choice("activation", activation, ACTIVATIONS)
    return (hidden,) * (len(weights) - 1) + (_IDENTITY,)


def check_heads(inputs: int, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
    heads = -1
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        checks.floating("each of weights", weight)
        checks.floating("each of biases", bias)
        shape = weight.shape
        if len(shape) != 3 or shape[2] != inputs or (i > 0 and shape[0] != heads) or 0 in shape:
            raise ValueError(
                f"weights[{i}] must have shape ({heads if i else 'heads'}, outputs, {inputs}), "
                f"not {tuple(shape)}"
            )
        heads, inputs = shape[0], shape[1]
        checks.shape(f"biases[{i}]", bias, (heads, inputs), "heads, outputs")


@constant_when_traced
def _most_rows(*arguments: Any) -> int:
    return _cached_most_rows(*arguments)


@functools.cache
def _cached_most_rows(*arguments: Any) -> int:
    """`most_rows` of csrc/kernels.h. Its last argument is a GPU, which it makes the current one."""
    with torch.cuda.device(arguments[-1]):
        return native.cuda().most_rows(*arguments)


def suits_kernels(x: Tensor, weights: Sequence[Tensor], is_guidance: bool = False) -> bool:
    """Whether our kernels take these networks on `x`. On a GPU, large ones are faster on cuBLAS."""
    if not native.is_gpu(x):
        return True
    if is_for_export():  # whose graph must serve every batch size
        return False
    first = weights[0].shape
    sizes = (math.prod(first[:-2]), first[-1], *[weight.shape[-2] for weight in weights])
    groups, *widths = [operator.index(size) for size in sizes]
    is_double, device = x.dtype is torch.float64, x.device.index or 0
    most_rows = _most_rows(groups, tuple(widths), is_guidance, is_double, device)
    return is_known(x.numel() > 0) and is_known(x.shape[0] <= most_rows)


def head_logits(
    z: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    *,
    mask: Tensor | None = None,
    activation: str = "leaky_relu",
) -> Tensor:
    """T independent MLPs on one input, as one autograd node.

    Args:
        z: `[B, D]`.
        weights, biases: `[T, out, in]` and `[T, out]` for each layer.
        mask: bool `[T, D]`, True where a head reads a coordinate.
        activation: between layers: "leaky_relu" (slope 0.2), "relu", "silu", "tanh" or "sigmoid".

    Returns:
        `[B, T, out]`, in `z`'s dtype.
    """
    checks.floating("z", z)
    codes = head_activations(weights, biases, activation)
    if mask is not None:
        mask = checks.data("mask", mask, z.device)
    out = route(_HEADS, (z, None, mask, *weights, *biases), codes, (LEAKY_SLOPE,))[0]
    return _autocast(out) if any_autocast() else out
