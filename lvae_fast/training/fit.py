import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..data.loaders import own_generators
from ..models.files import PathLike
from ..models.modes import mode
from ..ops import checks
from ..ops.generators import fresh_seed
from .checkpoint import Checkpoint
from .epochs import Callback, Epochs, Observers
from .history import History
from .paths import Setup
from .rollback import undone_unless_trained
from .run_state import RunState
from .sources import batches_for
from .training_data import TrainingData
from .world import World


def fit(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    epochs: int,
    batch_size: int | None = None,
    lr: float | None = None,
    beta: float | Callable[[int], float] | None = None,
    seed: int | None = None,
    progress: bool = True,
    mask: Any = None,
    size_factor: Any = None,
    free_bits: float = 0.0,
    decay: float = 0.3,
    validation: Any = None,
    patience: int | None = None,
    callback: Callback | None = None,
    checkpoint: PathLike | None = None,
    autocast: torch.dtype | None = None,
    fast: bool = True,
    capture: bool | None = None,
) -> History:
    """Trains a model in place with Adam, on its own device, and leaves it in `eval()` mode.

    `batch_size`, `lr` and `beta` default to the model's `training_defaults`: 128, 1e-3 and 1,
    unless `for_data` chose others.

    Args:
        x: a tensor, array, list, data frame or sparse matrix; or a Dataset or a DataLoader of `x`,
            `(x, y)` or `(x, y, mask, size_factor)`, or of dicts with those keys.
        y: a CVAE's conditions or a GuidedVAE's labels.
        batch_size: rows for each process.
        beta: the KL's weight: a number, or a function of the epoch, which counts from 0.
        seed: fixes the rows' order, the noise and dropout; drawn from torch's generator if None.
        mask, size_factor, free_bits: as for the model's `forward`.
        decay: the last share of the steps, over which the learning rate falls to 0.
        validation: held-out data, as `x` may be or as `(x, y, mask, size_factor)` or its start; or
            the share of the rows to hold out, such as 0.1.
        patience: stop after this many epochs with no lower "val_loss", and keep the best weights.
        callback: called with each epoch's number and metrics; return True to stop.
        checkpoint: a file that is written after each epoch. If it exists, the run resumes from it.
        autocast: `torch.bfloat16` for mixed precision.
        fast: False always runs the steps eagerly, through autograd.
        capture: whether a step that cannot be recorded, as with your own networks, becomes a CUDA
            graph. Then the model's Python no longer runs at each step, so None captures only a
            model that is known to do the same every time.

    Returns:
        Each metric's mean in each epoch: "loss", "nll", "kl", any guidance terms, their "val_"
        twins, and "beta". The attribute `path` says how the steps ran, and why.

    Raises:
        FloatingPointError: the loss stopped being finite. Then, as after Ctrl-C, the model has its
            last good weights.
    """
    setup = Setup.checked(model, free_bits, autocast, fast, capture)
    model = setup.objective.model
    defaults, epochs = model.training_defaults, checks.count("epochs", epochs, 0)
    batch_size = checks.count(
        "batch_size", defaults.batch_size if batch_size is None else batch_size
    )
    lr = checks.finite("lr", defaults.lr if lr is None else lr, 0)
    is_default_beta, beta = beta is None, defaults.beta(epochs) if beta is None else beta
    betas = [checks.finite("beta", beta(e) if callable(beta) else beta, 0) for e in range(epochs)]
    seed = None if seed is None else checks.count("seed", seed, -(2**63))
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be from 0 to 1, not {decay}")
    if patience is not None and checks.count("patience", patience) and validation is None:
        raise ValueError("patience needs validation data")

    world = World(model.anchor.device)
    run = RunState(world.first(fresh_seed() if seed is None else seed))
    run_file = resumed = None
    if checkpoint is not None:
        generator = next(iter(own_generators(x)), None)
        run_file = Checkpoint(checkpoint, setup.optimizer, generator, world)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(mode(model, training=True))
        stack.enter_context(undone_unless_trained(model))

        move = fast and (world.size == 1 or not model.user_networks)
        given = x, y, mask, size_factor
        data = TrainingData(model, given, validation, batch_size, world, move, run_file is not None)
        if run_file is not None:
            settings = {
                **data.settings(),
                "lr": lr,
                "decay": float(decay),
                "free_bits": setup.objective.free_bits,
                "use of patience": patience is not None,
            }
            resumed = run_file.resume(
                settings, betas, is_default_beta, None if seed is None else run.seed
            )
        if resumed is None:
            data.scan.set_statistics()
        run = resumed or run
        steps = epochs * data.scan.steps
        loop = Epochs(setup.shared_by(world), data.training, run, (steps, lr, decay))
        stack.callback(loop.keep_finite)

        bar = None
        if progress and world.rank == 0:
            from tqdm.auto import tqdm

            bar = stack.enter_context(tqdm(total=steps, initial=run.step, unit="step"))

        loop.train(betas, Observers(data.held_out, patience, run_file, callback), bar)

        if patience and run.best:
            model.load_state_dict(run.best)
        if run.epoch:
            with loop.evaluating(), torch.no_grad(), mode(model, training=False):
                model.finish_training(lambda: batches_for(model, data.training), world.total)
    model.eval()
    history, counts = History(run.history), loop.runner.counts
    history.path = max(counts, key=counts.__getitem__, default=None)
    return history
