"""The file format: safetensors, with a JSON description under one metadata key."""

import contextlib
import copy
import glob
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from .migrations import MIGRATIONS, Description, Migration, State

FORMAT_VERSION = 2
# The prefixes of a checkpoint's tensors that are not the model's own.
TRAINING = "training/"
MOMENTS, BEST = f"{TRAINING}adam/", f"{TRAINING}best/"
DERIVED = "derived/"  # of what a model worked out after training, outside its `state_dict`
_KEY = "lvae_fast"
PathLike = str | os.PathLike[str]


def write(path: PathLike, tensors: Mapping[str, Tensor], description: Description) -> None:
    """Replaces the file in one step, so that a crash leaves either the old one or the new."""
    target = Path(path).resolve()
    # Copies, because safetensors refuses tied and strided tensors.
    own = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, t in tensors.items()
    }
    text = json.dumps({**description, "format_version": FORMAT_VERSION})
    content = safetensors.torch.save(own, {_KEY: text})
    while True:
        with _temporary_file(target) as partial:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            # Another writer of this path may have finished, and taken our file for a leftover.
            with contextlib.suppress(FileNotFoundError):
                partial.replace(target)
                break
    _remove_leftovers(target)


def check_writable(path: PathLike) -> None:
    """Raises the OSError that `write` would, and leaves the file itself alone."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a directory")
    if target.parent.is_file():
        raise NotADirectoryError(f"{target.parent} is not a directory")
    with _temporary_file(target) as partial:
        partial.write_bytes(b"\0")
    _remove_leftovers(target)


@contextlib.contextmanager
def _temporary_file(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def _remove_leftovers(target: Path) -> None:
    """Removes the temporary files of writers that were killed."""
    for partial in target.parent.glob(f".{glob.escape(target.name)}.{32 * '[0-9a-f]'}"):
        with contextlib.suppress(OSError):  # it is gone already, or is another user's
            partial.unlink()


def read(path: PathLike) -> tuple[State, Description]:
    """The file's content in today's format. "format_version" stays the one it was written in."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})[_KEY])
            version = int(description["format_version"])
            # Cloned, so that nothing stays mapped to a file that may be replaced.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is a safetensors file, but lvae_fast did not write it") from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "lvae_fast reads: upgrade lvae_fast"
        )
    with blamed_on(path):
        for older in range(version, FORMAT_VERSION):
            tensors, description = _migrated(tensors, description, MIGRATIONS[older])
    return tensors, description


@contextlib.contextmanager
def blamed_on(path: PathLike) -> Iterator[None]:
    """For code that fails only if the file's description is incomplete or makes no sense."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise ValueError(f"{path} is damaged: {type(e).__name__}: {e}") from e


def group(tensors: State, prefix: str) -> State:
    """The tensors under a prefix, without it. The empty prefix gives the model's own."""
    found = {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}
    return {name: t for name, t in found.items() if not name.startswith((TRAINING, DERIVED))}


def prefixed(state: Mapping[str, Tensor], prefix: str) -> State:
    return {prefix + name: t for name, t in state.items()}


def _migrated(tensors: State, old: Description, migration: Migration) -> tuple[State, Description]:
    def renamed(name: str) -> str:
        start = next((start for start in migration.renamed if name.startswith(start)), None)
        return name if start is None else migration.renamed[start] + name.removeprefix(start)

    result = {name: t for name, t in tensors.items() if name.startswith((TRAINING, DERIVED))}
    result = {name: t for name, t in result.items() if not name.startswith((MOMENTS, BEST))}
    for prefix in (MOMENTS, BEST, ""):
        state = {renamed(name): t for name, t in group(tensors, prefix).items()}
        description = copy.deepcopy(old)
        for step in migration.steps if state and prefix != MOMENTS else ():
            step(state, description)
        result |= prefixed(state, prefix)
    return result, description


def check_shapes(model: nn.Module, tensors: State, path: PathLike) -> None:
    """Raises unless the file has exactly the model's tensors. They may be on the meta device."""
    state = group(tensors, "")
    own = model.state_dict(keep_vars=True)
    for name in sorted(own.keys() | state.keys()):
        saved, here = (tuple(s[name].shape) if name in s else "absent" for s in (state, own))
        if saved != here:
            raise ValueError(
                f"{path} does not fit the model: {name} is {saved} in the file and {here} in "
                "the model"
            )


def restore(model: nn.Module, tensors: State, path: PathLike, assign: bool = False) -> None:
    """Gives the model a file's weights, all or none. With `assign`, in the file's dtypes."""
    check_shapes(model, tensors, path)
    state, own = group(tensors, ""), model.state_dict(keep_vars=True)
    for name in own if assign else ():  # in place, so that tied weights stay tied
        own[name].data = torch.empty_like(own[name], dtype=state[name].dtype, device="cpu")
    model.load_state_dict(state)
