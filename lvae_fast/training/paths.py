"""Chooses how steps run: recorded if they can be, else captured if that is safe, else eagerly."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..data import Data
from ..layers import ReparameterizeKL
from ..ops import internals, native
from ..ops.program import Unrecordable
from ..ops.router import MAX_AXES
from .captured import CapturedStep
from .eager import EagerStep
from .guards import Guards
from .inspection import OUR_MODULES, Inspection
from .objective import Objective
from .optimizer import Optimizer
from .recorded import RecordedStep
from .seeds import may_draw
from .step import ReplayedStep
from .tables import StepTables
from .world import World

_RECORDABLE: set[Any] = OUR_MODULES - {ReparameterizeKL}
_RECORDABLE |= {nn.Linear, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid}


class Setup(NamedTuple):
    """What the user asked for. `module` is the model, or a DistributedDataParallel around it."""

    module: nn.Module
    objective: Objective
    optimizer: Optimizer
    fast: bool
    capture: bool | None

    @staticmethod
    def checked(
        module: nn.Module,
        free_bits: float,
        autocast: torch.dtype | None,
        fast: bool,
        capture: bool | None,
    ) -> "Setup":
        objective = Objective.checked(module, free_bits, autocast)
        if not isinstance(capture, bool | None):
            raise TypeError(f"capture must be True, False or None, not {capture!r}")
        if capture and not fast:
            raise ValueError("capture=True needs fast=True, because fast=False runs eagerly")
        return Setup(module, objective, Optimizer(objective.model), fast, capture)

    def shared_by(self, world: World) -> "Setup":
        """For several processes, which then all have rank 0's weights.

        A model that can be recorded stays on that path, and any other gets DistributedDataParallel.
        """
        model = self.objective.model
        if world.size == 1 or self.module is not model:
            return self
        factory = StepFactory(self)
        if any(world.gather(factory.not_recorded or factory.only_eager)):
            return self._replace(module=DistributedDataParallel(model))
        world.copy_model(model)
        self.optimizer.world = world
        return self


class StepFactory:
    """Makes steps for the model as it is now. They stay valid while its `guards` hold.

    `only_eager` is why no step can be recorded or captured, whatever its data, or None.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup, self.model = setup, setup.objective.model
        setup.optimizer.refresh()
        self.on_gpu = native.is_gpu(self.model.anchor)
        self._modules = list(self.model.modules())
        self.parameters, self.buffers = list(self.model.parameters()), list(self.model.buffers())
        self._tensors = self.parameters + self.buffers
        self.not_recorded = self._against_recording()
        self._inspection = Inspection(self.model) if self.on_gpu and self.not_recorded else None
        self.only_eager = self._against_both()
        if self.not_recorded and not self.only_eager:
            self.only_eager = self._against_capturing(self.not_recorded)
        self._set_guards()

    def eager(self, reason: str) -> EagerStep:
        return EagerStep(self.setup.objective, self.setup.optimizer, self.setup.module, reason)

    def step(self, data: Data, batch_size: int, steps: int) -> ReplayedStep | EagerStep:
        """For runs of up to `steps` batches of `data`, which is on the model's device."""
        like = self.model.anchor
        if self.only_eager:
            return self.eager(self.only_eager)
        if not native.is_plain(like, *data.columns()) or data.x.ndim > MAX_AXES:
            return self.eager("the kernels cannot read the data where it is")
        tables = StepTables(like, steps, batch_size, len(self.setup.optimizer.updates))
        arguments = self.setup.objective, self.setup.optimizer, data, tables
        if not (reason := self.not_recorded):
            try:
                return RecordedStep(*arguments)
            except Unrecordable as error:
                reason = f"the step cannot be recorded ({error})"
        if refusal := self._against_capturing(reason):
            return self.eager(refusal)
        try:
            return CapturedStep(*arguments, reason, is_static=not self._doubt())
        except Exception as error:  # the eager step raises it again if it is the model's own
            cause = str(error).partition("\n")[0]
            return self.eager(f"{reason}, and capturing it failed: {cause}")
        finally:
            self._set_guards()  # the model's Python has run

    def may_draw(self) -> bool:
        """Whether the model may use torch's global generator, though it is given a seed."""
        return any(map(may_draw, self._modules)) or self._has_hooks()

    def _set_guards(self) -> None:
        names = self._inspection.names if self._inspection else []
        self.guards = Guards(self._modules, self._tensors, names)

    def _against_both(self) -> str | None:
        if not self.setup.fast:
            return "fast=False was given"
        if self.setup.module is not self.model:
            return "the model is under DistributedDataParallel"
        if native.any_autocast():
            return "the call is inside torch.autocast; the autocast argument has no such cost"
        if torch.is_anomaly_enabled() or internals.dispatch_modes():
            return "anomaly detection or a dispatch mode is on"
        if not native.is_plain(*self._tensors):
            return "the model's tensors are not all plain ones on the CPU or on one CUDA device"
        return None

    def _against_recording(self) -> str | None:
        model = self.model
        if model.user_networks:
            return f"the model has your own {' and '.join(model.user_networks)}"
        if model.convolutions:
            return "convolutions have no kernel of lvae_fast's"
        for module in self._modules:
            if type(module) not in _RECORDABLE:
                return f"{type(module).__name__} has no kernel of lvae_fast's"
        if self._has_hooks():
            return "the model has hooks"
        if model.anchor.itemsize < 4 or {p.dtype for p in self.parameters} != {model.anchor.dtype}:
            return "the parameters are not all float32 or all float64"
        if self.on_gpu and set(model.data_dtypes().values()) != {model.anchor.dtype}:
            return "the data needs float64 for its large offset, and the model is narrower"
        if not all(t.is_contiguous() for t in self._tensors):
            return "a parameter or buffer is not contiguous"
        return None

    def _against_capturing(self, not_recorded: str) -> str | None:
        if not self.on_gpu:
            return not_recorded
        if self.setup.optimizer.world is not None:
            return f"{not_recorded}, and several processes train together"
        if self.setup.capture is False:
            return f"{not_recorded}, and capture=False was given"
        if not self.setup.capture and (doubt := self._doubt()):
            return (
                f"{not_recorded}; {doubt}. If its Python does the same at every step, "
                "capture=True makes a CUDA graph of it"
            )
        return None

    def _has_hooks(self) -> bool:
        return internals.has_other_hooks(self.model) or any(
            internals.is_customised(module) or internals.is_compiled(module)
            for module in self._modules
        )

    def _doubt(self) -> str | None:
        if self._has_hooks():
            return "a hook may do something new at each step"
        return self._inspection.doubt if self._inspection else None
