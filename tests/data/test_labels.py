"""Labels of any kind, for the models that `for_data` makes."""

import copy
import datetime

import numpy as np
import pandas as pd
import pytest
import torch
from holders import Pairs
from torch.utils.data import DataLoader
from zoo import assert_same_weights

import lvae_fast as lv

ROWS = 60
CODES = np.arange(ROWS) % 3
X = np.random.default_rng(0).normal(5 * CODES[:, None], 1, (ROWS, 2)).astype("f4")
NAMES = np.array(["cat", "dog", "eel"])


def trained(kind, x, y=None, epochs=2, **arguments):
    torch.manual_seed(0)
    model = kind.for_data(x, y, **{"hidden": 16, **arguments})
    history = lv.fit(model, x, y, epochs=epochs, lr=0.01, progress=False)
    assert history.path.kind == "recorded"
    return model


def reloaded(model, folder):
    model.save(folder / "model")
    return lv.load(folder / "model")


# Each gives labels for class indices, in the same order.
KINDS = {
    "strings": lambda c: NAMES[c],
    "list": lambda c: NAMES[c].tolist(),
    "bytes": lambda c: NAMES.astype("S")[c],
    "series": lambda c: pd.Series(NAMES[c], name="animal"),
    "categorical": lambda c: pd.Series(
        pd.Categorical.from_codes(c + 1, ["unused", "low", "mid", "high"], ordered=True)
    ),
    "bare categorical": lambda c: pd.Categorical(NAMES[c]),
    "from one": lambda c: torch.tensor(c + 1),
    "negative and huge": lambda c: np.array([-5, 2**60, 2**60 + 1])[c],
    "whole floats": lambda c: 10.0 * c,
    "nullable": lambda c: pd.Series(pd.array([1, 7, None], "Int8")[c]),
    "booleans with holes": lambda c: np.array([False, True, None])[c],
    "dates": lambda c: np.array([datetime.date(2020, 1, day) for day in (1, 2, 3)])[c],
    "timestamps": lambda c: pd.Series(pd.date_range("2020", periods=3, tz="UTC")[c]),
    "intervals": lambda c: pd.Series(pd.cut(c, [-1, 0, 1, 2])),
}


@pytest.mark.parametrize("kind", KINDS)
def test_classes_of_any_kind_make_the_model_that_their_indices_do(tmp_path, kind):
    labels, expected = KINDS[kind], trained(lv.CVAE, X, CODES)
    model = reloaded(trained(lv.CVAE, X, labels(CODES)), tmp_path)
    assert_same_weights(model, expected)
    some, x = np.array([1, 1, 0]), torch.tensor(X[:3])  # codes 1 and 0 are labels of other classes
    torch.testing.assert_close(model.encode(x, labels(some)), expected.encode(x, some))
    torch.testing.assert_close(
        *(m(x, y, seed=0).loss for m, y in ((model, labels(some)), (expected, some)))
    )
    for each, y in ((model, labels(some)), (expected, some)):
        torch.manual_seed(0)
        step = lv.TrainStep(each)
        step(x, y), step(x, y)
    assert_same_weights(model, expected)


def test_a_subclass_gets_labels_encoded_once():
    class Own(lv.CVAE):
        def forward(self, x, y, beta):
            return super().forward(x + 0, y + 0, beta)

    torch.manual_seed(0)
    model = Own.for_data(X, CODES + 1, hidden=16)
    lv.fit(model, X, CODES + 1, epochs=2, lr=0.01, progress=False)
    assert_same_weights(model, trained(lv.CVAE, X, CODES), 1e-4)


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: DataLoader(rows, 16)])
def test_labels_may_come_with_a_dataset(wrap):
    model = trained(lv.CVAE, wrap(Pairs(X, NAMES[CODES].tolist())))
    assert [report.label for report in lv.evaluate(model, X, NAMES[CODES]).classes] == [
        (name,) for name in NAMES
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: m.sample("fox", 3),
            "c has the label 'fox' in row 0, .*only 'cat', 'dog', 'eel'",
        ),
        (lambda m: m.sample(["cat", 1]), "c has the label 1 in row 1, column 'animal'"),
        (lambda m: m.sample(["cat", None]), "c has the label None in row 1"),
        (lambda m: m.sample("cat"), "n must say how many"),
        (lambda m: m.transfer(X, "cat", "fox"), "target has the label 'fox'"),
        (
            lambda m: lv.fit(m, X, NAMES[CODES], epochs=1, validation=(X[:2], ["cat", "fox"])),
            "validation's y has the label 'fox' in row 1",
        ),
    ],
)
def test_an_unseen_label_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(trained(lv.CVAE, X, KINDS["series"](CODES)))


@pytest.mark.parametrize("learned_prior", [False, True])
def test_classes_and_real_values_together_each_move_the_samples(tmp_path, learned_prior):
    random = np.random.default_rng(0)
    y = pd.DataFrame(
        {
            "dose": random.uniform(1000, 2000, 600),
            "animal": random.choice(NAMES, 600),
            "ill": random.random(600) < 0.5,
        }
    )
    means = np.stack([y.dose / 100, 5 * (y.animal == "dog"), 5 * y.ill], 1)
    x = random.normal(means, 0.3)
    model = reloaded(trained(lv.CVAE, x, y, 40, learned_prior=learned_prior), tmp_path)
    assert "dose: real, animal: 3 classes, ill: 2 classes" in repr(model)
    assert np.abs(model.sample(y[["ill", "dose", "animal"]]) - means).mean() < 0.6
    for one in ({"ill": False, "animal": "dog", "dose": 1200}, (1200, "dog", False)):
        np.testing.assert_allclose(model.sample(one, 300).mean(0), [12, 5, 0], atol=0.7)
    with pytest.raises(ValueError, match="c has nan in row 0, column 'dose'"):
        model.sample(y.assign(dose=np.nan))
    fast, eager = copy.deepcopy(model), copy.deepcopy(model)
    lv.fit(fast, x, y, epochs=1, seed=0, progress=False)
    lv.fit(eager, x, y, epochs=1, seed=0, progress=False, fast=False)
    assert_same_weights(fast, eager, 1e-4)


def test_your_own_networks_get_classes_and_values_apart():
    class Decoder(torch.nn.Linear):
        def forward(self, z, classes, values):
            given.append((classes.tolist(), values.tolist()))
            return super().forward(z)

    given = []
    model = lv.CVAE(2, 2, [2, 3], condition_dim=1, decoder=Decoder(2, 2))
    model.sample([[1, 2, 0.5]])
    assert given == [([[1, 2]], [[0.5]])]


def test_given_arguments_win_over_what_the_labels_suggest():
    assert trained(lv.CVAE, X, CODES, n_classes=5).sample(4, 2).shape == (2, 2)
    assert trained(lv.CVAE, X, CODES, condition_dim=1).sample(0.5, 2).shape == (2, 2)
    assert trained(lv.GuidedVAE, X, CODES, n_attributes=[4]).n_classes == (4,)
    with pytest.raises(ValueError, match="n_classes says 5 classes, but y has 3"):
        lv.CVAE.for_data(X, NAMES[CODES], n_classes=5)


def test_attributes_are_edited_by_name_and_label(tmp_path):
    smiling, hat, age = np.arange(ROWS) % 2 == 0, np.arange(ROWS) % 5 == 0, np.arange(ROWS) + 0.5
    y = pd.DataFrame({"smiling": smiling, "pet": NAMES[CODES], "hat": 2 * hat - 1, "age": age})
    codes = np.stack([smiling, CODES, hat, np.arange(ROWS) // 15], 1).astype("f4")
    y.loc[3, "pet"], y.loc[4, "hat"] = None, np.nan
    codes[3, 1] = codes[4, 2] = np.nan
    model, expected = (
        reloaded(trained(lv.GuidedVAE, X, y), tmp_path),
        trained(lv.GuidedVAE, X, codes),
    )
    assert_same_weights(model, expected)
    for named, plain in [
        (("smiling", True), (0, 1)),
        (("pet", "eel"), (1, 2)),
        ((1, "dog"), (1, 1)),
        (("hat", False), (2, 0)),
        (("hat", 1), (2, 1)),
        (("age", 33), (3, 2)),
    ]:
        np.testing.assert_array_equal(model.edit(X, *named), expected.edit(X, *plain))
    with pytest.raises(ValueError, match=r"attribute must be one of 'smiling', 'pet'.* not 'hair'"):
        model.edit(X, "hair", True)
    with pytest.raises(ValueError, match="one of 'cat', 'dog', 'eel' for 'pet', not 'fox'"):
        model.edit(X, "pet", "fox")
    with pytest.raises(ValueError, match="'smiling' must have two different labels"):
        lv.GuidedVAE.for_data(X, y.assign(smiling=True))


def test_a_plain_guided_model_takes_the_names_of_its_labels():
    model = lv.GuidedVAE(2, 4, 2)
    lv.fit(model, X, pd.DataFrame({"a": CODES == 0, "b": CODES == 1}), epochs=1, progress=False)
    torch.testing.assert_close(model.edit(X, "b", True), model.edit(X, 1, True))
