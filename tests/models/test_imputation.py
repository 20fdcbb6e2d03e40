"""`impute` gives the model's own conditional means, and changes nothing else."""

import numpy as np
import pandas as pd
import pytest
import torch
from frames import customers, every_dtype
from scipy import sparse
from zoo import BUILT_IN, make

import lvae_fast as lv


def test_a_linear_gaussian_model_gives_the_exact_conditional_mean(home):
    """The encoder is untrained, so only the importance weights can make this right."""
    model = lv.VAE(3, 2, hidden=()).to(home)
    weight = torch.tensor([[1.0, 0.0], [0.8, 0.6], [0.2, -1.0]], device=home)
    with torch.no_grad():
        model.decoder[0].weight.copy_(weight)
        model.decoder[0].bias.zero_()
        model.observation.excess_logvar.fill_(-1.5)
        covariance = weight @ weight.T + model.observation.logvar().exp().diag()
    x = torch.tensor([[1.0, torch.nan, -1.0], [-0.5, torch.nan, 0.3]], device=home)
    seen = [0, 2]
    expected = x[:, seen] @ covariance[seen][:, seen].inverse() @ covariance[seen, 1]
    found = model.impute(x, samples=4000)[:, 1]
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_model_fills_the_holes_alone(name):
    model, x, y, options = make(name)
    mask = (torch.rand(x.shape) < 0.7) & options.get("mask", True)
    c = [y] if isinstance(model, lv.CVAE) else []
    model.set_statistics(x, y, mask=mask, size_factor=options.get("size_factor"))

    def imputed(x, **more):
        seeded = {"samples": 20, "generator": torch.Generator().manual_seed(0)}
        return model.impute(x, *c, size_factor=options.get("size_factor"), **seeded, **more)

    filled = imputed(x, mask=mask)
    assert (
        filled.dtype == x.dtype and filled.isfinite().all() and torch.equal(filled[mask], x[mask])
    )
    assert torch.equal(imputed(x.masked_fill(~mask, 7), mask=mask), filled)
    if x.is_floating_point():
        assert torch.equal(imputed(x.masked_fill(~mask, torch.nan)), filled)


def test_a_table_is_filled_better_than_by_each_columns_own_statistics():
    x, y = customers(1000)
    holes = np.random.default_rng(0).random(x.shape) < 0.15
    holed = x.astype({"active": "boolean"}).mask(holes)
    model = lv.CVAE.for_data(holed, y, hidden=48)
    lv.fit(model, holed, y, epochs=30, progress=False)
    given = holed[holed.columns[::-1]].assign(other=np.nan)[:300]
    before = given.copy()
    filled = model.impute(given, y[:300], samples=64)
    pd.testing.assert_frame_equal(given, before)
    pd.testing.assert_frame_equal(filled.mask(given.isna()), given)
    assert filled.drop(columns="other").notna().all(axis=None) and filled.other.isna().all()
    error = (filled.seats - x.seats[:300])[given.seats.isna()]
    assert (error**2).mean() ** 0.5 < 0.45 * x.seats.std()
    assert (filled.plan == x.plan[:300])[given.plan.isna()].mean() > 0.85


def test_every_dtype_is_kept():
    x = every_dtype().drop(columns="sparse")
    model = lv.VAE.for_data(x, hidden=4)
    mask = pd.DataFrame(np.random.default_rng(0).random(x.shape) < 0.8, columns=x.columns)
    filled = model.impute(x, mask=mask[mask.columns[::-1]], samples=1)
    assert filled.dtypes.equals(x.dtypes) and filled.drop(columns="empty").notna().all(axis=None)
    for name in x:
        kept = mask[name] & x[name].notna()
        assert filled[name][kept].equals(x[name][kept])
    unknown = model.impute(
        x.assign(str=np.nan, days=np.nan, category=pd.Categorical([None] * len(x))), samples=1
    )
    assert set(unknown["str"]) | set(unknown["category"]) <= {"x", "y", ""}
    assert unknown["days"].dtype == x["days"].dtype


def test_each_container_comes_back():
    x = np.random.default_rng(0).poisson(2, (20, 3)).astype(np.float32)
    model, mask = lv.VAE(3, 2, 4, "poisson"), x != 2

    def imputed(x):
        return model.impute(x, mask=mask, samples=1, generator=torch.Generator().manual_seed(0))

    expected = imputed(x)
    assert expected.dtype == x.dtype and (expected[~mask] != 2).all()
    assert np.array_equal(imputed(x.astype(np.uint8)), expected.round().astype(np.uint8))
    assert np.array_equal(imputed(sparse.csc_array(x)).toarray(), expected)
    assert np.array_equal(imputed(torch.from_numpy(x).to_sparse()).to_dense(), expected)
    assert imputed(pd.DataFrame(x)).equals(pd.DataFrame(expected))
    with pytest.raises(TypeError, match="not DataLoader"):
        imputed(torch.utils.data.DataLoader(x))
