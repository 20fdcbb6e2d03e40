"""A table's cells as codes, and back."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from frames import every_dtype
from hypothesis import given
from hypothesis import strategies as st

from lvae_fast.data import Table
from lvae_fast.data.bins import Bins


def redrawn(frame):
    """Each cell drawn anew from its own class, by a form that has been through JSON."""
    form = Table.from_description(json.loads(json.dumps(Table.of(frame).describe())))
    codes = form.encode("x", frame)
    again = form.decode(codes, True, None)
    moved = (form.encode("x", again) - codes).nan_to_num().abs()  # only from the edge of a bin
    assert moved.max() <= 1 and moved.mean() < 0.01
    assert form.decode(codes, False, None).dtypes.equals(frame.dtypes)
    assert form.decode(form.encode("x", frame[:0]), True, None).dtypes.equals(frame.dtypes)
    return again


def test_every_dtype_keeps_its_bounds_grid_and_missing_cells():
    frame = every_dtype()
    again = redrawn(frame)
    assert again.columns.equals(frame.columns) and again.dtypes.equals(frame.dtypes)
    assert again.isna().equals(frame.isna())
    exact = ["bool", "boolean", "str", "string", "mixed", "category", "intervals", "constant"]
    pd.testing.assert_frame_equal(again[exact], frame[exact])
    for name in frame.columns.drop([*exact, "empty"]):
        real, drawn = (list(each[name].dropna()) for each in (frame, again))
        assert min(real) <= min(drawn) and max(drawn) <= max(real), name
        assert type(real[0]) is type(drawn[0]), name
    assert (again["halves"] % 0.5 == 0).all() and (again["past 2**53"] % 3 == 2).all()
    assert (again["local days"].dt.hour == 0).all() and (again["days"].dropna().dt.hour == 0).all()


def test_arrow_columns():
    pytest.importorskip("pyarrow")
    names = ["float32", "uint8", "Int64", "boolean", "string", "days", "instants", "durations"]
    frame = every_dtype()[names].convert_dtypes(dtype_backend="pyarrow")
    again = redrawn(frame)
    assert again.dtypes.equals(frame.dtypes) and again.isna().equals(frame.isna())


@given(
    rows=st.sampled_from([1, 2, 7, 60, 3000]),
    digits=st.sampled_from([0, 1, 12]),
    zeros=st.sampled_from([0, 0.5, 0.95]),
    skew=st.sampled_from([0.1, 4]),
)
def test_bins_keep_the_distribution(rows, digits, zeros, skew):
    random = np.random.default_rng(0)
    numbers = np.exp(skew * random.normal(size=rows)).round(digits) * (random.random(rows) >= zeros)
    bins = Bins.of(numbers, 48)
    codes = bins.encode(numbers)
    assert len(bins.starts) <= 96 and (np.bincount(codes) == bins.bin_counts()).all()
    drawn = bins.draw(codes, random.random(rows))
    assert numbers.min() <= drawn.min() and drawn.max() <= numbers.max()
    assert (bins.encode(drawn) == codes).all()
    if rows == 3000:
        assert (drawn == 0).sum() == (numbers == 0).sum()
        points = np.quantile(numbers, np.linspace(0, 1, 50))[:, None]
        assert abs((drawn <= points).mean(1) - (numbers <= points).mean(1)).max() < 0.01


def test_an_outlier_stretches_few_draws_and_no_other_value_is_kept():
    numbers = np.append(np.random.default_rng(0).normal(size=5000), 1e12)
    frame = pd.DataFrame({"a": numbers})
    assert (redrawn(frame)["a"] > 10).sum() < 12
    bins = Table.of(frame).columns[0].bins
    assert set(numbers) & {*bins.lows, *bins.highs} == {numbers.min(), 1e12}


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("key", [f"u{i}" for i in range(40)], "unique ids or free text"),
        ("key", pd.Categorical([f"u{i}" for i in range(40)]), "unique ids or free text"),
        (
            "note",
            [f"it came {i} days too late" if i % 3 == 0 else "none" for i in range(40)],
            "free text",
        ),
        ("row", np.arange(40)[::-1] + 500, "unique ids"),
        ("customer_id", np.arange(40) ** 5, "unique ids"),
        ("tags", [[1]] * 40, "cannot be modelled"),
        ("phase", [1j] * 40, "cannot be modelled"),
        ("ratio", [0.5] * 39 + [np.inf], "must be finite numbers"),
    ],
)
def test_a_column_that_cannot_be_modelled_is_refused_by_name(name, values, message):
    with pytest.raises((ValueError, TypeError), match=f"'{name}'.*{message}"):
        Table.of(pd.DataFrame({"fine": np.ones(40), name: values}))


def test_measurements_and_times_that_never_repeat_are_no_ids():
    Table.of(pd.DataFrame({"paid": np.arange(40) ** 3, "day": pd.date_range("2020", periods=40)}))


def test_later_data_may_have_other_dtypes_and_values():
    days = pd.to_datetime(["2020-01-01", "2020-06-01"] * 6, utc=True)
    frame = pd.DataFrame({"n": [1, 5] * 6, "day": days, "word": ["a", "b"] * 6})
    form = Table.of(frame)
    other = frame.astype({"n": "Float32", "word": "category"})
    other["day"] = days.tz_convert("Asia/Tokyo").as_unit("s")
    assert torch.equal(form.encode("x", other), form.encode("x", frame))
    with pytest.warns(UserWarning, match="'word' has 'new'"):
        codes = form.encode("x", frame[:2].assign(n=[-9, 99], word=["new", None]))
    assert codes[:, 0].tolist() == [0, 1] and codes[:, 2].isnan().all()
    with pytest.raises(ValueError, match=r"'many' in row 1.*finite numbers"):
        form.encode("x", frame[:2].assign(n=[1, "many"]))
    with pytest.raises(ValueError, match="with a time zone"):
        form.encode("x", frame.assign(day=days.tz_localize(None)))
