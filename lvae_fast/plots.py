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

from .data import Attributes, Labels, Schema
from .data.containers import container, is_pandas, take
from .data.grid import Grid
from .data.names import row_positions
from .data.reading import first_rows
from .models import CVAE, VAE, GuidedVAE
from .models.core import Autoencoder
from .ops import checks
from .ops.arrays import is_frame

_MOST_POINTS, _MOST_PANELS, _MOST_BARS = 3000, 24, 16


def _figure(into: Any, width: float, height: float) -> Any:
    return Figure((width, height), layout="compressed") if into is None else into


def _array(values: Any) -> np.ndarray:
    return checks.data("the data", values).detach().cpu().double().numpy()


def _seen(model: Autoencoder, x: Any, rows: int | None = None) -> Tensor:
    """The first rows of the user's data, or of the model's results, as the model sees them."""
    chunks, left = [], math.inf if rows is None else rows
    for data, _ in Schema(model.schema.x).open(x).chunks():
        chunks.append(data.x)
        if (left := left - len(data.x)) <= 0:
            break
    return torch.cat(chunks)[:rows]


def _colors(color: Any) -> tuple[np.ndarray, Sequence[Any] | None]:
    """The first column as real values or class indices, and in that case the classes."""
    color = container("color", color)
    color = color.iloc[:, 0] if is_frame(color) else color
    color = color if len(color.shape) == 1 else color.reshape(color.shape[0], -1)[:, 0]
    form = Labels.of(color)
    return _array(form.encode("color", color)).reshape(-1), form.columns[0].classes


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
    classes = None
    if color is not None:
        values, classes = _colors(color)
        is_numeric = all(isinstance(label, int | float) for label in classes or ())
        if classes is not None and (len(classes) <= 10 or not is_numeric):
            palette = 10 if len(classes) <= 10 else 20
            style = {
                "cmap": f"tab{palette}",
                "vmin": -0.5,
                "vmax": max(palette, len(classes)) - 0.5,
            }
        elif classes is not None:
            values = np.take(classes, values.astype(int))
        style["c"] = values[shown]
    drawn = axes.scatter(x[:, 0], x[:, 1], s=6, alpha=0.6, linewidths=0, **style)
    if "cmap" in style:
        names = [str((classes or ())[int(index)]) for index in np.unique(style["c"])]
        markers = drawn.legend_elements(num=None)[0]
        axes.legend(markers, names, loc="upper left", fontsize="small", handletextpad=0)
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
    if (
        is_pandas(x)
        and is_pandas(y)
        and (order := row_positions("y", y.index, "x", x.index)) is not None
    ):
        y = take(y, order)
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


def columns(
    real: Any, sampled: Any, names: Sequence[Any] | None = None, *, into: Any = None
) -> Figure:
    """A panel for each column of two frames, by default the first 24: their shares side by side."""
    import pandas

    frames = [pandas.DataFrame(container(*pair)) for pair in (("real", real), ("sampled", sampled))]
    if names is None:
        names = [name for name in frames[1] if name in frames[0]][:_MOST_PANELS]
    if not len(names):
        raise ValueError("real and sampled have no column in common")
    across = min(len(names), 4)
    down = math.ceil(len(names) / across)
    figure = _figure(into, 3.2 * across, 2.4 * down)
    for place, name in enumerate(names):
        axes = figure.add_subplot(down, across, place + 1)
        _draw_column(axes, [frame[name] for frame in frames])
        axes.set_title(str(name), parse_math=False)
    figure.axes[0].legend(["real", "sampled"])
    return figure


def _draw_column(axes: Any, both: list[Any]) -> None:
    """A histogram of numbers or times, or the shares of the most frequent values."""
    import pandas

    given = [series.dropna() for series in both]
    grid = Grid.of(given[0]) if len(given[0]) else None
    if grid is not None and given[0].nunique() > _MOST_BARS:
        numbers = [grid.numbers(values) for values in given]
        # The outermost bins take the tails, which could otherwise squeeze all else into one.
        low, high = np.quantile(numbers[0], [0.005, 0.995])
        width = (high - low) / 30 or 1
        width, low = (math.ceil(width), round(low) - 0.5) if grid.step else (width, low)
        edges = low + width * np.arange(max(math.ceil((high - low) / width), 1) + 1)
        weights = [
            np.full(len(own), 1 / len(series)) for own, series in zip(numbers, both, strict=True)
        ]
        axes.hist([own.clip(edges[0], edges[-1]) for own in numbers], edges, weights=weights)
        ticks = np.linspace(edges[0], edges[-1], 4)
        ticks = ticks.round() if grid.step else ticks
        labels = [
            f"{v:.4g}" if isinstance(v, float) else str(v)
            for v in pandas.Series(grid.values(ticks))
        ]
        axes.set_xticks(
            ticks, [label.removesuffix(" 00:00:00") for label in labels], rotation=20, ha="right"
        )
        if missing := [f"{s.isna().mean():.0%}" for s in both if any(t.hasnans for t in both)]:
            axes.set_xlabel(f"missing: {' and '.join(missing)}")
        return
    counts = [s.astype(object).fillna("(missing)").value_counts(normalize=True) for s in both]
    shares = pandas.concat(counts, axis=1).fillna(0).iloc[:_MOST_BARS]
    if grid is not None:
        shares = shares.iloc[np.argsort(grid.numbers(shares.index.to_series()))]
    for side, offset in enumerate((-0.2, 0.2)):
        axes.bar(np.arange(len(shares)) + offset, shares.iloc[:, side], 0.4)
    labels = [str(value)[:16] for value in shares.index]
    axes.set_xticks(range(len(shares)), labels, rotation=45, ha="right", size=7, parse_math=False)


def _shape(model: Autoencoder, x: Any = None) -> Sequence[int] | None:
    shapes = [model.data_shape] + ([] if x is None else [_seen(model, x, 1).shape[1:]])
    return next((shape for shape in shapes if len(shape) > 1), None)


def _title(c: Any, position: int) -> str:
    """For one condition, which has a batch axis."""
    values = (c.to_numpy() if is_pandas(c) else c).reshape(-1).tolist()
    return f"c[{position}]" if len(values) > 3 else f"c = {', '.join(map(str, values))}"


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
            form = model.schema.y
            conditions = form.columns[0].classes if isinstance(form, Labels) else range(counts[0])
        conditions = container("conditions", conditions)
        each = [take(conditions, slice(i, i + 1)) for i in range(conditions.shape[0])]
        rows = [model.sample(c, n, noise=planar) for c in each]
        labels = [_title(c, i) for i, c in enumerate(each)]
    else:
        rows, labels = [model.sample(n, noise=planar)], ["samples"]
    rows = [_seen(model, row) for row in rows]
    if planar:
        color = np.repeat(labels, n) if len(rows) > 1 else None
        return points(torch.cat(rows), color, into=into)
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
        rows.append(_seen(model, model.decode(z)))
    return grid(rows, names or [f"z[{i}]" for i in coordinates], _shape(model, x), into=into)


def edits(
    model: GuidedVAE, x: Any, names: Sequence[str] | None = None, n: int = 10, *, into: Any = None
) -> Figure:
    """The first `n` rows of `x`, and under them each attribute set to each of its values."""
    x, form = first_rows(x, n), model.schema.y
    rows, labels = [_seen(model, x)], ["data"]
    attributes = (form and form.names) or range(len(model.n_classes))
    for t, (attribute, count) in enumerate(zip(attributes, model.n_classes, strict=True)):
        title = names[t] if names else f"y[{t}]" if isinstance(attribute, int) else attribute
        for value in form.examples(t) if isinstance(form, Attributes) else range(count):
            rows.append(_seen(model, model.edit(x, attribute, value)).reshape(rows[0].shape))
            is_flag = count == 2 and value in (-1, 0, 1)
            labels.append(f"{title}: {('no', 'yes')[value == 1] if is_flag else value}")
    return grid(rows, labels, _shape(model, x), into=into)
