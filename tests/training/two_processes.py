"""Run by test_distributed.py under torchrun, with two gloo processes on loopback."""

import atexit
import sys
from pathlib import Path

import pytest
import sharded_loaders
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import lvae_fast as lv

sys.path.insert(0, str(Path(__file__).parents[1]))
from zoo import BUILT_IN, ROWS, ZOO, assert_same_weights, make


def from_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def fit_shards_the_rows_and_the_noise(source):
    def watch(module, inputs, out):
        rows.extend(inputs[0].flatten().tolist())
        noise.append(((out.z - out.mu) / (0.5 * out.logvar).exp()).detach())

    model, rows, noise = lv.VAE(1, 2, 4), [], []
    model.register_forward_hook(watch)
    lv.fit(model, source(torch.arange(38.0)[:, None]), epochs=1, batch_size=4, progress=False)
    first, second = from_both(rows)
    assert len(first) == 19 and sorted(first + second) == list(range(38))
    assert not torch.allclose(*from_both(noise[0]), atol=1e-3)
    assert model.observation.scaling.shift.item() == 18.5
    torch.testing.assert_close(*from_both(model.state_dict()), rtol=0, atol=0)


def gradients_equal_those_of_the_joined_batch(name):
    whole, part = make(name), make(name)
    options = {
        k: v for k, v in whole.options.items() if k != "free_bits"
    }  # a floor on the local batch
    eps, mine = torch.randn(ROWS, 6), slice(dist.get_rank(), None, 2)
    for specimen in (whole, part):
        specimen.model.set_statistics(specimen.x, specimen.y, mask=options.get("mask"))
        for module in specimen.networks():
            getattr(specimen.model, module).eval()  # batch norm and dropout
    whole.model(whole.x, whole.y, eps=eps, **options).loss.backward()
    wrapped = DistributedDataParallel(part.model)
    for _ in range(2):  # an unused parameter would show on the second pass
        wrapped.zero_grad()
        y = None if part.y is None else part.y[mine]
        wrapped(
            part.x[mine], y, eps=eps[mine], **{k: v[mine] for k, v in options.items()}
        ).loss.backward()
    torch.testing.assert_close(
        *([p.grad for p in s.model.parameters()] for s in (whole, part)), rtol=1e-4, atol=1e-4
    )


def fit_agrees_everywhere_and_resumes(name):
    whole, first, second = make(name), make(name), make(name)
    options = {"batch_size": 7, "seed": dist.get_rank()}  # the last batch has one row
    whole, first, second = (
        s._replace(
            x=s.x[:43],
            y=None if s.y is None else s.y[:43],
            options={k: v[:43] if torch.is_tensor(v) else v for k, v in s.options.items()},
        )
        for s in (whole, first, second)
    )
    history = whole.fit(**options)
    assert from_both(history)[0] == history
    torch.testing.assert_close(*from_both(whole.model.state_dict()), rtol=0, atol=0)
    first.fit(**options, checkpoint=name, callback=lambda epoch, _: dist.get_rank() == 1)
    assert second.fit(**options, checkpoint=name) == history
    assert_same_weights(second.model, whole.model)


def recorded_steps_agree_with_distributed_data_parallel(name):
    """From different weights on each rank, on batches that split unevenly or not at all."""
    specimens = make(name), make(name)
    for specimen in specimens:
        next(specimen.model.double().parameters()).data += dist.get_rank()
    found, expected = (s.fit(batch_size=12, fast=s is specimens[0]) for s in specimens)
    assert (found.path.kind, expected.path.kind) == ("recorded", "eager"), found.path
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    assert_same_weights(specimens[0].model, specimens[1].model, 1e-9)


def processes_may_take_different_paths():
    """The shards are uneven, and after the first epoch a hook puts one rank on the eager path."""

    def add_hook(epoch, _):
        if dist.get_rank() == 1:
            model.register_forward_hook(lambda *_: None)

    x, models = torch.arange(69.0).sin().view(23, 3).double(), []
    for fast in (True, False):
        torch.manual_seed(0)
        models.append(model := lv.VAE(3, 2, 4).double())
        loader = DataLoader(x[15:] if dist.get_rank() else x[:15], 4)
        history = lv.fit(model, loader, epochs=3, progress=False, fast=fast, callback=add_hook)
        assert history.path.kind == ("recorded" if fast and not dist.get_rank() else "eager")
    assert_same_weights(*models, 1e-9)


def main():
    atexit.register(lambda: dist.is_initialized() or print("closed"))  # runs after fit's own
    fit_shards_the_rows_and_the_noise(lambda x: x)  # this also starts the process group
    fit_shards_the_rows_and_the_noise(lambda x: DataLoader(x, 8, shuffle=True))
    fit_shards_the_rows_and_the_noise(lambda x: DataLoader(x, 4, sampler=DistributedSampler(x)))
    sharded_loaders.main()
    for name in ZOO:
        print(name, flush=True)
        gradients_equal_those_of_the_joined_batch(name)
        fit_agrees_everywhere_and_resumes(name)
    for name in BUILT_IN:
        recorded_steps_agree_with_distributed_data_parallel(name)
    processes_may_take_different_paths()
    with pytest.raises(ValueError, match=r"models differ .* of encoder\.0\.weight"):
        lv.fit(lv.VAE(3, 2, 4 + dist.get_rank()), torch.rand(9, 3), epochs=1)

    make("VAE").fit(checkpoint=f"from rank {dist.get_rank()}")
    assert Path("from rank 0").exists() and not Path("from rank 1").exists()
    specimen = make("VAE")
    specimen.x[-1, 0] = torch.nan
    with pytest.raises(ValueError, match=f"row {ROWS - 1}"):
        specimen.fit()
    with pytest.raises(OSError, match="cannot be written"):
        make("VAE").fit(checkpoint="from rank 0/run")
    if dist.get_rank() == 0:
        Path("junk").write_text("junk")
    with pytest.raises(ValueError, match="not a safetensors file"):
        make("VAE").fit(checkpoint="junk")
    print("finished")


if __name__ == "__main__":
    main()
