"""On the CPU, a narrow model's step takes each thread's rows through one phase."""

import pytest
import torch
from zoo import BUILT_IN, assert_same_weights, make

import lvae_fast as lv
from lvae_fast.ops.program import Program


@pytest.fixture
def steps(monkeypatch):
    """The description of each program that is made."""

    def noted(self, *arguments, **options):
        make_program(self, *arguments, **options)
        found.append(self.describe())

    found, make_program = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", noted)
    return found


def trained(name, dtype, **options):
    """On batches of 243 and 67 rows, whose last units are short."""
    specimen = make(name)

    def longer(value):
        if not hasattr(value, "shape"):
            return value
        rows = [row % len(value) for row in range(310)]
        return value.iloc[rows] if hasattr(value, "iloc") else value[rows]

    own = {key: longer(value) for key, value in specimen.options.items()}
    specimen = specimen._replace(x=longer(specimen.x), y=longer(specimen.y), options=own)
    specimen.model.to(dtype)
    history = specimen.fit(batch_size=243, epochs=2, **options)
    return specimen.model, dict(history)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_model_gets_the_eager_weights(cpu, threads, steps, name):
    threads(3)
    model, history = trained(name, torch.float64)
    assert len(steps) == 2 and all(any(each[0] == "rows" for each in step) for step in steps)
    expected_model, expected = trained(name, torch.float64, fast=False)
    torch.testing.assert_close(history, expected, rtol=1e-9, atol=1e-9)
    assert_same_weights(model, expected_model, 1e-9)


@pytest.mark.parametrize("name", BUILT_IN)
def test_no_bit_depends_on_the_number_of_threads(cpu, threads, name):
    runs = []
    for count in (1, 3, 16):
        threads(count)
        runs.append(trained(name, torch.float32))
    for model, history in runs[1:]:
        assert history == runs[0][1]
        assert_same_weights(model, runs[0][0])


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli", "negative_binomial"])
@pytest.mark.parametrize("attributes", [0, 3, 10])
def test_only_small_kernels_are_left_outside_the_two_phases(cpu, steps, likelihood, attributes):
    """Those stay on the calling thread, so the threads meet after each phase, and after Adam."""
    x, y = torch.rand(128, 64).round(), torch.rand(128, max(attributes, 1)) < 0.5
    kind = lv.GuidedVAE if attributes else lv.CVAE
    lv.fit(kind(64, 16, attributes or 2, 128, likelihood), x, y, epochs=1, progress=False)
    outside = {names[0] for names in steps[0]} - {"rows", "columns"}
    scalars = {"pointwise", "sum", "soft_floor", "class_sums", "adam"}
    # The guidance's are what is left of its two kernels: adding up the units, and a scaling.
    assert outside <= scalars | {"guidance_loss_forward", "guidance_loss_backward"}
    (rows,) = (names for names in steps[0] if names[0] == "rows")
    assert rows.count("mlp_backward") == 2
    assert (
        rows.count("guidance_loss_forward")
        == rows.count("guidance_loss_backward")
        == bool(attributes)
    )


def test_autocast_leaves_a_recorded_step_as_it_is():
    model, history = trained("CVAE", torch.float32, autocast=torch.bfloat16)
    expected_model, expected = trained("CVAE", torch.float32)
    assert history == expected
    assert_same_weights(model, expected_model)
