from typing import Any

import torch
from torch import nn

from . import files
from .cvae import CVAE
from .guided import GuidedVAE
from .unsupervised import UnsupervisedGuidedVAE
from .vae import VAE

MODELS: dict[str, Any] = {
    kind.__name__: kind for kind in (VAE, CVAE, GuidedVAE, UnsupervisedGuidedVAE)
}


def load(
    path: files.PathLike, encoder: nn.Module | None = None, decoder: nn.Module | None = None
) -> Any:
    """Reads a file of `model.save`, or a checkpoint of `fit`, onto the CPU and in `eval()` mode.

    No code is stored. For a model with its own `encoder` or `decoder`, pass a new instance, which
    receives the saved weights. A subclass comes back as the model that it derives from.
    """
    tensors, description = files.read(path)
    if description.get("model") not in MODELS:
        raise ValueError(f"{path} holds an unknown model, {description.get('model')!r}")
    networks = {"encoder": encoder, "decoder": decoder}
    for name, network in networks.items():
        if name in description["own_networks"] and network is None:
            raise ValueError(f"{path} was saved with its own {name}: pass a new one as {name}=")
        if name not in description["own_networks"] and network is not None:
            raise ValueError(f"{path} was saved with the built-in {name}, so {name}= is not wanted")
    with torch.random.fork_rng(devices=[]):
        model = MODELS[description["model"]](**description["config"], **networks)
    model.restore(description)
    files.restore(model, tensors, path, assign=True)
    return model.eval()
