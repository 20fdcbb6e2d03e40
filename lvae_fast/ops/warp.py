from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import reference
from . import checks, native
from .function import KernelFunction
from .op import Call, Launch, Op, Tensors
from .router import register, route

_BORDER, _MAX_PIXELS = native.cpu.warp_border, native.cpu.max_warp_pixels


class _Arguments(NamedTuple):
    image: Tensor
    pose: Tensor


class Warp(Op[_Arguments]):
    name = "warp"
    tensor_names = _Arguments._fields

    def named(self, call: Call) -> _Arguments:
        return _Arguments(*call.tensors)

    def check(self, args: _Arguments) -> None:
        image, pose = args.image, args.pose
        checks.floating("image", image)
        checks.floating("pose", pose)
        if image.ndim != 4:
            raise ValueError(
                f"image must have shape (batch, channels, height, width), not {tuple(image.shape)}"
            )
        checks.shape("pose", pose, (image.shape[0], 4), "batch; x, y, log scale, angle")

    def has_kernel(self, args: _Arguments) -> bool:
        height, width = args.image.shape[2:]
        return (height + _BORDER) * (width + _BORDER) <= _MAX_PIXELS

    can_record = has_kernel

    def reference(self, args: _Arguments) -> Sequence[Tensor]:
        return (reference.warp(args.image, args.pose),)

    def forward(self, args: _Arguments, save: bool) -> Launch:
        out = args.image.new_empty(args.image.shape)
        return Launch("warp_forward", dict(args._asdict(), out=out), (out, None))

    def backward(
        self, args: _Arguments, saved: Tensor | None, grads: Tensors, needs: Any
    ) -> Launch:
        (grad_out,) = grads
        results = dict(
            grad_image=args.image.new_empty(args.image.shape),
            grad_pose=args.pose.new_empty(args.pose.shape),
        )
        fields = dict(args._asdict(), grad_out=grad_out, **results)
        return Launch("warp_backward", fields, tuple(results.values()))


class WarpFunction(KernelFunction):
    """Runs the kernels that `forward` and `backward` of `Warp` name."""


_OP = register(Warp, WarpFunction)


def warp(image: Tensor, pose: Tensor) -> Tensor:
    """Scales and turns each image about its centre and then shifts it, with bilinear sampling.

    Args:
        image: `[B, C, H, W]`. Beyond its edges it is zero.
        pose: `[B, 4]`: the shift right and down, in half widths and half heights; the log of the
            scale; and the clockwise angle in radians.
    """
    return route(_OP, (image, pose), (), ())[0]
