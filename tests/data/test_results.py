"""A model from `for_data` gives its results in the form that its data had."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import lvae_fast as lv
from lvae_fast import plots
from lvae_fast.data import Images, Numbers, Schema
from lvae_fast.data.results import joined
from lvae_fast.models import method_call

RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.poisson(1, (20, 3))
pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")


def round_trip(form, x, is_draw=True):
    """Through the model's view of x and back, a few rows at a time, by a form that was saved."""
    schema = Schema.from_description(Schema(form).describe())
    source = schema.open(x)
    parts = (schema.x.decode(data.x.float(), is_draw, None) for data, _ in source.chunks(7))
    return schema.x.finished(joined(parts, source.rows), source.labels)


@pytest.mark.parametrize(
    "x",
    [
        COUNTS.astype("u2"),
        COUNTS > 0,
        COUNTS[:, 0].astype("f8"),
        torch.tensor(COUNTS).bfloat16(),
        torch.tensor(COUNTS).int(),
        torch.tensor(COUNTS).to_sparse(),
        pytest.param(None, id="torch CSR"),
        sparse.csr_matrix(COUNTS.astype("i4")),
        sparse.csc_array(COUNTS.astype("f4")),
        pd.Series(COUNTS[:, 0], range(100, 120), name="n"),
        pd.DataFrame(COUNTS, range(20, 0, -1), list("cab")).astype({"c": "Int32", "a": "f4"}),
    ],
    ids=lambda x: type(x).__name__,
)
def test_numbers_come_back_as_they_were(x):
    x = torch.tensor(COUNTS).float().to_sparse_csr() if x is None else x  # it warns when it is made
    found = round_trip(Numbers.of(x), x)
    assert type(found) is type(x)
    if isinstance(x, pd.DataFrame | pd.Series):
        assert found.equals(x) and getattr(found, "name", None) == getattr(x, "name", None)
    elif sparse.issparse(x):
        assert found.dtype == x.dtype and not (found != x).nnz
    else:
        torch.testing.assert_close(found, x, rtol=0, atol=0)


def test_draws_are_rounded_within_the_dtype_and_means_are_not():
    rows = torch.tensor([[-3.0, 1.6, 1e30]])
    for dtype, largest in (("u1", 255), ("i8", 2**63 - 2048)):
        form = Numbers.of(np.zeros((1, 3), dtype))
        assert form.decode(rows, True, None).tolist() == [[-3 * (dtype == "i8"), 2, largest]]
    means = Numbers.of(sparse.csr_array(COUNTS)).decode(rows, False, None)
    np.testing.assert_array_equal(means, rows.numpy(), strict=True)


PIXELS = RANDOM.integers(0, 256, (20, 3, 6, 5), "u1")
PIXELS[0, 0, 0, :2] = 0, 255


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        lambda x: x.transpose(0, 2, 3, 1),
        lambda x: torch.tensor(x).permute(0, 2, 3, 1),
        lambda x: x.astype("f4"),
        lambda x: x / 255,
        lambda x: torch.tensor(x) / 127.5 - 1,
        lambda x: x.astype("i2") * 16 - 1000,
    ],
)
def test_images_are_seen_channels_first_from_0_to_1_and_come_back(hold):
    form = Images.of(x := hold(PIXELS))
    torch.testing.assert_close(form.encode("x", x).float(), torch.tensor(PIXELS) / 255)
    torch.testing.assert_close(round_trip(form, x), x, rtol=1e-5, atol=1e-4)


def test_grey_images_and_masks_keep_their_layout():
    grey = PIXELS[:, 0]
    np.testing.assert_array_equal(round_trip(Images.of(grey), grey), grey, strict=True)
    last = PIXELS.transpose(0, 2, 3, 1)
    data = Schema(Images.of(last)).open(last, mask=last > 99).read()
    assert torch.equal(data.mask, torch.tensor(PIXELS > 99))


@pytest.mark.parametrize(
    ("x", "message"),
    [(PIXELS / 255, "made for pixels from 0 to 255"), (PIXELS.transpose(0, 2, 3, 1), "shape")],
)
def test_images_of_another_scale_or_layout_are_refused(x, message):
    with pytest.raises(ValueError, match=message):
        Images.of(PIXELS).encode("x", x)


def test_every_method_gives_a_frame_with_its_names_and_index(monkeypatch, tmp_path):
    monkeypatch.setattr(method_call, "_ELEMENTS", 1)
    monkeypatch.setattr(method_call, "_LEAST_ROWS", 7)
    index = pd.Index([f"p{i}" for i in range(20)])
    x = pd.DataFrame(RANDOM.normal(size=(20, 2)), index, ["b", "a"]).astype({"a": "f4"})
    y = pd.Series(["no", "yes"] * 10, index, name="ill")
    models = []
    for kind in (lv.CVAE, lv.GuidedVAE):
        lv.fit(model := kind.for_data(x, y, likelihood="gaussian"), x, y, epochs=1, progress=False)
        model.save(tmp_path / "model")
        models.append(lv.load(tmp_path / "model"))
    model, guided = models
    for result in (
        model.sample(y),
        model.transfer(x, y, "yes"),
        model.decode(model.encode(x, y)[0], y),
        guided.edit(x[["a", "b"]], "ill", "no"),
    ):
        assert result.dtypes.equals(x.dtypes) and result.index.equals(index)
    for result in (model.sample("no", 9), guided.sample(9)):
        assert result.dtypes.equals(x.dtypes) and result.index.equals(pd.RangeIndex(9))
    assert model.sample(y[:0]).dtypes.equals(x.dtypes)

    legend = plots.latent_space(model, x, y).axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["no", "yes"]
    assert len(plots.samples(model, n=5).axes[0].collections[0].get_offsets()) == 10
    ticks = plots.edits(guided, x).axes[0].get_yticklabels()
    assert [tick.get_text() for tick in ticks] == ["data", "ill: no", "ill: yes"]
    assert plots.traversals(guided, x).axes[0].images[0].get_array().shape == (9, 2)


def test_a_plain_model_still_gives_tensors():
    x = pd.DataFrame(COUNTS, columns=list("abc"))
    lv.fit(model := lv.VAE(3, 2), x, epochs=1, progress=False)
    assert isinstance(model.sample(2), torch.Tensor)


def test_pandas_is_not_needed(tmp_path):
    script = """
import sys; sys.modules["pandas"] = None
import numpy as np, lvae_fast as lv
x, y = np.random.rand(9, 2), np.array(["a", "b", None] * 3)
lv.fit(model := lv.CVAE.for_data(x, y), x, y, epochs=1, progress=False)
model.save("model")
assert lv.load("model").sample("b", 4).shape == (4, 2)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
