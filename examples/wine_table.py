"""Trains a CVAE on a frame of wines, draws new rows, and fills in missing cells."""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_wine

import lvae_fast as lv
from lvae_fast import plots

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--output", type=Path, default=Path("lvae-fast-output"))
options = parser.parse_args()
options.output.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
wine = load_wine(as_frame=True)
x, y = wine.data, wine.target.map({0: "A", 1: "B", 2: "C"}).rename("cultivar")
x.loc[::10, "flavanoids"] = None

model = lv.CVAE.for_data(x, y)
lv.fit(model, x, y, epochs=options.epochs)
rows = model.sample(y)

print(rows.head(), lv.evaluate(model, x, y), sep="\n")
print(model.impute(x, y).loc[::10, "flavanoids"].head())
plots.columns(x, rows).savefig(options.output / "wine_columns.png")
