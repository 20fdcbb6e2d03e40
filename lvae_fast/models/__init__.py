"""The models. They share one core, and differ by their equations."""

from .cvae import CVAE
from .guided import GuidedVAE
from .loading import load
from .output import ModelOutput
from .unsupervised import UnsupervisedGuidedVAE
from .vae import VAE

__all__ = ["CVAE", "VAE", "GuidedVAE", "ModelOutput", "UnsupervisedGuidedVAE", "load"]
