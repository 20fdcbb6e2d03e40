"""Finds cell types in a sparse count matrix whose batches differ more than its types do."""

import numpy as np
import scipy.sparse
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import lvae_fast as lv

# Simulated cells. With AnnData, use adata.X (the raw counts) and adata.obs["batch"].
rng, cells, genes = np.random.default_rng(0), 900, 300
kind, lab = rng.integers(0, 4, cells), rng.integers(0, 2, cells)
effects = rng.normal(0, 0.5, (4, genes))[kind] + rng.normal(0, 0.8, (2, genes))[lab]
mean = np.exp(rng.normal(-1, 1, genes) + effects + rng.normal(lab, 0.4)[:, None])
counts = scipy.sparse.csr_matrix(rng.negative_binomial(5, 5 / (5 + mean)))
batch = np.array(["lab A", "lab B"])[lab]

torch.manual_seed(0)
model = lv.CVAE.for_data(counts, batch)
lv.fit(model, counts, batch, epochs=100)
rows = model.sample(batch)

codes = model.encode(counts, batch)[0].numpy()
for name, features in (("log counts", counts.log1p()), ("codes", codes)):
    clusters = KMeans(4, n_init=10, random_state=0).fit_predict(features)
    print(f"k-means on {name}: ARI with the cell types {adjusted_rand_score(kind, clusters):.2f}")
for name in np.unique(batch):
    real, sampled = (matrix[batch == name].sum(1).mean() for matrix in (counts, rows))
    print(f"{name}: {real:.0f} counts a cell, and {sampled:.0f} in the samples")
