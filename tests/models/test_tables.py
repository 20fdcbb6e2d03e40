"""A frame through for_data, fit, sample, evaluate and a file."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from frames import customers, every_dtype
from scipy.stats import ks_2samp

import lvae_fast as lv
from lvae_fast import plots
from lvae_fast.data import Table
from lvae_fast.models.mixture import Mixture, current_mixture


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    x, y = customers(1500)
    model = lv.CVAE.for_data(x, y, hidden=48)
    assert lv.fit(model, x, y, epochs=30, progress=False).path.kind == "recorded"
    return model, x, y


def test_samples_are_like_the_data(trained):
    model, x, y = trained
    rows = model.sample(y)
    assert rows.dtypes.equals(x.dtypes) and rows.index.equals(y.index)
    for name in ("spend", "seats", "refund", "joined", "score"):
        real, drawn = (each[name].dropna().to_numpy().astype(float) for each in (x, rows))
        assert real.min() <= drawn.min() and drawn.max() <= real.max()
        assert ks_2samp(real, drawn).statistic < 0.06, name
    assert (rows.refund == 0).mean() == pytest.approx(0.8, abs=0.04)
    assert set(rows.town) == set(x.town) and "huge" not in set(rows.plan)
    assert rows.spend.equals(rows.spend.round(2))
    assert rows.spend.corr(rows.seats, "spearman") > 0.9
    assert rows.seats[y == "loyal"].mean() - rows.seats[y == "new"].mean() > 1.6
    assert (
        rows.score[rows.seats < 8].isna().mean()
        > 0.85
        > 0.05
        > rows.score[rows.seats > 10].isna().mean()
    )
    assert len(rows.merge(x)) < 5


def test_a_file_gives_the_same_samples_and_holds_no_row(trained, tmp_path):
    model, x, y = trained
    model.save(tmp_path / "model")
    loaded = lv.load(tmp_path / "model")
    first, second = (
        m.sample(y, generator=torch.Generator().manual_seed(1)) for m in (model, loaded)
    )
    pd.testing.assert_frame_equal(first, second)
    content = (tmp_path / "model").read_bytes()
    assert sum(repr(value).encode() in content for value in x.score.dropna()) <= 2  # its bounds


def test_the_report_finds_a_changed_column_and_a_broken_pair(trained):
    model, _, _ = trained
    x, y = customers(1500, seed=1)
    report = lv.evaluate(model, x, y)
    assert [column.name for column in report.columns] == list(x)
    assert max(column.distance for column in report.columns) < 0.08
    assert report.columns[-1].data_missing == x.score.isna().mean()
    x["refund"], x["seats"] = 0.0, x.seats.sample(frac=1, random_state=0).to_numpy()
    report = lv.evaluate(model, x, y)
    assert max(report.columns, key=lambda column: column.distance).name == "refund"
    assert report.worst_pairs[0].names == ("spend", "seats") and "spend and seats" in str(report)


def test_the_plot_has_a_panel_for_each_column():
    frame = every_dtype()
    figure = plots.columns(frame, frame[::2], names=list(frame))
    assert [axes.get_title() for axes in figure.axes] == list(map(str, frame))
    for axes in figure.axes[:2]:
        assert sum(bar.get_height() for bar in axes.patches) == pytest.approx(2)


@pytest.mark.parametrize("kind", [lv.VAE, lv.CVAE, lv.GuidedVAE])
def test_every_model_takes_every_dtype(kind):
    x = every_dtype().set_index(pd.Index(range(240, 0, -2)))
    y = [] if kind is lv.VAE else [x.pop("bool")]
    model = kind.for_data(x, *y, hidden=8)
    history = lv.fit(model, x, *y, epochs=1, validation=0.2, progress=False)
    assert history.path.kind == "recorded" and np.isfinite(history["val_loss"]).all()
    c = y if kind is lv.CVAE else []
    results = [model.sample(*c or [50]), model.decode(model.encode(x, *c)[0], *c)]
    results += [model.edit(x, "bool", True)] if kind is lv.GuidedVAE else []
    assert all(rows.dtypes.equals(x.dtypes) for rows in results)
    assert model.log_likelihood(x, *c, samples=2).isfinite().all()


@pytest.mark.parametrize(
    "x",
    [
        pd.DataFrame({"a": [1.5], "b": ["x"]}),
        pd.DataFrame({"a": ["x", "y", None]}),
        pd.DataFrame([[1, 2.5], [1, 0.5]], columns=["same", "same"]),
        pd.DataFrame(np.eye(3), columns=pd.MultiIndex.from_product([["a"], range(3)])),
        pd.Series([3, 4, 4, 9], name="only"),
        np.array([["x", "u"], ["y", "u"]], object),
    ],
    ids=["one row", "no numbers", "repeated names", "two levels", "series", "array"],
)
def test_tiny_tables(x):
    model = lv.VAE.for_data(x, hidden=4)
    assert lv.fit(model, x, epochs=1, progress=False).path.kind == "recorded"
    rows = model.sample(len(x))
    assert type(rows) is type(x) and rows.shape == x.shape
    pd.testing.assert_frame_equal(
        pd.DataFrame(rows)[:0], pd.DataFrame(x)[:0], check_index_type=False
    )
    assert len(lv.evaluate(model, x).columns) == pd.DataFrame(x).shape[1] and not len(
        model.sample(0)
    )


def test_a_column_that_another_determines_follows_it():
    """Even with an untrained decoder, which would pair them at random."""
    town = pd.Series(np.random.default_rng(0).choice(["Lyon", "Nice", "Rome"], 90))
    x = pd.DataFrame(
        {"code": np.where(town == "Rome", 39, 33), "town": town, "odd": town.index % 2}
    )
    model = lv.VAE.for_data(x, hidden=4)
    rows = model.sample(200)
    assert ((rows.code == 39) == (rows.town == "Rome")).all()
    assert len(rows.drop_duplicates()) == 6
    holed = pd.DataFrame({"code": [None, None, 39], "town": ["Rome", "Nice", None], "odd": 0})
    filled = model.impute(holed, samples=1)
    assert filled.code.tolist() == [39, 33, 39] and filled.town[2] == "Rome"


def test_the_likelihood_that_is_asked_for_wins():
    numbers = np.random.default_rng(0).integers(5, size=(30, 2))
    assert lv.VAE.for_data(pd.DataFrame(numbers), likelihood="gaussian").likelihood == "gaussian"
    rows = lv.VAE.for_data(numbers, likelihood="table").sample(99)
    assert rows.dtype == numbers.dtype and set(rows.flat) == set(range(5))
    with pytest.raises(ValueError, match="for_data"):
        lv.VAE(2, 2, likelihood="table")


def test_the_mixture_finds_the_codes_of_all_processes():
    mu = torch.randn(2000, 3) * torch.tensor([0.1, 0, 0.1])
    mu[:, 0] += torch.where(torch.arange(2000) < 500, -2.0, 1.0)
    mixture, sigma = Mixture(3), torch.tensor([0.1, 1, 0.1]).expand(2000, 3)
    mixture.fit(zip(mu.split(300), sigma.split(300), strict=True), lambda sums: 2 * sums)
    z = mixture.draw(20000, None)
    assert (z[:, 0] < -1.4).float().mean() == pytest.approx(0.25, abs=0.02)
    assert ((z[:, 0] > -1.4) & (z[:, 0] < 0.4)).float().mean() < 0.01
    assert z[:, 1].std() == pytest.approx(1, abs=0.03)
    assert mixture.log_ratio(torch.randn(100000, 3)).exp().mean() == pytest.approx(1, abs=0.1)


def test_arrays_need_no_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    x = np.random.default_rng(0).random((9, 2))
    model = lv.VAE.for_data(x)
    x[0, 0] = np.nan
    assert np.isfinite(model.impute(x, samples=1)).all()


def test_a_guided_edit_changes_the_attribute_and_keeps_the_rest():
    random = np.random.default_rng(0)
    y, kind = pd.Series(random.random(1500) < 0.5, name="flag"), random.integers(0, 4, 1500)
    marks = np.where(y ^ (random.random(1500) < 0.2), "on", "off")  # which only suggest the flag
    x = pd.DataFrame({"mark": marks, "kind": np.array(list("abcd"))[kind]})
    x["size"], x["noise"] = kind + random.normal(0, 0.1, 1500), random.normal(size=1500)
    model = lv.GuidedVAE.for_data(x, y)
    lv.fit(model, x, y, epochs=30, progress=False)
    edited = model.edit(x[~y], "flag", True)
    assert (edited["mark"] == "on").mean() > 0.9
    assert (edited["kind"] == x[~y]["kind"]).mean() > 0.9


def test_a_mixture_serves_only_the_encoder_that_it_was_fitted_to(tmp_path):
    x, _ = customers(600)
    model = lv.VAE.for_data(x, hidden=32)
    lv.fit(model, x, epochs=10, progress=False)

    def draws(model):
        return model.sample(50, generator=torch.Generator().manual_seed(0))

    def reloaded():
        model.save(tmp_path / "model.safetensors")
        return lv.load(tmp_path / "model.safetensors")

    def train_on(model):
        step = lv.TrainStep(model.train(), lr=1e-2)
        for _ in range(20):
            step(x[:64])

    loaded = reloaded()
    assert current_mixture(model) is model.mixture and draws(loaded).equals(draws(model))
    assert loaded.mixture.means.any()
    train_on(model), train_on(loaded)
    assert current_mixture(model) is None and current_mixture(loaded) is None
    assert not reloaded().mixture.means.any()
    lv.fit(model, x, epochs=1, lr=0, progress=False)
    assert current_mixture(model) is model.mixture and reloaded().mixture.means.any()


def test_a_wide_table_is_converted_in_few_large_parts(monkeypatch):
    x = pd.DataFrame(np.random.default_rng(0).random((700, 4)))
    model, sizes = lv.VAE.for_data(x), []
    expected = model.encode(x)[0]
    monkeypatch.setattr("lvae_fast.models.method_call._ELEMENTS", 1)  # chunks of 64 rows
    monkeypatch.setattr(Table, "least_rows", 300)
    for name in ("encode", "decode"):
        original = getattr(Table, name)

        def counted(*arguments, original=original):
            sizes.append(len(result := original(*arguments)))
            return result

        monkeypatch.setattr(Table, name, counted)
    torch.testing.assert_close(model.encode(x)[0], expected)
    assert len(model.sample(700)) == 700 and sizes == [320, 320, 60] * 2
