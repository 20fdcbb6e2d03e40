"""The model's call on a batch, and the scalars that training keeps of it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..data import Data, is_encoded
from ..models.core import Autoencoder
from ..ops import checks, graphs
from ..ops.generators import Generators
from ..reference.noise import draw_seed


class Objective(NamedTuple):
    model: Autoencoder
    free_bits: float
    autocast: torch.dtype | None
    generators: Generators | None = None  # the run's own, if it has any

    @staticmethod
    def checked(module: nn.Module, free_bits: float, autocast: torch.dtype | None) -> "Objective":
        """`module` is a model, or a DistributedDataParallel around one."""
        model = module.module if isinstance(module, DistributedDataParallel) else module
        if not isinstance(model, Autoencoder):
            raise TypeError(f"model must be one of lvae_fast's models, not {type(model).__name__}")
        if autocast not in (None, torch.bfloat16):
            raise ValueError(f"autocast must be torch.bfloat16 or None, not {autocast}")
        return Objective(model, checks.finite("free_bits", free_bits, 0), autocast)

    @property
    def generator(self) -> torch.Generator | None:
        """Where the noise's seeds come from now. None stands for torch's global generator."""
        own = self.generators
        return None if own is None or own.is_global else own.cpu

    def __call__(
        self,
        module: Callable[..., Any],
        batch: Data,
        beta: float | Tensor,
        seed: Tensor | None = None,
    ) -> list[Tensor]:
        """The model's metrics, of which the loss is the first. `module` calls the model."""
        model = self.model
        is_ours = getattr(model.forward, "__func__", None) is Autoencoder.forward
        if seed is None and (generator := self.generator) is not None:
            seed = graphs.to_device(draw_seed(generator.device, generator), model.anchor.device)
        # Only what is in use is passed, so that a subclass's forward need not know the rest.
        given = {
            "mask": batch.mask,
            "size_factor": batch.size_factor,
            "free_bits": self.free_bits or None,
            "seed": seed if is_ours else None,
        }
        options = {name: value for name, value in given.items() if value is not None}
        context: Any = contextlib.nullcontext()
        if self.autocast:
            context = torch.autocast(batch.x.device.type, self.autocast, cache_enabled=False)
        before = is_encoded.set(True)
        try:
            with context:
                out = module(batch.x, batch.y, beta=beta, **options)
        finally:
            is_encoded.reset(before)
        return [getattr(out, name) for name in model.metric_names]
