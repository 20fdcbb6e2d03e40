"""Figures of a trained model. They need matplotlib, which the `plot` extra installs.

Each function returns a `Figure` that pyplot does not own: save it, or show it in a notebook. With
`into=`, a figure or subfigure of yours is drawn into instead.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from .models import CVAE, VAE, GuidedVAE
from .models.batch import on_device
from .models.core import Autoencoder
from .ops import checks

_MOST_POINTS = 3000


def _figure(into: Any, width: float, height: float) -> Any:
    return Figure((width, height), layout="compressed") if into is None else into


def _array(values: Any) -> np.ndarray:
    return checks.data("the data", values).detach().cpu().double().numpy()


def training_curves(history: Mapping[str, Sequence[float]], *, into: Any = None) -> Figure:
    """A panel for each metric of `fit`'s history, with its validation twin."""
    names = [
        n for n in history if not n.startswith("val_") and (n != "beta" or len(set(history[n])) > 1)
    ]
    figure = _figure(into, 2.8 * len(names), 2.6)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            if key in history:
                axes.plot(history[key], label=label, marker="." if len(history[key]) < 20 else "")
        axes.set(title=name, xlabel="epoch")
        axes.locator_params("x", integer=True)
    if "val_loss" in history:
        figure.axes[0].legend()
    return figure


def points(
    x: Any, color: Any = None, labels: Sequence[str] = ("x[0]", "x[1]"), *, into: Any = None
) -> Figure:
    """The first two columns of `x`, coloured by a class or a real value."""
    figure, x = _figure(into, 4, 3.6), _array(x)
    axes, shown = figure.subplots(), np.random.default_rng(0).permutation(len(x))[:_MOST_POINTS]
    x = np.pad(x.reshape(len(x), -1), ((0, 0), (0, 1)))[shown]
    style: dict[str, Any] = {}
    if color is not None:
        values = _array(color).reshape(len(color), -1)[shown, 0]
        style = {"c": values}
        if np.isin(values, range(10)).all():
            style |= {"cmap": "tab10", "vmin": -0.5, "vmax": 9.5}
    drawn = axes.scatter(x[:, 0], x[:, 1], s=6, alpha=0.6, linewidths=0, **style)
    if "cmap" in style:
        axes.legend(
            *drawn.legend_elements(num=None), loc="upper left", fontsize="small", handletextpad=0
        )
    elif style:
        figure.colorbar(drawn)
    axes.set(xlabel=labels[0], ylabel=labels[1])
    return figure


@torch.no_grad()
def latent_space(
    model: VAE | CVAE,
    x: Any,
    y: Any = None,
    coordinates: Sequence[int] | None = None,
    *,
    into: Any = None,
) -> Figure:
    """`mu` of each row, coloured by `y`, which for a CVAE is also the condition.

    By default it shows a GuidedVAE's first two coordinates, or else the two that vary most.
    """
    mu = (model.encode(x, y) if isinstance(model, CVAE) else model.encode(x))[0]
    if coordinates is None:
        ranked = (
            range(mu.shape[1])
            if isinstance(model, GuidedVAE)
            else mu.var(0).argsort(descending=True).tolist()
        )
        coordinates = sorted(ranked[:2])
    return points(mu[:, list(coordinates)], y, [*(f"mu[{i}]" for i in coordinates), ""], into=into)


def grid(
    rows: Sequence[Tensor],
    labels: Sequence[str],
    shape: Sequence[int] | None = None,
    *,
    into: Any = None,
) -> Figure:
    """A line of images for each batch in `rows`; for tables, a heat map of each batch.

    Flat rows are images of `shape`, or if that is None and they can be, square ones.
    """
    cells = np.stack([_array(row) for row in rows])
    side = math.isqrt(cells.shape[2])
    if shape is None and cells.ndim == 3 and side >= 8 and side**2 == cells.shape[2]:
        shape = (side, side)
    cells = cells if shape is None else cells.reshape(*cells.shape[:2], *shape)
    figure = _figure(into, 1.6 + 0.6 * cells.shape[1], 0.4 + 0.62 * len(cells))
    axes = figure.subplots()
    if cells.ndim == 3:  # a line for each row, with each feature in its own units
        picture = ((cells - cells.mean((0, 1))) / (cells.std((0, 1)) + 1e-30)).reshape(
            -1, cells.shape[2]
        )
        figure.colorbar(
            axes.imshow(picture, cmap="coolwarm", aspect="auto", vmin=-3, vmax=3),
            label="standardised",
        )
        axes.set(xlabel="feature")
        axes.locator_params("x", integer=True)
    else:
        cells = cells.reshape(*cells.shape[:2], -1, *cells.shape[-2:])
        cells = cells if cells.shape[2] == 3 else cells.mean(2, keepdims=True)
        low, high = np.quantile(cells, [0.002, 0.998])
        cells = np.clip((cells - low) / (high - low or 1), 0, 1)
        cells = np.pad(cells, [(0, 0)] * 3 + [(0, 1)] * 2, constant_values=1).transpose(
            0, 3, 1, 4, 2
        )
        picture = cells.reshape(cells.shape[0] * cells.shape[1], -1, cells.shape[4])
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set(xticks=[], frame_on=False)
    axes.set_yticks((np.arange(len(labels)) + 0.5) * len(picture) / len(labels) - 0.5, labels)
    axes.tick_params("y", length=0)
    return figure


def _shape(model: Autoencoder, x: Any = None) -> Sequence[int] | None:
    shapes = [model.data_shape] + ([] if x is None else [np.shape(x)[1:]])
    return next((shape for shape in shapes if len(shape) > 1), None)


def samples(
    model: VAE | CVAE, conditions: Any = None, n: int | None = None, *, into: Any = None
) -> Figure:
    """`n` samples for each condition, by default each class: 2-D points, or decoded means."""
    planar = model.data_dim <= 2
    n = n or (500 if planar else 10)
    if isinstance(model, CVAE):
        if conditions is None:
            counts: Sequence[int] = getattr(model.condition, "counts", ())
            if len(counts) != 1:
                raise ValueError("conditions is required unless the condition is one class")
            conditions = torch.arange(counts[0], device=model.anchor.device)
        conditions = on_device(model, "conditions", conditions)
        rows = [model.sample(c[None], n, noise=planar) for c in conditions]
        labels = [
            f"c = {c.tolist()}" if c.numel() < 4 else f"c[{i}]" for i, c in enumerate(conditions)
        ]
    else:
        rows, labels = [model.sample(n, noise=planar)], ["samples"]
    if planar:
        return points(
            torch.cat(rows), np.arange(len(rows)).repeat(n) if len(rows) > 1 else None, into=into
        )
    return grid(rows, labels, _shape(model), into=into)


@torch.no_grad()
def traversals(
    model: VAE,
    x: Any,
    coordinates: Sequence[int] | None = None,
    names: Sequence[str] | None = None,
    steps: int = 9,
    *,
    into: Any = None,
) -> Figure:
    """The first row of `x`, with one coordinate at a time moved across its range over all of `x`.

    By default these are a GuidedVAE's guided coordinates, or else the first eight.
    """
    mu = model.encode(x)[0]
    if coordinates is None:
        coordinates = range(
            len(model.guidance.slope) if isinstance(model, GuidedVAE) else min(mu.shape[1], 8)
        )
    rows = []
    for i in coordinates:
        low, high = np.quantile(_array(mu[:, i]), [0.03, 0.97]) if len(mu) >= 20 else (-2, 2)
        z = mu[:1].repeat(steps, 1)
        z[:, i] = torch.linspace(low, high, steps)
        rows.append(model.decode(z))
    return grid(rows, names or [f"z[{i}]" for i in coordinates], _shape(model, x), into=into)


def edits(
    model: GuidedVAE, x: Any, names: Sequence[str] | None = None, n: int = 10, *, into: Any = None
) -> Figure:
    """The first `n` rows of `x`, and under them each attribute set to each of its values."""
    x = on_device(model, "x", x[:n])
    rows, labels = [x], ["data"]
    for t, count in enumerate(model.n_classes):
        for value in range(count):
            rows.append(model.edit(x, t, value).reshape(x.shape))
            labels.append(
                f"{names[t] if names else f'y[{t}]'}: "
                f"{('no', 'yes')[value] if count == 2 else value}"
            )
    return grid(rows, labels, _shape(model, x), into=into)
