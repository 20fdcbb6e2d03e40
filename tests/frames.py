"""Tables with every kind of column."""

import datetime
import decimal

import numpy as np
import pandas as pd


def customers(rows=600, seed=0):
    """A frame whose columns depend on each other and on the label, and that label."""
    random = np.random.default_rng(seed)
    y = pd.Series(random.choice(["new", "loyal"], rows), name="status")
    size = random.normal(size=rows) + (y == "loyal")
    x = pd.DataFrame(
        {
            "plan": pd.Categorical(
                np.where(size > 1, "large", "small"), ["small", "large", "huge"], True
            ),
            "spend": np.exp(size + 0.1 * random.normal(size=rows)).round(2),
            "seats": (10 + 2 * size).round().astype("int16"),
            "refund": np.where(random.random(rows) < 0.8, 0, random.gamma(2, 50, rows)),
            "town": random.choice(["a", "b", "c", "rare"], rows, p=[0.6, 0.3, 0.09, 0.01]),
            "active": size + random.normal(size=rows) > 0,
            "joined": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(random.integers(900, size=rows), "D"),
            "score": (size + 0.3 * random.normal(size=rows)).where(size > -0.5),
        }
    )
    return x, y


def every_dtype(rows=120):
    random = np.random.default_rng(0)
    whole, real = pd.Series(random.integers(0, 60, rows)), pd.Series(random.normal(size=rows))
    words, holes = whole.mod(3).map({0: "x", 1: "y", 2: ""}), random.random(rows) < 0.3
    days = pd.Timestamp("2021-03-01") + pd.to_timedelta(whole * 5, "D")
    instants = days + pd.to_timedelta(random.integers(10**13, size=rows), "ns")
    columns = {
        "float32": real.astype("float32"),
        "float16": real.astype("float16"),
        "enormous": real * 1e300,
        "minute": real * 1e-300,
        "halves": whole / 2,
        "uint8": (whole + 196).astype("uint8"),
        "past 2**53": whole * 3 + 2**62 + 1,
        "uint64": whole.astype("uint64") + np.uint64(2**64 - 60),
        "Int64": whole.astype("Int64").mask(holes),
        "Float32": real.astype("Float32").mask(holes),
        "sparse": whole.where(holes, 0).astype(pd.SparseDtype("int64", 0)),
        "objects": whole.astype(object).mask(holes),
        "decimal": whole.map(lambda n: decimal.Decimal(int(n)) / 4),
        "bool": whole > 30,
        "boolean": (whole > 30).astype("boolean").mask(holes),
        "str": words.mask(holes),
        "string": words.astype("string[python]").mask(holes),
        "mixed": whole.mod(3).map({0: "x", 1: 7, 2: (1, "a")}),
        "category": words.astype("category").mask(holes),
        "intervals": pd.cut(real, 3),
        "days": days.astype("datetime64[s]").mask(holes),
        "local days": days.dt.tz_localize("Europe/Paris"),
        "instants": instants.dt.tz_localize("UTC").dt.tz_convert("America/New_York").mask(holes),
        "offset": instants.dt.tz_localize(datetime.timezone(datetime.timedelta(hours=5.5))),
        "dates": days.dt.date,
        "durations": pd.to_timedelta(whole, "min"),
        "months": days.dt.to_period("M"),
        "constant": pd.Series(0.1, whole.index),
        "one word": pd.Series("only", whole.index),
        "empty": pd.Series(np.nan, whole.index),
        7: real,
    }
    return pd.DataFrame(columns)
