import gc
import io
import json
import weakref

import numpy as np
import pytest
import torch
from conftest import needs_gpu
from stand_ins import anywhere, gpu  # noqa: F401
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from zoo import ROWS, assert_same_weights, make

import lvae_fast as lv
from lvae_fast.data import inputs
from lvae_fast.ops import graphs
from lvae_fast.training import runner, sources, tables, training_data
from lvae_fast.training.schedules import learning_rates

SOME = ["GuidedVAE of classes", "CVAE of columns", "convolutional UnsupervisedGuidedVAE"]


def test_history_progress_and_what_is_left_alone(capsys):
    specimen, epochs = make("GuidedVAE"), []
    specimen.model.eval()
    state = torch.get_rng_state()
    with torch.no_grad():
        history = specimen.fit(
            progress=True,
            beta=lambda e: e / 2,
            validation=(specimen.x, specimen.y),
            callback=lambda e, _: epochs.append(e),
        )
    names = ["loss", "nll", "kl", "guidance", "excitation", "inhibition"]
    assert list(history) == [*names, *(f"val_{name}" for name in names), "beta"]
    assert history["beta"] == [0, 0.5, 1] and epochs == [0, 1, 2]
    assert history["loss"][1] == pytest.approx(
        history["nll"][1] + history["kl"][1] / 2 + history["guidance"][1]
    )
    assert "12/12" in capsys.readouterr().err
    assert not specimen.model.training and torch.equal(torch.get_rng_state(), state)
    mu = specimen.model.encode(specimen.x)[0]
    torch.testing.assert_close(specimen.model.class_means[1, 1], mu[specimen.y[:, 1], 1].mean())


def test_beta_schedules():
    assert [lv.linear_beta(4, end=2)(e) for e in (0, 1, 4, 9)] == [0, 0.5, 2, 2]
    assert [lv.cyclical_beta(4)(e) for e in range(6)] == [0, 0.5, 1, 1, 0, 0.5]


def test_manual_seed_or_seed_fixes_a_run():
    first, second, third = (make("VAE").fit(seed=seed) for seed in (None, None, 2))
    assert first == second != third


def test_every_row_is_seen_once_an_epoch():
    model, seen = lv.VAE(1, 1, 2, "squared_error"), []
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].flatten().tolist()))
    lv.fit(model, np.arange(100), epochs=2, batch_size=3, progress=False)
    assert sorted(seen[:100]) == sorted(seen[100:]) == list(range(100)) and seen[:100] != seen[100:]


def test_batch_norm_never_gets_a_batch_of_one_row():
    decoder, sizes = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)), []
    decoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    lv.fit(
        lv.VAE(3, 2, decoder=decoder), torch.randn(67, 3), epochs=1, batch_size=2, progress=False
    )
    assert sizes == [2] * 32 + [3]


def test_early_stopping_keeps_the_best_weights():
    specimen, states = make("VAE"), []
    history = specimen.fit(
        epochs=300,
        lr=0.03,
        validation=specimen.x * 1.02 + 0.01,
        patience=3,
        callback=lambda *_: states.append(
            {k: v.clone() for k, v in specimen.model.state_dict().items()}
        ),
    )
    best = int(np.argmin(history["val_loss"]))
    assert len(history["loss"]) == best + 4 < 300
    torch.testing.assert_close(dict(specimen.model.state_dict()), states[best], rtol=0, atol=0)


def test_a_callback_can_stop_the_run():
    assert len(make("VAE").fit(epochs=9, callback=lambda epoch, _: epoch == 1)["loss"]) == 2


def test_what_a_callback_happens_to_return_or_leave_changes_nothing():
    specimen, expected = make("convolutional VAE"), make("convolutional VAE")
    assert specimen.fit(callback=lambda *_: specimen.model.eval()) == expected.fit()


def test_a_masked_arrays_holes_are_not_taken_for_data():
    with pytest.raises(ValueError, match="nan in row 1"):
        lv.fit(lv.VAE(1, 1), np.ma.array([1, 2], mask=[0, 1]), epochs=1)


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return ({"x": x, "y": y} for x, y in zip(self.x, self.y, strict=True))


@pytest.mark.parametrize("kind", [TensorDataset, Stream])
def test_a_data_loader(kind):
    x, c = lv.datasets.mixture(400)
    model, loader = lv.CVAE(2, 2, 2, 16), DataLoader(kind(x, c), 9)
    history = lv.fit(model, loader, epochs=3, lr=0.01, validation=loader, progress=False)
    assert history["val_loss"][-1] < min(4, history["val_loss"][0])
    torch.testing.assert_close(model.observation.scaling.scale, x.std(0, correction=0))


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("batch_size", [16, ROWS])
def test_divergence_leaves_weights_with_a_finite_loss(anywhere, fast, batch_size):
    specimen = make("VAE of Poisson counts")
    specimen.model.to(anywhere)
    with pytest.raises(FloatingPointError, match="last good weights"):
        specimen.fit(lr=1e20, epochs=20, fast=fast, batch_size=batch_size)
    assert specimen.model(specimen.x).loss.isfinite()


@pytest.mark.parametrize("step", [5, 11])
@pytest.mark.parametrize("interrupt", [False, True])
def test_a_nan_gradient_does_not_survive(anywhere, step, interrupt):
    def poison(grad):
        calls.append(None)
        if interrupt and len(calls) == step + 1:
            raise KeyboardInterrupt
        return grad * torch.nan if len(calls) == step + 1 - interrupt else grad

    specimen, calls = make("VAE"), []
    start = specimen.model.to(anywhere).decoder[0].bias.clone()
    specimen.model.decoder[0].bias.register_hook(poison)
    with pytest.raises(KeyboardInterrupt if interrupt else FloatingPointError):
        specimen.fit()
    assert all(p.isfinite().all() for p in specimen.model.parameters())
    assert not torch.equal(specimen.model.decoder[0].bias, start), "earlier epochs are kept"


@pytest.mark.parametrize(
    ("name", "field", "place", "value", "message"),
    [
        ("VAE", "x", (41, 2), torch.nan, "x has nan in row 41, column 2"),
        ("VAE", "x", (3, 0), -torch.inf, "x has -inf in row 3, column 0"),
        ("GuidedVAE", "x", (40, 1, 2, 3), 255, r"255 in row 40, column \(1, 2, 3\).*from 0 to 1"),
        ("VAE of Poisson counts", "x", (9, 1), -1, "row 9, column 1, but counts"),
        ("CVAE", "y", 44, 3, "label 3 in row 44"),
        ("CVAE of a vector", "y", (20, 4), torch.nan, "y has nan in row 20, column 4"),
        ("GuidedVAE of classes", "y", (33, 1), 4, "label 4.0 in row 33, column 1"),
        ("convolutional GuidedVAE", "y", (slice(16, None), 1), -1, "both -1 and 0 in column 1"),
    ],
)
def test_bad_data_is_reported_before_training(monkeypatch, name, field, place, value, message):
    monkeypatch.setattr(inputs, "_CHUNK", 16 * 48)
    specimen = make(name)
    getattr(specimen, field)[place] = value
    with pytest.raises(ValueError, match=message):
        specimen.fit()
    assert_same_weights(specimen.model, make(name).model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": -1}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"lr": torch.nan}, "lr"),
        ({"beta": lambda e: -e}, "beta"),
        ({"patience": 2}, "needs validation"),
        ({"decay": 2}, "decay"),
        ({"validation": torch.zeros(0, 5)}, "validation has no rows"),
        ({"autocast": torch.float16}, "autocast"),
        ({"mask": torch.ones(3)}, "mask"),
        ({"size_factor": torch.ones(ROWS)}, "size_factor belongs"),
    ],
)
def test_bad_options(options, message):
    specimen = make("VAE")
    with pytest.raises(ValueError, match=message):
        specimen.fit(**options)
    assert_same_weights(specimen.model, make("VAE").model)


def test_bfloat16_autocast_learns(home):
    specimen = make("GuidedVAE")
    specimen.model.to(home)
    history = specimen.fit(autocast=torch.bfloat16, lr=0.01)
    assert history["loss"][-1] < history["loss"][0] and specimen.model.anchor.dtype is torch.float32


@pytest.mark.parametrize("bad_step", range(1, 9))
def test_the_last_good_weights_are_the_same_when_a_gpu_runs_ahead(anywhere, monkeypatch, bad_step):
    """Chunks have two steps, and one step's rate makes the weights huge but finite."""

    def schedule(first, count, *rates):
        table = original(first, count, *rates)
        if first <= bad_step < first + count:
            table[bad_step - first] = 1e30
        return table

    def run(chunk, *arguments):
        before_chunks.append({k: v.clone() for k, v in specimen.model.state_dict().items()})
        return run_chunk(chunk, *arguments)

    specimen, before_chunks = make("VAE of Poisson counts"), []
    original, run_chunk = learning_rates, runner.StepRunner.run
    specimen.model.to(anywhere).set_statistics(specimen.x)
    monkeypatch.setattr(runner, "_MOST_RECORDED", 2)
    monkeypatch.setattr("lvae_fast.training.epochs.learning_rates", schedule)
    monkeypatch.setattr(runner.StepRunner, "run", run)
    failed = bad_step + 1
    with pytest.raises(FloatingPointError, match=f"at step {failed}, in epoch {failed // 4}"):
        specimen.fit(epochs=4)
    expected = before_chunks[bad_step // 2]
    torch.testing.assert_close(dict(specimen.model.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "ssrsrsrr"), ({"callback": lambda *_: None}, "ssrrssrr")],
)
def test_a_gpu_gets_the_next_chunk_before_the_last_is_read(gpu, monkeypatch, options, expected):
    def download(metrics):
        events.append("s")
        result = original(metrics)
        return lambda: events.append("r") or result()

    specimen, events, original = make("VAE"), [], graphs.download
    monkeypatch.setattr(runner, "_MOST_RECORDED", 2)
    monkeypatch.setattr(graphs, "download", download)
    specimen.model.to(gpu)
    assert len(specimen.fit(epochs=2, **options)["loss"]) == 2 and "".join(events) == expected


@pytest.mark.parametrize(
    ("name", "room", "is_moved"),
    [("VAE", 3, True), ("VAE", 1.5, False), ("convolutional VAE", 3, False)],
)
def test_data_goes_to_the_gpu_if_there_is_room(gpu, monkeypatch, name, room, is_moved):
    model, x, *_ = make(name)
    model.to("meta" if gpu.type == "cpu" else gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (room * x.nbytes, 2**40))
    held = training_data.cached(model, model.schema.open(x), move=True)
    assert (held.tensors().x.device == model.anchor.device) == is_moved


def test_data_that_stays_on_the_host_gives_the_same_weights(gpu, monkeypatch):
    def run():
        specimen = make("CVAE")
        specimen.model.to(gpu)
        assert specimen.fit().path.kind == "recorded"
        return specimen.model

    expected = run()
    monkeypatch.setattr(sources.ShuffledRows, "tensors_on", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 2**40))
    assert_same_weights(run(), expected)


@pytest.mark.parametrize("name", ["GuidedVAE", "convolutional VAE"])
def test_a_run_frees_its_memory_without_the_garbage_collector(home, monkeypatch, request, name):
    def init(self, *arguments):
        original(self, *arguments)
        held.append(weakref.ref(self))

    specimen, held, original = make(name), [], tables.StepTables.__init__
    monkeypatch.setattr(tables.StepTables, "__init__", init)
    request.addfinalizer(gc.enable)
    gc.disable()
    specimen.model.to(home)
    specimen.fit()
    lv.TrainStep(specimen.model)(specimen.x, specimen.y)
    assert (held or specimen.model.user_networks) and not any(ref() for ref in held)


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", SOME)
def test_torchs_default_device_does_not_matter(anywhere, tmp_path, default, fast, name):
    def run(device):
        specimen = make(name)
        specimen.model.to(anywhere)
        columns = specimen.x, specimen.y, *map(specimen.options.get, ("mask", "size_factor"))
        with torch.device(device):
            for count in (1, 2):
                path = tmp_path / device
                history = specimen.fit(epochs=count, validation=columns, fast=fast, checkpoint=path)
            torch.manual_seed(0)
            step = lv.TrainStep(specimen.model, fast=fast)
            step(*columns[:2], 1.0, None, *columns[2:])
        return history, history.path, step.path, specimen.model

    found, expected = run(default), run("cpu")
    assert found[:3] == expected[:3]
    assert_same_weights(found[3], expected[3])


def test_the_history_is_a_dict_of_lists_that_knows_its_path():
    history = make("VAE").fit()
    assert str(history.path).startswith("recorded: ") and make("VAE").fit(epochs=0).path is None
    assert make("VAE").fit(fast=False).path == ("eager", "fast=False was given")
    torch.save(history, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=True) == json.loads(json.dumps(history)) == history
