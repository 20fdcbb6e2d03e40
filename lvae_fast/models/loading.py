from typing import Any

import torch
from torch import nn

from ..ops.generators import restored_afterwards
from . import edits, files
from .cvae import CVAE
from .guided import GuidedVAE
from .migrations import Description, State
from .unsupervised import UnsupervisedGuidedVAE
from .vae import VAE

MODELS: dict[str, Any] = {
    kind.__name__: kind for kind in (VAE, CVAE, GuidedVAE, UnsupervisedGuidedVAE)
}
Networks = dict[str, nn.Module | None]
_MOST_REPLACED = 2**26  # weights, beyond the number in the file


def load(
    path: files.PathLike, encoder: nn.Module | None = None, decoder: nn.Module | None = None
) -> Any:
    """Reads a file of `model.save`, or a checkpoint of `fit`, onto the CPU and in `eval()` mode.

    No code is stored. For a model with its own `encoder` or `decoder`, pass a new instance, which
    receives the saved weights. So too for a built-in one that was edited to hold more than torch's
    plain layers. A subclass comes back as the model that it derives from.
    """
    tensors, description = files.read(path)
    if str(description.get("model")) not in MODELS:
        raise ValueError(f"{path} holds an unknown model, {description.get('model')!r}")
    networks: Networks = {"encoder": encoder, "decoder": decoder}
    # On the meta device the model takes no memory, whatever sizes the file claims.
    with files.blamed_on(path), torch.device("meta"):
        _check_counts(description["config"], tensors)
        complaint = _complaint(description, networks)
        sketch = None if complaint else _built(description, networks, tensors)
    if sketch is None:
        raise ValueError(f"{path} was saved with {complaint}")
    files.check_shapes(sketch, tensors, path)
    with restored_afterwards(cpu := torch.device("cpu")), cpu:
        model = _built(description, networks, tensors)
    files.restore(model, tensors, path, assign=True)
    with files.blamed_on(path):
        model.restore_derived(files.group(tensors, files.DERIVED))
    return model.eval()


def _check_counts(config: dict[str, Any], tensors: State) -> None:
    """Layers and attributes are Python objects, which take memory even on the meta device."""
    for name in ("hidden", "adversary", "convolutions"):
        if len(config.get(name, ())) > len(tensors) + 100:
            raise ValueError(f"{name} has more layers than the file has tensors")
    if not isinstance(config.get("n_attributes", []), list):
        raise ValueError("n_attributes is not a list")


def _complaint(description: Description, networks: Networks) -> str | None:
    """What is wrong with the networks that the user has passed or left out."""
    own, edited = description["own_networks"], description.get("edits", {})
    for name, network in networks.items():
        if name in own and network is None:
            return f"its own {name}: pass a new one as {name}="
        if name not in own and name not in edited and network is not None:
            return f"the built-in {name}, so {name}= is not wanted"
    for name, outline in edited.items():
        if (network := networks.get(name)) is not None:
            if not edits.matches(network, outline):
                return f"another {name} than the one given: {outline}"
        elif edits.rebuilt(outline) is None:
            if name in networks:
                return f"an edited {name}: pass a new one with the same edits as {name}="
            return (
                f"an edited {name}: build the model with the same edits, and call its "
                "load_state_dict(safetensors.torch.load_file(path), strict=False)"
            )
    return None


def _built(description: Description, networks: Networks, tensors: State) -> Any:
    edited = {
        name: edits.rebuilt(outline) if networks.get(name) is None else networks[name]
        for name, outline in description.get("edits", {}).items()
    }
    networks = {name: edited.get(name, network) for name, network in networks.items()}
    model = MODELS[description["model"]](**description["config"], **networks)
    model.user_networks = list(description["own_networks"])
    # A part that an edit replaces is built first, and no tensor of the file vouches for its size.
    room = _MOST_REPLACED + sum(tensor.numel() for tensor in tensors.values())
    for name, part in edited.items():
        if getattr(model, name) is not part and _size(getattr(model, name)) > room:
            raise ValueError(f"the {name} that was replaced is far larger than the file")
        setattr(model, name, part)
    model.restore(description)
    return model


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
