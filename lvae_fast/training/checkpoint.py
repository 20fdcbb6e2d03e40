"""The file that a run resumes from."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..models import files
from ..models.core import Autoencoder
from .optimizer import Optimizer
from .run_state import RunState
from .world import World

_LOADER = f"{files.TRAINING}loader/generator"
_OLD_CHECKSUM = "data checksum"  # a setting that is compared with files of format 1 alone


class Checkpoint:
    """A model file with the rest of the run added. Raises at once if it could not be written.

    Args:
        generator: a DataLoader's own, whose state is saved too.
    """

    def __init__(
        self,
        path: files.PathLike,
        optimizer: Optimizer,
        generator: torch.Generator | None,
        world: World,
    ) -> None:
        self.path, self.optimizer, self.generator, self.world = path, optimizer, generator, world
        self.model: Autoencoder = optimizer.model
        self._target = Path(path).absolute()  # a callback may change the working directory
        self._settings: dict[str, Any] = {}
        self._betas: list[float] = []
        self._is_default_beta = False
        self._frozen_at_start = self._frozen()
        world.on_first(self._check_writable)

    def write(self, run: RunState) -> None:
        """No process returns before the file is there."""
        self.world.on_first(lambda: self._write(run))

    def resume(
        self,
        settings: dict[str, Any],
        betas: Sequence[float],
        is_default_beta: bool,
        seed: int | None,
    ) -> RunState | None:
        """Restores the model and the optimizer if the file exists, or raises and changes neither.

        The file must be of a run with these settings and betas, and with this seed if one is given.
        The default betas depend on the number of epochs, which may grow, so they always match.
        """
        self._settings = json.loads(json.dumps({**self.model.description(), **settings}))
        del self._settings["schema"]  # the data's values count, and not what holds or names them
        self._betas, self._is_default_beta = list(betas), is_default_beta
        content = self.world.on_first(
            lambda: files.read(self._target) if self._target.exists() else None
        )
        if content is None:
            return None
        tensors, description = content
        if "progress" not in description:
            raise ValueError(
                f"checkpoint {self.path} is a saved model, not a run: choose another path"
            )
        moments = files.group(tensors, files.MOMENTS)
        with files.blamed_on(self.path):
            run = RunState(**description["progress"], best=files.group(tensors, files.BEST))
            difference = self._difference(description, run, seed)
            if _LOADER in tensors:
                torch.Generator().set_state(tensors[_LOADER])
        if difference:
            raise ValueError(
                f"checkpoint {self.path} is of another run, whose {difference}: choose another "
                "path, or delete it to start again"
            )
        # Format 1 had one count for all parameters.
        counts = description.get("counts", dict.fromkeys(moments, run.step))
        state = self.optimizer.checked(moments, counts, f"checkpoint {self.path}")
        if run.best:
            files.check_shapes(self.model, run.best, self.path)
        files.restore(self.model, tensors, self.path)
        self.optimizer.state = state
        if self.generator is not None and _LOADER in tensors:
            self.generator.set_state(tensors[_LOADER])
        # What a callback froze or unfroze stays so, unless the user has now chosen otherwise.
        if description.get("frozen_at_start") == self._frozen_at_start:
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad_(name not in description["frozen"])
        return run

    def _difference(self, saved: dict[str, Any], run: RunState, seed: int | None) -> str:
        """The first thing in which the saved run differs from this one, or "" if there is none."""
        # The model may be as it was at the run's start, or as a callback left it.
        records = [saved["settings"], saved, {"seed": run.seed}]
        for name, value in (self._settings | ({} if seed is None else {"seed": seed})).items():
            known = [record[name] for record in records if name in record]  # format 1 lacks some
            if known and value not in known:
                return f"{name} was {known[0]!s:.200} and not {value!s:.200}"
        if self._is_default_beta and saved.get("is_default_beta"):
            return ""
        betas = saved.get("betas", run.history["beta"])
        for epoch, (before, now) in enumerate(zip(betas, self._betas, strict=False)):
            if before != now:
                return f"beta in epoch {epoch} was {before} and not {now}"
        return ""

    def _write(self, run: RunState) -> None:
        tensors = {
            **self.model.state_dict(),
            **files.prefixed(self.optimizer.state.moments, files.MOMENTS),
            **files.prefixed(run.best, files.BEST),
        }
        if self.generator is not None:
            tensors[_LOADER] = self.generator.get_state()
        description = {
            **self.model.description(),
            "settings": {k: v for k, v in self._settings.items() if k != _OLD_CHECKSUM},
            "betas": self._betas,
            "is_default_beta": self._is_default_beta,
            "progress": {name: value for name, value in vars(run).items() if name != "best"},
            "counts": self.optimizer.state.counts,
            "frozen_at_start": self._frozen_at_start,
            "frozen": self._frozen(),
        }
        files.write(self._target, tensors, description)

    def _frozen(self) -> list[str]:
        return [name for name, p in self.model.named_parameters() if not p.requires_grad]

    def _check_writable(self) -> None:
        try:
            files.check_writable(self._target)
        except OSError as error:
            cause = error.strerror or error
            raise type(error)(f"checkpoint {self.path} cannot be written: {cause}") from None
