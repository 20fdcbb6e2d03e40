"""The same numbers, held in every way that users hold them."""

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch.utils.data import Dataset, Subset, TensorDataset

ROWS = 70


def numbers():
    random = np.random.default_rng(0)
    return random.integers([9, 2, 9, 99], size=(ROWS, 4)), random.integers(3, size=ROWS)


class Pairs(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


def memmap(x, dtype, folder):
    x.astype(dtype).tofile(path := folder / "rows")
    return np.memmap(path, dtype, "r", shape=x.shape)


def with_repeated_entries(x):
    half = torch.tensor(x / 2).to_sparse()
    entries = half.indices().repeat(1, 2), half.values().repeat(2)
    return torch.sparse_coo_tensor(*entries, x.shape, check_invariants=True)


# Each takes x, y and a folder, and gives the arguments x and y.
HOLDERS = {
    "float64": lambda x, y, _: (x.astype("f8"), y.astype("f8")),
    "half": lambda x, y, _: (x.astype("f2"), y.astype("u2")),
    "column-major": lambda x, y, _: (np.asfortranarray(x), y[:, None]),
    "reversed": lambda x, y, _: (x[::-1].copy()[::-1], y[::-1].copy()[::-1]),
    "objects": lambda x, y, _: (x.astype(object), np.ma.array(y)),
    "lists": lambda x, y, _: (x.tolist(), y.tolist()),
    "list of tensors": lambda x, y, _: (list(torch.tensor(x)), tuple(y)),
    "bfloat16": lambda x, y, _: (torch.tensor(x).bfloat16(), torch.tensor(y).char()),
    "frame": lambda x, y, _: (pd.DataFrame(x, columns=list("abcd")), pd.Series(y)),
    "mixed frame": lambda x, y, _: (
        pd.DataFrame(x).astype({0: "f4", 1: "bool", 2: "u1"}),
        pd.DataFrame({"y": y}),
    ),
    "nullable frame": lambda x, y, _: (
        pd.DataFrame(x).astype({0: "Int64", 1: "boolean", 2: "category", 3: "Sparse[int]"}),
        pd.Series(y).astype("category"),
    ),
    "sparse frame": lambda x, y, _: (pd.DataFrame(x).astype("Sparse[int]"), y),
    "DOK": lambda x, y, _: (sparse.dok_array(x), y),
    "CSR": lambda x, y, _: (sparse.csr_matrix(x), y),
    "CSC": lambda x, y, _: (sparse.csc_array(x.astype("f4")), y),
    "COO": lambda x, y, _: (sparse.coo_matrix(x.astype("u2")), y),
    "torch COO": lambda x, y, _: (with_repeated_entries(x), y),
    "torch CSR": lambda x, y, _: (torch.tensor(x).to_sparse_csr(), y),
    "torch hybrid": lambda x, y, _: (torch.tensor(x).to_sparse(1), y),
    "big-endian memmap": lambda x, y, folder: (memmap(x, ">f4", folder), y),
    "uint16 memmap": lambda x, y, folder: (memmap(x, "u2", folder), y),
    "TensorDataset": lambda x, y, _: (TensorDataset(torch.tensor(x), torch.tensor(y)), None),
    "Subset": lambda x, y, _: (
        Subset(TensorDataset(*(torch.tensor(a).flip(0) for a in (x, y))), range(len(x))[::-1]),
        None,
    ),
    "Dataset": lambda x, y, _: (Subset(Pairs(x, y.tolist()), range(len(x))), None),
}
