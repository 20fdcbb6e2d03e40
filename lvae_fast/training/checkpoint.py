"""The file that a run resumes from."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..models import files
from ..models.core import Autoencoder
from .optimizer import Optimizer
from .progress import Progress
from .world import World


class Checkpoint:
    """A model file with the rest of the run added. `settings` must match for a run to resume."""

    def __init__(
        self,
        path: files.PathLike,
        optimizer: Optimizer,
        settings: dict[str, Any],
        generator: torch.Generator | None,
        world: World,
    ) -> None:
        self.path, self.optimizer, self.generator, self.world = path, optimizer, generator, world
        self.model: Autoencoder = optimizer.model
        self.settings = json.loads(json.dumps({**self.model.description(), **settings}))

    def write(self, progress: Progress) -> None:
        if self.world.rank > 0:
            return
        groups = {"adam": self.optimizer.moments, "best": progress.best}
        if self.generator is not None:
            groups["loader"] = {"generator": self.generator.get_state()}
        extra = {
            f"{files.TRAINING}{group}/{name}": t
            for group, each in groups.items()
            for name, t in each.items()
        }
        state = {name: value for name, value in vars(progress).items() if name != "best"}
        description = {**self.model.description(), "settings": self.settings, "progress": state}
        files.write(self.path, {**self.model.state_dict(), **extra}, description)

    def resume(self, seed: int | None) -> Progress | None:
        """Restores the model and the optimizer, if the file exists."""
        exists = self.world.rank == 0 and Path(self.path).exists()
        if (content := self.world.first(files.read(self.path) if exists else None)) is None:
            return None
        tensors, description = content
        if "progress" not in description:
            raise ValueError(
                f"checkpoint {self.path} is a saved model, not a run: choose another path"
            )
        progress = Progress(**description["progress"])
        saved = {**description["settings"], **description, "seed": progress.seed}
        for name, value in {
            **self.settings,
            "seed": progress.seed if seed is None else seed,
        }.items():
            if saved.get(name, value) != value:  # an older format lacks some
                raise ValueError(
                    f"checkpoint {self.path} is of another run, whose {name} was {saved.get(name)} "
                    f"and not {value}: choose another path, or delete it to start again"
                )

        def group(name: str) -> dict[str, Tensor]:
            prefix = f"{files.TRAINING}{name}/"
            return {
                key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)
            }

        moments = self.optimizer.checked(group("adam"), f"checkpoint {self.path}")
        files.restore(self.model, tensors, self.path)
        self.optimizer.moments = moments
        progress.best = group("best")
        if self.generator is not None and (loader := group("loader")):
            self.generator.set_state(loader["generator"])
        return progress
