"""Columns go by name and rows by index, and errors use the user's own words."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.utils.data import DataLoader
from zoo import assert_same_weights

import lvae_fast as lv
from lvae_fast.data import inputs

ROWS = 40
RANDOM = np.random.default_rng(0)
INDEX = pd.Index([f"p{i}" for i in range(ROWS)])
X = pd.DataFrame(RANDOM.normal([40, 5e4, 170], [9, 1e4, 8], (ROWS, 3)), INDEX, ["age", "pay", "h"])
Y = pd.DataFrame({"sex": np.arange(ROWS) % 2, "city": RANDOM.integers(3, size=ROWS)}, INDEX)
MASK = pd.DataFrame(RANDOM.random(X.shape) < 0.7, INDEX, X.columns)
SHUFFLED_X, SHUFFLED_Y = X[["h", "age", "pay"]].assign(note="text"), Y[["city", "sex"]]


def trained(x=X, y=Y, likelihood="gaussian", **options):
    torch.manual_seed(0)
    model = lv.CVAE(3, 2, [2, 3], 5, likelihood)
    lv.fit(model, x, y, epochs=1, progress=False, **options)
    return model


def results(model, x, y, **options):
    torch.manual_seed(0)
    mu = model.encode(x, y, **options)[0]
    scores = model.log_likelihood(x, y, 3, **options), lv.evaluate(model, x, y, **options).nll
    made = model.decode(mu, y), model.sample(y), model.transfer(x, y, y, **options)
    trains = model(x, y, **options).loss, lv.TrainStep(copy.deepcopy(model))(x, y, **options)
    history = lv.fit(copy.deepcopy(model), x, y, epochs=1, progress=False, **options)
    return mu, scores, made, trains, dict(history)


def test_columns_match_by_name_in_every_method_and_after_load(tmp_path):
    (model := trained()).save(tmp_path / "model")
    expected = results(model, X.to_numpy(), Y.to_numpy())
    for each in (model, lv.load(tmp_path / "model")):
        torch.testing.assert_close(results(each, SHUFFLED_X, SHUFFLED_Y), expected)
    for one in (SHUFFLED_Y.iloc[5], dict(SHUFFLED_Y.iloc[5])):
        torch.testing.assert_close(model.encode(X, one), model.encode(X, Y.to_numpy()[5]))


@pytest.mark.parametrize("in_loader", [False, True])
def test_validation_matches_the_columns_of_the_first_fit(in_loader):
    def scores(*validation):
        torch.manual_seed(0)
        batches = [(X[:20], Y[:20]), (SHUFFLED_X[20:], SHUFFLED_Y[20:])]
        data = (DataLoader(batches, None, collate_fn=tuple),) if in_loader else (X, Y)
        model = lv.CVAE(3, 2, [2, 3])
        return lv.fit(model, *data, epochs=1, validation=validation, progress=False)

    assert scores(SHUFFLED_X, SHUFFLED_Y) == scores(X.to_numpy(), Y.to_numpy())


@pytest.mark.parametrize("learn", ["set_statistics", "TrainStep"])
def test_a_loop_of_your_own_learns_the_names_too(learn):
    model = lv.VAE(3, 2, likelihood="squared_error")
    model.set_statistics(X) if learn == "set_statistics" else lv.TrainStep(model)(X)
    torch.testing.assert_close(model.encode(SHUFFLED_X), model.encode(X))


@pytest.mark.parametrize(
    "names",
    [
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
        pd.date_range("2020-01-01", periods=3, tz="Europe/Paris"),
        pd.Index([0.5, np.nan, 2.0]),
        pd.RangeIndex(3),
    ],
    ids=lambda names: type(names).__name__,
)
def test_names_of_any_kind_are_saved(tmp_path, names):
    x = X.set_axis(names, axis=1)
    trained(x).save(tmp_path / "model")
    model = lv.load(tmp_path / "model")
    torch.testing.assert_close(model.encode(x.iloc[:, ::-1], Y), model.encode(x.to_numpy(), Y))


def test_a_sparse_frame_keeps_its_names_and_index():
    model, x = trained(), X.where(MASK, 0)
    held = x[["h", "age", "pay"]].astype(pd.SparseDtype(float, 0)).assign(extra=lambda f: f.h)
    found = model.encode(held, Y[::-1], mask=MASK[["h", "age", "pay", "h"]].to_numpy())
    torch.testing.assert_close(found, model.encode(x, Y, mask=MASK))


def test_a_frame_without_names_counts_as_an_array():
    model = trained()
    torch.testing.assert_close(model.encode(X.set_axis(range(3), axis=1), Y), model.encode(X, Y))
    model = trained(X.set_axis(range(3), axis=1))
    found = model.encode(X, Y, mask=MASK.iloc[:, ::-1])
    torch.testing.assert_close(found, model.encode(X.to_numpy(), Y, mask=MASK.to_numpy()))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X.rename(columns={"pay": "wage"}), "x lacks the column 'pay'; it has 'age', 'wage', 'h'"),
        (X[["age", "age", "pay", "h"]], "'age' repeats"),
    ],
)
def test_columns_that_do_not_match_are_refused(x, message):
    with pytest.raises(ValueError, match=message):
        trained().encode(x, Y)


def test_rows_match_by_index():
    counts, scale = X.round(), pd.Series(np.linspace(1, 2, ROWS), INDEX)
    expected = trained(counts, Y, "poisson", mask=MASK, size_factor=scale)
    y, mask, size_factor = (
        each.sample(frac=1, random_state=i) for i, each in enumerate((Y, MASK, scale))
    )
    assert_same_weights(trained(counts, y, "poisson", mask=mask, size_factor=size_factor), expected)
    model = trained()
    scores = [lv.evaluate(model, X, Y, factors=f).disentanglement for f in (y.sex, Y.sex)]
    assert scores[0] == scores[1]
    torch.testing.assert_close(model.transfer(X[:9], y, y), model.transfer(X, Y, Y)[:9])


@pytest.mark.parametrize(
    ("x", "y", "mask", "message"),
    [
        (X, Y.reset_index(drop=True), None, "y and x have different indexes.*only counts the rows"),
        (X, Y.drop("p3"), None, "y's lacks the label 'p3'"),
        (X, pd.concat([Y, Y]), None, "the label 'p0' twice"),
        (X.to_numpy(), Y, MASK[::-1], "mask and y have different indexes, and x has none"),
        (X, Y.to_numpy()[:5], None, "y has 5 rows, but x has 40"),
    ],
)
def test_rows_that_cannot_be_matched_are_refused(x, y, mask, message):
    with pytest.raises(ValueError, match=message):
        trained(x, y, mask=mask)


def test_a_missing_entry_of_a_mask_is_not_observed():
    model, holes = trained(), X.where(MASK)
    expected = model.encode(holes, Y, mask=torch.tensor(MASK.to_numpy()))
    nullable = MASK.astype("boolean").where(MASK, pd.NA)
    floats = torch.tensor(MASK.astype(float).where(MASK).to_numpy())
    for mask in (nullable, nullable.to_numpy(), floats, sparse.csr_array(MASK.to_numpy())):
        torch.testing.assert_close(model.encode(holes, Y, mask=mask), expected)
    tensors = torch.tensor(holes.to_numpy()), torch.tensor(Y.to_numpy())
    torch.testing.assert_close(model(*tensors, mask=floats).mu, expected[0])


def test_a_mask_follows_the_columns_of_x():
    model, x = trained(), X[["h", "age", "pay"]]
    expected = model.encode(X, Y, mask=MASK)
    for mask in (MASK, MASK[["pay", "h", "age"]], MASK[x.columns].to_numpy()):
        torch.testing.assert_close(model.encode(x, Y, mask=mask), expected)
    expected = model.encode(X, Y, mask=np.tile([False, True, True], (ROWS, 1)))
    for mask in (pd.Series({"pay": True, "h": True, "age": False}), [True, False, True]):
        torch.testing.assert_close(model.encode(x, Y, mask=mask), expected)


def changed(frame, row, column, value):
    frame = frame.copy()
    frame.loc[f"p{row}", column] = value
    return frame


BAD_X, BAD_Y = changed(X, 33, "pay", np.nan), changed(Y, 35, "city", 7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: trained(BAD_X), "^x has nan in row 33, column 'pay'"),
        (lambda m: trained(BAD_X, validation=0.5), "x has nan in row 33, column 'pay'"),
        (lambda m: trained(X, BAD_Y[::-1]), "^y has the label 7 in row 4, column 'city'"),
        (lambda m: trained(validation=(BAD_X, Y)), "^validation has nan in row 33, column 'pay'"),
        (lambda m: trained(validation=(X, BAD_Y)), "^validation's y has the label 7 in row 35"),
        (lambda m: trained(validation=X), "^validation's y is required"),
        (lambda m: trained(validation=(np.ones((5, 2)), Y[:5])), r"^validation must .*\(5, 2\)"),
        (lambda m: trained(validation=(X, Y, np.ones(2))), "^validation's mask, of shape"),
        (lambda m: trained(validation=(X, Y, None, X.h)), "^in validation, size_factor belongs"),
        (
            lambda m: trained(X, Y, "poisson", size_factor=X.h, validation=(X, Y)),
            "^validation needs a size_factor",
        ),
        (
            lambda m: trained(X, Y, "poisson", validation=(X, Y, None, X.h)),
            "^validation has a size_factor",
        ),
        (lambda m: trained(X.assign(h="tall")), "^x must hold numbers, not .* in column 'h'"),
        (lambda m: trained(X.assign(h=pd.Timestamp(0))), "not datetime64.* in column 'h'"),
        (lambda m: m.encode(BAD_X[["pay", "h", "age"]], Y), "^x has nan in row 33, column 'pay'"),
        (lambda m: m.log_likelihood(X, BAD_Y), "^c has the label 7 in row 35, column 'city'"),
        (lambda m: m.transfer(X, BAD_Y, Y), "^source has the label 7"),
        (lambda m: m.transfer(X, Y, BAD_Y), "^target has the label 7"),
        (lambda m: m.sample(BAD_Y), "^c has the label 7 in row 35, column 'city'"),
        (lambda m: m.decode(np.ones((ROWS, 3)), Y), r"^z must have shape \(rows, 2\)"),
        (lambda m: lv.evaluate(m, X, BAD_Y), "^y has the label 7"),
    ],
)
def test_an_error_names_the_argument_the_row_and_the_column(monkeypatch, call, message):
    monkeypatch.setattr(inputs, "_CHUNK", 16 * 7)
    with pytest.raises((ValueError, TypeError), match=message):
        call(trained())


@pytest.mark.parametrize("hold", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("likelihood", "value"), [("bernoulli", 255), ("poisson", -1), ("gaussian", np.inf)]
)
def test_methods_refuse_what_fit_refuses(hold, likelihood, value):
    x, y = np.ones((6, 3)), np.arange(6) % 2
    guided, conditional = lv.GuidedVAE(3, 3, 1, 4, likelihood), lv.CVAE(3, 2, 2, 4, likelihood)
    lv.fit(guided, x, y, epochs=1, progress=False)
    x[4, 1] = value
    x, y = hold(x), hold(y)
    for call in (
        lambda: guided.encode(x),
        lambda: guided.log_likelihood(x),
        lambda: guided.edit(x, 0, True),
        lambda: conditional.transfer(x, y, 0),
    ):
        with pytest.raises(ValueError, match=f"x has {value} in row 4, column 1"):
            call()
    assert guided.log_likelihood(x, 2, mask=x == 1).isfinite().all()


@pytest.mark.parametrize("options", [{"validation": (BAD_X, Y)}, {"lr": 1e30, "batch_size": 4}])
def test_a_failed_fit_leaves_no_statistics_or_names(options):
    model = lv.CVAE(3, 2, [2, 3])
    fresh = copy.deepcopy(model)
    with pytest.raises((ValueError, FloatingPointError)):
        lv.fit(model, X * 1000, Y, epochs=1, progress=False, **options)
    assert_same_weights(model, fresh)
    for each in (model, fresh):
        lv.fit(each, X.add_prefix("new "), Y, epochs=1, seed=0, progress=False)
    assert_same_weights(model, fresh)
