"""Parts of a model that the user has changed, so that its configuration no longer describes them.

A file outlines each such part. `load` builds it again if it is a sequence of torch's plain layers.
"""

import functools
import inspect
import json
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..layers import MLP
from ..ops.internals import named_layers

Outline = dict[str, Any]

_SEQUENCES: dict[str, type[nn.Sequential]] = {"MLP": MLP, "Sequential": nn.Sequential}
_FILES = ("activation", "batchnorm", "dropout", "flatten", "linear", "normalization")
_LAYERS = {
    name: kind
    for name, kind in vars(nn).items()
    if isinstance(kind, type) and kind.__module__.removeprefix("torch.nn.modules.") in _FILES
}


def outline(module: Any) -> Outline:
    """What decides a module's function, but for its tensors' values and its hooks."""
    kind = type(module)
    is_torchs, is_ours = (kind.__module__.startswith(name) for name in ("torch.", "lvae_fast."))
    name = kind.__name__ if is_torchs or is_ours else f"your {kind.__name__}"
    found: Outline = {"type": f"{name} with another forward" if "forward" in vars(module) else name}
    if layers := [[key, outline(m)] for key, m in named_layers(module) if m is not None]:
        found["layers"] = layers
    elif not is_ours:
        plain = {k: v for k, v in vars(module).items() if _is_plain(v) and not k.startswith("_")}
        found["options"] = {key: value for key, value in plain.items() if key != "training"}
        found["shapes"] = {key: p.shape for key, p in module.named_parameters()}
    return found


def find_edits(model: Any, kind: Any) -> dict[str, Outline]:
    """The outline of each part that is not as `kind`, one of our models, would build it."""
    built = _outlines_as_built(kind, json.dumps(kind.config(model)), tuple(model.user_networks))
    now = _outlines(model, built.keys())
    return {name: found for name, found in now.items() if found != built[name]}


def matches(module: nn.Module, saved: Outline) -> bool:
    return bool(json.loads(json.dumps(outline(module))) == saved)


def rebuilt(saved: Outline) -> nn.Module | None:
    """A new module with this outline, or None if it has code that no file can hold."""
    try:
        module = _built(saved)
    except (KeyError, TypeError):
        return None
    return module if matches(module, saved) else None


def _built(saved: Outline) -> nn.Module:
    if saved["type"] in _SEQUENCES:
        sequence = _SEQUENCES[saved["type"]]()
        for name, layer in saved.get("layers", ()):
            sequence.add_module(name, _built(layer))
        return sequence
    kind = _LAYERS[saved["type"]]
    options = {**saved["options"], "bias": "bias" in saved["shapes"]}
    accepted = inspect.signature(kind).parameters
    module: nn.Module = kind(**{name: options[name] for name in options if name in accepted})
    return module


@functools.lru_cache(maxsize=8)  # a checkpoint asks after every epoch
def _outlines_as_built(
    kind: Any, config: str, user_networks: tuple[str, ...]
) -> dict[str, Outline]:
    with torch.device("meta"):
        model = kind(**json.loads(config), **{name: nn.Identity() for name in user_networks})
    return _outlines(model, {name for name, _ in named_layers(model)} - set(user_networks))


def _outlines(model: nn.Module, names: Collection[str]) -> dict[str, Outline]:
    return {name: outline(getattr(model, name)) for name in sorted(names)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)
