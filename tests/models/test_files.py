import collections
import os
import pickle
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from zoo import ZOO, assert_same_weights, conv_networks, make

import lvae_fast as lv
from lvae_fast.models import files, migrations

SAVED = Path(__file__).parent / "format_1"
RUNS = {
    "table": lambda: lv.GuidedVAE(5, 4, [2, 3], 6, adversary=4),
    "counts": lambda: lv.CVAE(5, 4, 3, 6, "negative_binomial"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", ZOO)
def test_round_trip(path, name, dtype):
    specimen = make(name)
    specimen.fit(epochs=1)
    specimen.model.to(dtype).eval().save(path)
    networks, state = specimen.networks(), torch.get_rng_state()
    loaded = lv.load(path, **networks)
    assert type(loaded) is type(specimen.model) and torch.equal(torch.get_rng_state(), state)
    assert_same_weights(loaded, specimen.model)
    eps = torch.randn(len(specimen.x), 6)
    assert torch.equal(
        *(
            m(specimen.x, specimen.y, eps=eps, **specimen.options).loss
            for m in (loaded, specimen.model)
        )
    )


@pytest.mark.parametrize("kind", ["VAE", "CVAE", "GuidedVAE", "UnsupervisedGuidedVAE"])
def test_files_of_format_1_still_mean_the_same(kind):
    """The files were written when the format was released. Never write them again."""
    expected = safetensors.torch.load_file(SAVED / "expected.safetensors")
    y = {"CVAE": expected["y"][:, 0], "GuidedVAE": expected["y"]}.get(kind)
    out = lv.load(SAVED / f"{kind}.safetensors")(expected["x"], y, eps=expected["eps"])
    torch.testing.assert_close(torch.stack([out.nll, out.kl]), expected[kind], rtol=1e-4, atol=0)


@pytest.mark.parametrize("kind", ["CVAE", "GuidedVAE", "UnsupervisedGuidedVAE"])
def test_a_state_dict_of_format_1_still_loads_inside_another_module(kind):
    expected = lv.load(SAVED / f"{kind}.safetensors")
    tensors = safetensors.torch.load_file(SAVED / f"{kind}.safetensors")
    state = collections.OrderedDict(files.prefixed(tensors, "model."))
    state._metadata = {"model": {"version": 1}}
    outer = nn.ModuleDict({"model": type(expected)(**expected.config())})
    outer.load_state_dict(state)
    assert_same_weights(outer["model"], expected)
    state._metadata = outer.state_dict()._metadata  # today, these keys would be too few
    with pytest.raises(RuntimeError, match="Missing key"):
        outer.load_state_dict(state)


def test_a_checkpoint_of_format_1_still_resumes(path):
    expected = safetensors.torch.load_file(SAVED / "expected.safetensors")
    path.write_bytes((SAVED / "VAE.safetensors").read_bytes())
    history = lv.fit(lv.VAE((3, 3), 5, 3), expected["x"], epochs=3, checkpoint=path, progress=False)
    assert history["loss"][:2] == expected["history"].tolist() and len(history["loss"]) == 3


@pytest.mark.parametrize("name", RUNS)
def test_a_run_of_format_1_ends_where_it_would_have(path, name):
    """The release wrote each checkpoint after two of four epochs, and then finished the run."""
    saved = safetensors.torch.load_file(SAVED / "runs" / f"{name}.expected.safetensors")
    x, y, size_factor = saved["x"], saved.get("y"), saved.get("size_factor")
    shutil.copy(SAVED / "runs" / f"{name}.safetensors", path)
    options = {"epochs": 4, "batch_size": 16, "lr": 0.01, "beta": lv.linear_beta(3), "patience": 9}
    options |= {"size_factor": size_factor, "validation": (x, y, None, size_factor)}
    with pytest.raises(ValueError, match="another run"):
        lv.fit(RUNS[name](), x + 1, y, **options, checkpoint=path, progress=False)
    history = lv.fit(model := RUNS[name](), x, y, **options, checkpoint=path, progress=False)
    for metric in ("loss", "val_loss"):
        assert history[metric] == pytest.approx(saved[metric].tolist(), rel=1e-4)
    for trained in (model, lv.load(path)):
        out = trained(x, y, eps=saved["eps"], size_factor=size_factor)
        assert out.kl.item() == pytest.approx(saved["kl"].item(), rel=1e-3)


def test_bad_files(path, monkeypatch):
    model = lv.VAE(3, 2, 4)
    model.save(path)
    whole = path.read_bytes()
    for content, message in [
        (whole[:-10], "truncated"),
        (whole[:40], "truncated"),
        (b"", "truncated"),
        (pickle.dumps({}), "not a safetensors file"),
        (safetensors.torch.save(model.state_dict()), "did not write it"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            lv.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 99)
        model.save(path)
    with pytest.raises(ValueError, match="format version 99, newer"):
        lv.load(path)
    with pytest.raises(FileNotFoundError):
        lv.load(path.with_name("absent"))


def test_own_networks_must_be_given_and_fit(path):
    make("convolutional VAE").model.save(path)
    with pytest.raises(ValueError, match="pass a new one as encoder="):
        lv.load(path)
    with pytest.raises(
        ValueError, match=r"does not fit the model: decoder\.bias is absent in the file"
    ):
        lv.load(path, conv_networks()["encoder"], torch.nn.Linear(6, 48))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("disk full")

    model = lv.VAE(3, 2, 4)
    model.save(path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk full"):
        lv.VAE(3, 2, 4).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_same_weights(lv.load(path), model)


def test_a_migration_reaches_the_weights_the_best_weights_and_adams_moments(path, monkeypatch):
    def step(state, description):
        state["new.doubled"] = 2 * state["new.bias"]
        description["config"]["widths"].append(7)

    old = {"old.bias": 1, "training/best/old.bias": 3, "training/adam/old.bias": 5}
    old |= {"bold.bias": 8, "training/loader/generator": 9}
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 1)
        files.write(path, {k: torch.tensor(v) for k, v in old.items()}, {"config": {"widths": []}})
    monkeypatch.setattr(files, "FORMAT_VERSION", 2)
    monkeypatch.setitem(migrations.MIGRATIONS, 1, migrations.Migration({"old.": "new."}, [step]))
    for _ in range(2):  # the second time, the file is of the new format
        tensors, description = files.read(path)
        assert description["config"] == {"widths": [7]}
        assert {name: int(t) for name, t in tensors.items()} == {
            **{"new.bias": 1, "new.doubled": 2, "bold.bias": 8, "training/adam/new.bias": 5},
            **{"training/best/new.bias": 3, "training/best/new.doubled": 6},
            "training/loader/generator": 9,
        }
        files.write(path, tensors, description)


def test_saving_removes_what_a_killed_writer_left_and_nothing_else(tmp_path, monkeypatch):
    path, others = tmp_path / "model[1]", [tmp_path / ".model[1].old", tmp_path / f".m.{32 * 'a'}"]
    with monkeypatch.context() as patch:  # a killed process neither renames nor cleans up
        patch.setattr(Path, "replace", lambda *_: None)
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        lv.VAE(3, 2, 4).save(path)
    assert len(list(tmp_path.iterdir())) == 1 and not path.exists()
    for other in others:
        other.touch()
    lv.VAE(3, 2, 4).save(path)
    assert set(tmp_path.iterdir()) == {path, *others}


def test_two_writers_of_one_path_both_succeed(path, monkeypatch):
    def overtake(_):
        monkeypatch.undo()
        lv.VAE(3, 2, 4).save(path)

    monkeypatch.setattr(os, "fsync", overtake)
    (model := lv.VAE(3, 2, 4)).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_same_weights(lv.load(path), model)


class Doubled(nn.SiLU):
    def forward(self, x):
        return 2 * super().forward(x)


def widen(model):
    model.decoder[2], model.decoder[4] = nn.Linear(4, 7, bias=False), nn.Linear(7, 3)


def edited(edit):
    model = lv.CVAE(3, 2, 2, 4, learned_prior=True)
    edit(model)
    return model.eval()


def assert_same_function(first, second):
    x, c, eps = torch.randn(9, 3), torch.arange(9) % 2, torch.randn(9, 2)
    assert torch.equal(first(x, c, eps=eps).loss, second(x, c, eps=eps).loss)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model.decoder, "1", nn.LeakyReLU(0.3)),
        lambda model: setattr(model.prior_network, "3", nn.Tanh()),
        lambda model: model.decoder.append(nn.Softplus(beta=2)),
        lambda model: model.encoder.insert(2, nn.Sequential(nn.LayerNorm(4), nn.Dropout(0.1))),
        lambda model: model.encoder.insert(1, nn.BatchNorm1d(4, eps=0.5)),
        lambda model: model.encoder.pop(1),
        widen,
    ],
)
def test_a_network_edited_with_plain_layers_loads_as_it_is(path, edit):
    (model := edited(edit)).save(path)
    lv.load(path).save(path)
    assert_same_function(loaded := lv.load(path), model)
    assert repr(loaded) == repr(model) and not loaded.user_networks


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model.decoder, "1", Doubled()),
        lambda model: setattr(model.decoder[1], "forward", torch.tanh),
        lambda model: weight_norm(model.decoder[0]),
    ],
)
def test_a_network_edited_with_code_must_be_passed_in_again(path, edit):
    (model := edited(edit)).save(path)
    with pytest.raises(ValueError, match="edited decoder: pass a new one"):
        lv.load(path)
    with pytest.raises(ValueError, match="another decoder than the one given"):
        lv.load(path, decoder=edited(lambda _: None).decoder)
    assert_same_function(lv.load(path, decoder=edited(edit).decoder), model)


def test_another_part_edited_with_code_is_refused_but_not_lost(path):
    def edit(model):
        model.prior_network[1] = Doubled()

    (model := edited(edit)).save(path)
    with pytest.raises(ValueError, match=r"edited prior_network: .* load_state_dict"):
        lv.load(path)
    (again := edited(edit)).load_state_dict(safetensors.torch.load_file(path))
    assert_same_function(again, model)


def test_a_checkpoint_does_not_resume_into_an_edited_network(path):
    make("VAE").fit(checkpoint=path)
    (specimen := make("VAE")).model.decoder[1] = nn.Tanh()
    with pytest.raises(ValueError, match="another run, whose edits"):
        specimen.fit(checkpoint=path)


@pytest.mark.parametrize(
    "claim",
    [
        {"hidden": [2**24, 2**24]},
        {"hidden": [4] * 10**6},
        {"data_dim": [2**20, 2**20]},
        {"latent_dim": 2**40},
        {"latent_dim": 2**80},
        {"n_attributes": 2**40},
        {"n_attributes": [2**40], "latent_dim": 2**41},
        {"adversary": [2**24, 2**24]},
        {"hidden": None},
        {"unheard_of": 1},
    ],
)
def test_a_file_is_checked_before_a_model_of_its_claimed_size_is_built(path, claim):
    """No machine has the memory for these, so building first would raise another error."""
    model = lv.GuidedVAE(3, 2, 1, 4)
    description = model.description()
    files.write(path, model.state_dict(), description | {"config": description["config"] | claim})
    with pytest.raises(ValueError, match=r"does not fit the model|is damaged") as caught:
        lv.load(path)
    assert "allocate" not in str(caught.value)


def test_edited_networks_do_not_let_a_file_claim_any_size(path):
    model = lv.CVAE(3, 2, 2, 4, learned_prior=True)
    for network in (model.encoder, model.decoder, model.prior_network):
        network[1] = torch.nn.Tanh()
    description = model.description()
    claim = {"config": description["config"] | {"hidden": [10**7, 10**7]}}
    files.write(path, model.state_dict(), description | claim)
    with pytest.raises(ValueError, match="prior_network that was replaced is far larger"):
        lv.load(path)
