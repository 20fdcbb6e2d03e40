"""Scores `CVAE.for_data` on a count matrix: python bench/counts.py data.npz --epochs 200.

The file holds `counts [rows, features]`, and each row's `batch` and true `label`.
"""

import argparse
import time

import numpy as np
import scipy.sparse
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

import lvae_fast as lv


def mixing(codes: np.ndarray, batch: np.ndarray, label: np.ndarray) -> float:
    """The share of 15 neighbours from another batch, over that share among a row's own label."""
    neighbours = NearestNeighbors(n_neighbors=15).fit(codes).kneighbors(return_distance=False)
    ideal = [(batch[label == own] != its).mean() for own, its in zip(label, batch, strict=True)]
    return float((batch[neighbours] != batch[:, None]).mean() / np.mean(ideal))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    data, scores = np.load(options.file), []
    counts, batch, label = scipy.sparse.csr_matrix(data["counts"]), data["batch"], data["label"]
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        start = time.perf_counter()
        model = lv.CVAE.for_data(counts, batch)
        lv.fit(model, counts, batch, epochs=options.epochs, progress=False)
        seconds = time.perf_counter() - start
        codes = model.encode(counts, batch)[0].numpy()
        clusters = KMeans(len(set(label)), n_init=10, random_state=0).fit_predict(codes)
        scores.append((adjusted_rand_score(label, clusters), mixing(codes, batch, label), seconds))
    for name, row in [*enumerate(scores), ("mean", np.mean(scores, 0))]:
        print("{}: ARI {:.2f}, mixing {:.2f}, {:.1f} s".format(name, *row))


if __name__ == "__main__":
    main()
