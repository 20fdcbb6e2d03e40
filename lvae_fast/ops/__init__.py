"""The fused ops: argument checks, and the calls of their kernels."""

from .categorical_loss import categorical_loss
from .class_sums import class_sums
from .guidance_loss import guidance_loss
from .mlp import head_logits, mlp
from .native import build_info
from .reconstruction_loss import reconstruction_loss
from .reparameterize_kl import reparameterize_kl
from .warp import warp

__all__ = [
    "build_info",
    "categorical_loss",
    "class_sums",
    "guidance_loss",
    "head_logits",
    "mlp",
    "reconstruction_loss",
    "reparameterize_kl",
    "warp",
]
