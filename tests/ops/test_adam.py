import pytest
import torch
from agreement import DTYPES

from lvae_fast.ops.adam import Update, adam, schedule_row
from lvae_fast.reference.common import precision


@pytest.mark.parametrize("dtype", DTYPES)
def test_equals_torch_adam(device, dtype):
    ours = [
        torch.randn(shape).to(device, dtype) for shape in [(), (1,), (17,), (33, 65), *[(3,)] * 50]
    ]
    ours.append(torch.randn(5, 7).to(device, dtype).T)
    theirs = [p.to(precision(p), copy=True) for p in ours]
    optimizer = torch.optim.Adam([{"params": theirs[:2], "lr": 0.1}, {"params": theirs[2:]}], 0.01)
    moments = [p.new_zeros(2, *p.shape) for p in theirs]
    for step in range(1, 6):
        # Every other tensor starts two steps late, and has its own row of the schedule.
        rows = [schedule_row(step, 0.01), schedule_row(max(step - 2, 1), 0.01)]
        updates, versions = [], [p._version for p in ours]
        for i in range(0, len(ours), 1 if step > 2 else 2):
            grad = torch.randn_like(ours[i])
            updates.append(Update(ours[i], grad, *moments[i], 10 if i < 2 else 1, row=i % 2))
            theirs[i].grad = grad.to(theirs[i])
        adam(updates, torch.tensor(rows, dtype=torch.float64, device=device))
        assert ours[0]._version > versions[0] and (ours[1]._version > versions[1]) == (step > 2)
        optimizer.step()
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_moments_never_turn_denormal(cpu):
    parameter, (first, second) = torch.ones(40), torch.tensor([1e-20, 1e-35])[:, None].repeat(1, 40)
    grad = torch.tensor([0.0, 1e-20]).repeat(20)
    schedule = torch.tensor([1e-3, 1], dtype=torch.float64)
    for _ in range(8000):
        adam([Update(parameter, grad, first, second, 1)], schedule)
    assert not first.any() and not second.any()
    assert torch.tensor(1e-38) / 10 > 0, "the floating-point mode must be left alone"


@pytest.mark.parametrize("row", [-1, 2])
def test_a_row_outside_the_schedule_is_refused(device, row):
    update = Update(*torch.ones(4, 3, device=device), rate=1.0, row=row)
    with pytest.raises(ValueError, match="schedule_rows"):
        adam([update], torch.ones(2, 2, dtype=torch.float64, device=device))
