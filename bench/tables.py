"""Scores the default model of a table: it trains on the first half of a CSV file's rows.

Run it with OMP_NUM_THREADS=1. The times are CPU times.
"""

import argparse
import time

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

import lvae_fast as lv

HIDDEN_SHARE, IMPUTED_ROWS = 0.2, 1000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv")
parser.add_argument("label", help="the column that is the condition; it must have two classes")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--tvae", action="store_true", help="also time ctgan's TVAE")
options = parser.parse_args()

x = pd.read_csv(options.csv)
y, half = x.pop(options.label), len(x) // 2
numbers = list(x.select_dtypes("number"))
categories = list(x.columns.drop(numbers))
x[categories] = x[categories].astype("category")
holes = pd.DataFrame(np.random.default_rng(0).random(x.shape) < HIDDEN_SHARE, columns=x.columns)
holed, imputed = x.mask(holes), slice(half, half + IMPUTED_ROWS)


def sample_scores(rows: pd.DataFrame) -> dict[str, float]:
    """The AUCs of trees that learn the label from the rows, and that tell them from real ones."""
    trees = HistGradientBoostingClassifier(random_state=0)
    guesses = trees.fit(rows, y[:half]).predict_proba(x[half:])[:, 1]
    both, is_real = pd.concat([rows, x[half:]]), np.arange(len(x)) >= half
    detected = cross_val_score(trees, both, is_real, cv=3, scoring="roc_auc").mean()
    return {"utility": roc_auc_score(y[half:], guesses), "detected": detected}


def imputation_scores(filled: pd.DataFrame) -> dict[str, float]:
    truth, scored = x[imputed], (holes & x.notna())[imputed]
    errors = ((filled[numbers] - truth[numbers]) / x[numbers].std())[scored]
    hits = [(filled[name] == truth[name])[scored[name]].mean() for name in categories]
    return {"RMSE": np.nanmean(errors**2) ** 0.5, "accuracy": pd.Series(hits).mean()}


def filled_by_peers() -> pd.DataFrame:
    """IterativeImputer, and a forest for each category. They train on inputs with holes as well."""
    mean, spread = x[numbers].mean(), x[numbers].std()
    coded = pd.get_dummies(holed[categories].assign(label=y.astype("category")), dummy_na=True)
    inputs = pd.concat([(holed[numbers] - mean) / spread, coded], axis=1).astype(float)
    known = inputs[:half].fillna((x[numbers] - mean) / spread)
    imputer = IterativeImputer(skip_complete=True, random_state=0)
    # It learns only the columns that have holes, so the rows to fill are among those it sees.
    found = imputer.fit_transform(pd.concat([known, inputs[imputed]]))[half:, : len(numbers)]
    filled = pd.DataFrame(found, x.index[imputed], numbers) * spread + mean
    for name in categories:
        others = inputs.loc[:, ~inputs.columns.str.startswith(f"{name}_")]
        rows = x[name][:half].dropna()
        forest = RandomForestClassifier(random_state=0).fit(others.loc[rows.index], rows)
        filled[name] = forest.predict(others[imputed])
    return filled


def ours(seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    start = time.process_time()
    model = lv.CVAE.for_data(x[:half], y[:half])
    lv.fit(model, x[:half], y[:half], epochs=100, progress=False)
    seconds = time.process_time() - start
    filled = model.impute(holed[imputed], y[imputed])
    return {"seconds": seconds} | sample_scores(model.sample(y[:half])) | imputation_scores(filled)


results = {
    "lvae_fast": pd.DataFrame(map(ours, range(options.seeds))).mean(),
    "the training rows": sample_scores(x[:half]),
    "scikit-learn": imputation_scores(filled_by_peers()),
}
if options.tvae:
    from ctgan import TVAE

    torch.set_num_threads(1)
    discrete = [*categories, options.label]
    table = x[:half].join(y).astype(dict.fromkeys(discrete, object))
    start = time.process_time()
    TVAE().fit(table.fillna(dict.fromkeys(discrete, "missing")), discrete)
    results["TVAE"] = {"seconds": time.process_time() - start}
print(pd.DataFrame(results).T.round(3).to_string(na_rep=""))
