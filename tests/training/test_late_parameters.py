"""A parameter that starts to learn late gets Adam's bias correction from its own first step."""

import pytest
import torch
from stand_ins import gpu  # noqa: F401
from torch import nn
from zoo import assert_same_weights, make

import lvae_fast as lv


class Gated(nn.Module):
    """Its second layer gets no gradient until it is opened."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.is_open = nn.Linear(6, 5), nn.Linear(5, 5), False

    def forward(self, z):
        return self.second(self.first(z)) if self.is_open else self.first(z)


def reshape(model):
    model.decoder[2], model.decoder[4].weight = nn.Linear(9, 4), nn.Linear(4, 5).weight


CHANGES = {
    "thawed": lambda model: model.encoder.requires_grad_(True),
    "bias thawed": lambda model: model.encoder[2].bias.requires_grad_(True),
    "added": lambda model: model.decoder.append(nn.Linear(5, 5)),
    "reshaped": reshape,
    "paused": lambda model: model.decoder.requires_grad_(False),
}


def assert_equals_torch_adam(make_model, change, device, kind, **options):
    """torch's Adam counts each parameter's steps. Every parameter learns in the last three."""
    x, models = make("VAE").x, []
    for is_ours in (True, False):
        torch.manual_seed(0)
        models.append(model := make_model().to(device, torch.float64))
        model.set_statistics(x)
        model.encoder[2].requires_grad_(False)
        step, optimizers = lv.TrainStep(model, lr=0.01, **options), {}
        for i in range(9):
            torch.manual_seed(i)
            if i == 3:
                change(model)
                model.to(device, torch.float64)
            if i == 6:
                model.requires_grad_(True)
                step.load_state_dict(step.state_dict())
            if is_ours:
                step(x)
                assert step.path.kind == kind, step.path
                continue
            model.zero_grad()
            model(x, seed=torch.randint(2**62, ())).loss.backward()
            for group in model.parameter_groups(0.01):
                for p in group["params"]:
                    optimizers.setdefault(p, torch.optim.Adam([p], group["lr"])).step()
    assert_same_weights(*models, 1e-7)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["recorded", "eager"])
def test_a_changed_model(device, change, kind):
    fast = kind == "recorded"
    assert_equals_torch_adam(lambda: lv.VAE(5, 6, 9), CHANGES[change], device, kind, fast=fast)


@pytest.mark.parametrize("kind", ["captured", "eager"])
def test_a_layer_that_is_used_late(gpu, kind):
    def open_gate(model):
        model.decoder.is_open = True

    options = {"capture": kind == "captured"}
    assert_equals_torch_adam(lambda: lv.VAE(5, 6, decoder=Gated()), open_gate, gpu, kind, **options)


@pytest.mark.parametrize("resumes", [False, True])
def test_in_fit_a_late_parameters_first_step_is_lr(device, tmp_path, resumes):
    def callback(epoch, _):
        late.requires_grad_(epoch == 19)
        return resumes and epoch == 19

    specimen = make("VAE")
    late = specimen.model.to(device, torch.float64).decoder[4].bias.requires_grad_(False)
    before = late.clone()
    options = {"epochs": 21, "batch_size": 64, "decay": 0, "callback": callback}
    for _ in range(1 + resumes):
        specimen.fit(**options, checkpoint=tmp_path / "run" if resumes else None)
    torch.testing.assert_close(
        (late - before).abs(), torch.full_like(late, 1e-3), rtol=1e-4, atol=0
    )


def test_a_state_without_counts_takes_every_parameter_to_have_all_the_steps():
    model, x, *_ = make("VAE")
    model.set_statistics(x)
    step = lv.TrainStep(model)
    step(x), step(x)
    state = step.state_dict()
    counts = state.pop("counts")
    step.load_state_dict(state)
    assert step.state_dict()["counts"] == counts and set(counts.values()) == {2}
