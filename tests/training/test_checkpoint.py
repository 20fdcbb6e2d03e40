"""A run that is stopped and resumed ends as an unbroken one, and resumes nothing but itself."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from stand_ins import anywhere  # noqa: F401
from torch import nn
from torch.utils.data import DataLoader
from zoo import ZOO, assert_same_weights, make

import lvae_fast as lv
from lvae_fast.models import files


class Killed(BaseException):
    pass


def die_after(last):
    def callback(epoch, _):
        if epoch == last:
            raise Killed

    return callback


@pytest.mark.parametrize("name", ZOO)
def test_a_resumed_run_ends_with_the_same_weights(anywhere, tmp_path, name):
    whole, first, second = make(name), make(name), make(name)
    for specimen in (whole, first, second):
        specimen.model.to(anywhere)
    held_out = (whole.x, whole.y, whole.options.get("mask"), whole.options.get("size_factor"))
    options = {"epochs": 4, "beta": lv.linear_beta(3), "validation": held_out, "patience": 9}
    expected = whole.fit(**options)
    with pytest.raises(Killed):
        first.fit(**options, checkpoint=tmp_path / "run", callback=die_after(1))
    assert_same_weights(lv.load(tmp_path / "run", **first.networks()), first.model.cpu())
    for parameter in second.model.parameters():
        parameter.data.normal_()
    assert second.fit(**options, checkpoint=tmp_path / "run", seed=None) == expected
    assert_same_weights(second.model, whole.model)


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_shuffling_loader_resumes(tmp_path, own_generator):
    def run(**options):
        model, x, *_ = make("VAE")
        loader = DataLoader(
            x,
            16,
            shuffle=True,
            generator=torch.Generator().manual_seed(1) if own_generator else None,
        )
        lv.fit(model, loader, epochs=3, seed=1, progress=False, **options)
        return model

    with pytest.raises(Killed):
        run(checkpoint=tmp_path / "run", callback=die_after(0))
    assert_same_weights(run(checkpoint=tmp_path / "run"), run())


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_process_that_gets_a_signal_resumes(tmp_path, how):
    script = (
        f"import signal, sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); import zoo\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "zoo.make('GuidedVAE').fit(epochs=150, checkpoint='run', callback=lambda e, _: "
        "print(flush=True))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline(), child.stdout.readline()
        child.send_signal(how)
    assert child.returncode != 0
    whole, resumed, epochs = make("GuidedVAE"), make("GuidedVAE"), []
    assert whole.fit(epochs=150) == resumed.fit(
        epochs=150, checkpoint=tmp_path / "run", callback=lambda e, _: epochs.append(e)
    )
    assert epochs[0] > 0 and list(tmp_path.iterdir()) == [tmp_path / "run"]
    assert_same_weights(whole.model, resumed.model)


def test_a_checkpoint_of_something_else_is_refused_and_kept(tmp_path):
    path, specimen = tmp_path / "run", make("VAE")
    specimen.fit(checkpoint=path, callback=lambda *_: True)
    content = path.read_bytes()
    for other, options, message in [
        (specimen, {"lr": 0.1}, "whose lr was 0.001"),
        (specimen, {"seed": 2}, "seed"),
        (specimen, {"decay": 0.5}, "whose decay was 0.3"),
        (specimen, {"beta": 2}, "whose beta in epoch 0 was 1.0"),
        (specimen, {"beta": lambda epoch: 1 + (epoch == 2)}, "whose beta in epoch 2 was 1.0"),
        (specimen._replace(x=specimen.x + 1), {}, "data in x"),
        (make("CVAE"), {}, "whose model was VAE"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.fit(checkpoint=path, **options)
    assert path.read_bytes() == content
    specimen.model.save(path)
    with pytest.raises(ValueError, match="a saved model, not a run"):
        specimen.fit(checkpoint=path)


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_a_run_resumes_in_another_dtype(tmp_path, dtypes):
    whole, first, second = make("VAE"), make("VAE"), make("VAE")
    whole.fit(lr=0.01)
    first.model.to(dtypes[0]), second.model.to(dtypes[1])
    first.fit(lr=0.01, checkpoint=tmp_path / "run", callback=lambda *_: True)
    second.fit(lr=0.01, checkpoint=tmp_path / "run")
    assert_same_weights(second.model.float(), whole.model, 1e-4)


def test_a_checkpoint_with_moments_of_another_shape_changes_nothing(tmp_path):
    make("VAE").fit(checkpoint=(path := tmp_path / "run"))
    tensors, description = files.read(path)
    files.write(path, tensors | {"training/adam/decoder.0.bias": torch.ones(2, 3)}, description)
    specimen = make("VAE")
    with pytest.raises(ValueError, match=r"decoder.0.bias in checkpoint .* shape \(2, 9\)"):
        specimen.fit(checkpoint=path, epochs=5)
    assert_same_weights(specimen.model, make("VAE").model)


def clip(model, epoch):
    model.decoder[0].weight.data.clamp_(-0.1, 0.1)


def thaw(model, epoch):
    if epoch == 0:
        model.encoder.requires_grad_(True)


@pytest.mark.parametrize("change", [clip, thaw])
@pytest.mark.parametrize("ending", ["stops", "dies before its change", "dies after it"])
def test_what_a_callback_does_to_the_model_is_resumed(tmp_path, change, ending):
    def run(last=None, **options):
        def callback(epoch, _):
            if epoch == last and ending == "dies before its change":
                raise Killed
            change(specimen.model, epoch)
            if epoch == last and ending == "dies after it":
                raise Killed
            return epoch == last

        (specimen := make("VAE")).model.encoder.requires_grad_(False)
        with contextlib.suppress(Killed):
            return specimen.fit(epochs=4, lr=0.02, callback=callback, **options), specimen.model

    run(last=1, checkpoint=tmp_path / "run")
    (history, model), expected = run(checkpoint=tmp_path / "run"), run()
    assert history == expected[0]
    assert_same_weights(model, expected[1])
    assert_same_weights(lv.load(tmp_path / "run"), model)


def test_what_the_user_unfreezes_before_resuming_learns(tmp_path):
    (specimen := make("VAE")).model.encoder.requires_grad_(False)
    specimen.fit(checkpoint=tmp_path / "run")
    before = specimen.model.encoder.requires_grad_(True)[0].bias.clone()
    specimen.fit(checkpoint=tmp_path / "run", epochs=5)
    assert not torch.equal(specimen.model.encoder[0].bias, before)


@pytest.mark.parametrize("change", ["casts", "widens"])
def test_a_callback_that_casts_or_widens_the_model_with_early_stopping(anywhere, tmp_path, change):
    def run(fast):
        def callback(epoch, _):
            if epoch == 1 and change == "casts":
                model.double()
            if epoch == 1 and change == "widens":
                model.decoder[2], model.decoder[4] = nn.Linear(9, 400), nn.Linear(400, 5)
                model.decoder[4].bias.data += 9  # so that no later epoch is the best of all
                model.to(anywhere)

        model = (specimen := make("VAE")).model.to(anywhere)
        options = {"validation": specimen.x, "patience": 2, "checkpoint": tmp_path / str(fast)}
        assert len(specimen.fit(epochs=5, fast=fast, callback=callback, **options)["loss"]) == 5
        return model

    assert_same_weights(run(True), run(False), 2e-4)


@pytest.mark.parametrize("where", ["file/run", "folder"])
def test_a_path_that_cannot_be_written_is_found_before_training(tmp_path, where):
    (tmp_path / "file").touch(), (tmp_path / "folder").mkdir()
    with pytest.raises(OSError, match=f"checkpoint .*{where} cannot be written"):
        (specimen := make("VAE")).fit(checkpoint=tmp_path / where)
    assert_same_weights(specimen.model, make("VAE").model)


@pytest.mark.parametrize("part", ["training/best/decoder.0.bias", "training/loader/generator"])
def test_a_damaged_checkpoint_changes_nothing(tmp_path, part):
    (specimen := make("VAE")).fit(
        **(options := {"validation": specimen.x, "patience": 9, "checkpoint": tmp_path / "run"})
    )
    tensors, description = files.read(tmp_path / "run")
    files.write(tmp_path / "run", tensors | {part: torch.ones(3)}, description)
    with pytest.raises(ValueError, match=r"does not fit|damaged"):
        (specimen := make("VAE")).fit(**options, epochs=5)
    assert_same_weights(specimen.model, make("VAE").model)


def test_a_run_with_the_default_warm_up_trains_on_for_more_epochs(tmp_path):
    model = (specimen := make("VAE")).model
    model.training_defaults = model.training_defaults._replace(warmup_epochs=9)
    specimen.fit(epochs=2, checkpoint=tmp_path / "run")
    assert specimen.fit(epochs=6, checkpoint=tmp_path / "run")["beta"] == [0.5, 1, 0.75, 1, 1, 1]
