import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import reference
from ..reference import GuidanceOutput
from ..reference.common import precision
from ..reference.mlp import LEAKY_SLOPE
from . import checks, native
from .function import KernelFunction
from .mlp import Network, check_heads, head_activations, split_network, suits_kernels
from .op import Call, Ints, Launch, Op, Tensors
from .router import can_read, register, route


class _Arguments(NamedTuple):
    z: Tensor
    y: Tensor
    weight: Any
    slope: Tensor
    bias: Tensor
    counts: Ints
    adversary: Network
    excitation_weight: float
    reversal: float

    def parameters(self) -> list[Tensor]:
        return [self.slope, self.bias, *self.adversary.weights, *self.adversary.biases]


class GuidanceLoss(Op[_Arguments]):
    name = "guidance_loss"
    tensor_names = ("z", "y", "weight", "slope", "bias", "a weight or bias of the adversary")

    def named(self, call: Call) -> _Arguments:
        (z, y, weight, slope, bias, *parameters), ints, (excitation_weight, reversal) = call
        adversary, counts = split_network(parameters, ints, LEAKY_SLOPE)
        return _Arguments(z, y, weight, slope, bias, counts, adversary, excitation_weight, reversal)

    def check(self, args: _Arguments) -> None:
        z, y, counts, biases = args.z, args.y, args.counts, args.adversary.biases
        if z.ndim != 2:
            raise ValueError(f"z must have shape (batch, latent), not {tuple(z.shape)}")
        (rows, latent), attributes = z.shape, len(counts)
        guided = sum(counts) - attributes
        if not attributes or min(counts) < 2 or guided > latent:
            raise ValueError(
                f"n_classes, {list(counts)}, must each be 2 or more, and take k - 1 coordinates "
                f"each of z's {latent}"
            )
        checks.shape("y", y, (rows, attributes), "batch, attributes")
        for name, value in (("slope", args.slope), ("bias", args.bias)):
            checks.floating(name, value)
            checks.shape(name, value, (guided,), "one for each guided coordinate")
        check_heads(latent + guided, args.adversary.weights, biases)
        checks.shape("biases[-1]", biases[-1], (attributes, max(counts) - 1), "attributes, logits")
        if args.weight is not None:
            checks.broadcasts("weight", args.weight, "y", y.shape)

    def has_kernel(self, args: _Arguments) -> bool:
        return suits_kernels(args.z, args.adversary.weights, is_guidance=True)

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        return reference.guidance_loss(
            args.z,
            args.y,
            args.slope,
            args.bias,
            args.adversary.weights,
            args.adversary.biases,
            n_classes=args.counts,
            weight=args.weight,
            activation=args.adversary.activations[0],
            excitation=args.excitation_weight,
            reversal=args.reversal,
        )

    def forward(self, args: _Arguments, save: bool) -> Launch:
        z, saved = args.z, None
        loss, excitation, inhibition = (z.new_empty((), dtype=precision(z)) for _ in range(3))
        if save:
            sizes = [parameter.numel() for parameter in args.parameters()]
            saved = loss.new_empty(native.cpu.guidance_loss_saved(z=z.numel(), parameters=sizes))
        results = dict(loss=loss, excitation=excitation, inhibition=inhibition, saved=saved)
        fields = dict(
            z=z,
            y=args.y,
            weight=args.weight,
            slope=args.slope,
            bias=args.bias,
            counts=args.counts,
            adversary=args.adversary._asdict(),
            excitation_weight=args.excitation_weight,
            **results,
        )
        return Launch("guidance_loss_forward", fields, tuple(results.values()))

    def backward(
        self, args: _Arguments, saved: Tensor | None, grads: Tensors, needs: Any
    ) -> Launch:
        grad_loss, grad_excitation, grad_inhibition = grads
        grad_z, *grad_parameters = (t.new_empty(t.shape) for t in (args.z, *args.parameters()))
        fields = dict(
            saved=saved,
            grad_loss=grad_loss,
            grad_excitation=grad_excitation,
            grad_inhibition=grad_inhibition,
            excitation_weight=args.excitation_weight,
            reversal=args.reversal,
            grads=[grad_z, *grad_parameters],
        )
        return Launch("guidance_loss_backward", fields, (grad_z, None, None, *grad_parameters))


class GuidanceLossFunction(KernelFunction):
    """Runs the kernels that `forward` and `backward` of `GuidanceLoss` name."""


_OP = register(GuidanceLoss, GuidanceLossFunction)


def guidance_loss(
    z: Tensor,
    y: Tensor,
    slope: Tensor,
    bias: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    *,
    n_classes: Sequence[int] | None = None,
    weight: Tensor | None = None,
    activation: str = "leaky_relu",
    excitation: float = 20.0,
    reversal: float = 10.0,
) -> GuidanceOutput:
    """Excitation and inhibition (Ding et al. 2020) as one autograd node. `Guidance` wraps it.

    An attribute with k classes owns the next k - 1 coordinates of `z`, G in all. Its logits are
    `slope * z + bias` on them, against zero for class 0. Its adversary predicts it from the other
    coordinates and the other attributes' labels.

    Args:
        z: `[B, D]`.
        y: `[B, T]`: -1/+1, 0/1, bool or class indices; NaN is a missing label.
        slope, bias: `[G]`.
        weights, biases: the adversaries, as for `head_logits`, from `D + G` inputs to the largest
            k - 1 outputs.
        n_classes: each attribute's k; 2 if left out.
        weight: a constant factor on each label's losses; broadcasts to `y`.
        excitation: the excitation's weight in `loss`.
        reversal: `z` receives the adversaries' gradient times minus this.
    """
    checks.floating("z", z)
    y = checks.data("y", y, z.device)
    if n_classes is None:
        checks.floating("slope", slope)
        n_classes = [2] * slope.numel()
    if y.ndim == 1 and len(n_classes) == 1:
        y = y[:, None]
    if weight is not None:
        weight = checks.data("weight", weight, z.device).detach()
    tensors = (z, y.detach() if y.requires_grad else y, weight, slope, bias, *weights, *biases)
    ints = (*head_activations(weights, biases, activation), *n_classes)
    out = GuidanceOutput(*route(_OP, tensors, ints, (float(excitation), float(reversal))))
    # A bad label makes the loss NaN, so only then is there anything to look for.
    if can_read(out.loss) and math.isnan(out.loss.item()):
        checks.attribute_labels(y, n_classes)
    return out
