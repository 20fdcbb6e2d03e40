"""Pure-PyTorch twins of the ops, with the same signatures. They define what the kernels compute.

They leave the checking of arguments to the ops.
"""

from .categorical_loss import categorical_loss
from .class_sums import class_sums
from .confine import confine
from .guidance_loss import GuidanceOutput, guidance_loss
from .mlp import head_logits, mlp
from .noise import normal_noise, philox
from .reconstruction_loss import reconstruction_loss
from .reparameterize_kl import reparameterize_kl
from .standardize import standardize
from .warp import warp

__all__ = [
    "GuidanceOutput",
    "categorical_loss",
    "class_sums",
    "confine",
    "guidance_loss",
    "head_logits",
    "mlp",
    "normal_noise",
    "philox",
    "reconstruction_loss",
    "reparameterize_kl",
    "standardize",
    "warp",
]
