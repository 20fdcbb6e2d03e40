import pytest
import torch
from agreement import DTYPES, guidance_inputs

import lvae_fast as lv


@pytest.mark.parametrize("ops", [lv.ops, lv.reference])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 37, 200])
def test_sums_and_counts_each_class(device, ops, dtype, rows):
    y, (mu, *_) = guidance_inputs(rows, 6, [2, 3], [], dtype)
    y[:, 0] = 2 * y[:, 0] - 1
    mu[0, 1] = torch.nan
    before = torch.rand(2, 3, 3, dtype=torch.float64)
    expected = 0.5 * before
    for coordinate, (t, labels) in enumerate([(0, [-1, 1]), (1, [0, 1, 2]), (1, [0, 1, 2])]):
        for k, label in enumerate(labels):
            values = mu[y[:, t] == label, coordinate].double()
            expected[:, k, coordinate] += torch.stack([values.nansum(), values.isfinite().sum()])
    found = ops.class_sums(mu.to(device), y.to(device), before.to(device), [2, 3], 0.5)
    # A GPU sums one batch in the precision of its arithmetic.
    is_single = lv.ops.native.is_gpu(found) and dtype is not torch.float64
    tolerance = 1e-5 if is_single else 1e-7
    torch.testing.assert_close(found.cpu(), expected, rtol=tolerance, atol=tolerance)
