"""Plots with matplotlib. Each function draws on `ax=` or a new figure, and returns the axes."""

import importlib
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np

from jaxkf.core.gaussian import Gaussian
from jaxkf.data.arrays import as_array
from jaxkf.data.labels import Labels, position_of
from jaxkf.data.series import read_members
from jaxkf.data.time_axis import is_time
from jaxkf.estimation.result import FitResult
from jaxkf.mixture.frames import Frames
from jaxkf.mixture.loop import EMResult
from jaxkf.motion.skill import Path


def _new(*grid: int, **options: Any) -> Any:
    pyplot = importlib.import_module("matplotlib.pyplot")
    return pyplot.subplots(*grid, layout="constrained", **options)[1]


def _panels(ax: Any, rows: int, columns: int, **options: Any) -> tuple[Any, list[Any]]:
    """The axes to return, and a list with one for each panel. A single given `ax` is divided."""
    if ax is None:
        ax = _new(rows, columns, figsize=(8, 0.6 + 2.2 * rows), **options)
    panels = list(np.ravel(ax))
    if len(panels) == 1 < rows * columns:
        panels[0].set_axis_off()
        corners = ((j / columns, 1 - (i + 0.86) / rows) for i, j in np.ndindex(rows, columns))
        panels = [panels[0].inset_axes([*at, 0.84 / columns, 0.72 / rows]) for at in corners]
    if len(panels) != rows * columns:
        raise ValueError(f"ax must be one Axes or {rows * columns} of them; got {len(panels)}.")
    return ax, panels


def _times(index: Any, steps: int, first: int = 0) -> Any:
    """The positions on the time axis: an index as matplotlib takes it, or else row numbers."""
    if index is None:
        return first + np.arange(steps)
    return index.to_timestamp() if hasattr(index, "to_timestamp") else index


def _labels_of(path: Any) -> Labels:
    return getattr(path, "labels", Labels(None, getattr(path, "columns", None)))


def _chosen(array: Any, labels: Labels, series: Any, column: Any) -> tuple[Any, int]:
    """The positions that `series=` and `column=` choose in (T, m) or (B, T, m)."""
    shape = np.shape(array)
    column = 0 if column is None else position_of(column, labels.columns, shape[-1], "column")
    if len(shape) < 3:
        return None, column
    if series is None:
        raise ValueError(f"There are {shape[0]} series. Choose one with series=, a name or number.")
    return position_of(series, labels.series, shape[0], "series"), column


def _one(array: Any, series: int | None, column: int) -> np.ndarray:
    """One column of one series."""
    return np.asarray(array if series is None else array[series])[:, column]


def states(
    found: Gaussian,
    column: Any = None,
    *,
    times: Any = None,
    series: Any = None,
    level: float = 0.95,
    ax: Any = None,
    **style: Any,
) -> Any:
    """Draw one column of a Gaussian path over time, with its band.

    Args:
        found: a result with `mean` (T, n) and `cov`, such as that of a filter or a smoother.
        column: the name or the number of the column to draw; by default the first.
        times: the time axis (T,); by default the result's own, or else the row numbers.
        series: the name or the number of the series to draw, if there are several.
        level: the probability inside the band.
        ax: the axes to draw on; by default a new figure.
        **style: options for the line, such as `label=` or `color=`.

    Returns:
        The axes.

    >>> import numpy as np, jaxkf as kf
    >>> path = kf.Gaussian(np.arange(5.0)[:, None], np.ones((5, 1, 1)))
    >>> ax = kf.plot.states(path, label="level")
    """
    labels = _labels_of(found)
    series, column = _chosen(found.mean, labels, series, column)
    mean, low, high = (_one(a, series, column) for a in (found.mean, *found.interval(level)))
    ax = _new() if ax is None else ax
    times = getattr(found, "times", labels.index_of(series)) if times is None else times
    times = _times(times, len(mean))
    # A diffuse state has no value to draw.
    mean, low, high = np.where(np.isfinite(high), [mean, low, high], np.nan)[:, : len(times)]
    (line,) = ax.plot(times, mean, **style)
    ax.fill_between(times, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    return ax


def _history(z: Any, ahead: Gaussian, series: int | None, column: int) -> tuple[Any, np.ndarray]:
    """The index and the values in z of the series and column that the forecast is drawn for."""
    labels = _labels_of(ahead)

    def place(position: int, names: Any, own: Any, among: int, argument: str) -> int:
        """Map a position in the forecast to the position in z, by name if both have names."""
        if names is None or own is None:
            return position_of(position, None, among, argument)
        if names[position] not in own:
            raise ValueError(f"z has no {argument} {names[position]!r}; it has {list(own[:10])}.")
        return own.index(names[position])

    listed = isinstance(z, list | tuple) and np.ndim(z[0]) > 0
    if series is not None and (listed or isinstance(z, Mapping) or getattr(z, "ndim", 0) == 3):
        members, own = read_members(z, "Series")
        at = place(series, labels.series, own.series, len(members), "series")
        past, own = members[at], Labels(own.index_of(at), own.columns)
    else:
        past, own = as_array(z, "z"), Labels.of(z)
        past = np.reshape(past, (len(past), -1))
        several = past.shape[1] > 1 or bool({*(own.columns or ())} & {*(labels.series or ())})
        if series is not None and ahead.mean.shape[-1] == 1 and several:
            at = place(series, labels.series, own.columns, past.shape[1], "series")
            past, own = past[:, at], Labels(own.index)
    past = np.reshape(past, (len(past), -1))
    width = past.shape[1]
    at = 0 if width == 1 else place(column, labels.columns, own.columns, width, "column")
    return own.index, past[:, at]


def forecast(
    ahead: Gaussian,
    z: Any = None,
    column: Any = None,
    *,
    series: Any = None,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """Draw a forecast with its band, after the measurements if they are given.

    Args:
        ahead: the result of `FitResult.forecast` or of `kf.forecast`.
        z: all the data that were fitted, or just those of the chosen series and column.
        column: the name or the number of the column to draw; by default the first.
        series: the name or the number of the series to draw, if there are several.
        level: the probability inside the band.
        ax: the axes to draw on; by default a new figure.

    Returns:
        The axes.

    >>> import jaxkf as kf
    >>> result = kf.fit(kf.models.local_level(), kf.datasets.nile())
    >>> ax = kf.plot.forecast(result.forecast(20), kf.datasets.nile())
    """
    labels = _labels_of(ahead)
    at, within = _chosen(ahead.mean, labels, series, column)
    ax, times = _new() if ax is None else ax, labels.index_of(at)
    if z is not None:
        index, past = _history(z, ahead, at, within)
        if not is_time(index) or times is None:
            index, times = None, _times(None, ahead.mean.shape[-2], len(past))
        ax.plot(_times(index, len(past)), past, color="0.4", linewidth=1, label="measured")
    label = f"forecast, {level:.0%}"
    states(ahead, column, times=times, series=series, level=level, ax=ax, label=label)
    ax.legend()
    return ax


def components(result: FitResult, column: Any = None, *, series: Any = None, ax: Any = None) -> Any:
    """Draw each term of a fitted sum of `kf.models`, in a panel of its own.

    Args:
        result: the fit.
        column: the name or the number of the column to draw; by default the first.
        series: the name or the number of the series to draw, if there are several.
        ax: one axes for each term, or a single one to divide; by default a new figure.

    Returns:
        The axes.

    >>> import jaxkf as kf
    >>> result = kf.fit(kf.models.local_level(), kf.datasets.nile())
    >>> kf.plot.components(result).get_ylabel()
    'level'
    """
    parts = result.components()
    ax, panels = _panels(ax, len(parts), 1, sharex=True)
    for panel, (name, path) in zip(panels, parts.items(), strict=True):
        states(path, column, series=series, ax=panel, linewidth=1).set_ylabel(name)
    return ax


def diagnostics(
    result: FitResult, column: Any = None, *, series: Any = None, lags: int = 20, ax: Any = None
) -> Any:
    """Draw the residuals over time, their histogram, their quantiles and their autocorrelation.

    Args:
        result: the fit.
        column: the name or the number of the column to draw; by default the first.
        series: the name or the number of the series to draw, if there are several.
        lags: the longest lag of the autocorrelation.
        ax: four axes, or a single one to divide; by default a new figure.

    Returns:
        The axes that were given, or else an array (2, 2) of new ones.

    >>> import jaxkf as kf
    >>> result = kf.fit(kf.models.local_level(), kf.datasets.nile())
    >>> kf.plot.diagnostics(result).shape
    (2, 2)
    """
    series, column = _chosen(residuals := result.residuals, result._labels, series, column)
    e = _one(residuals, series, column)
    ax, (over_time, histogram, quantiles, by_lag) = _panels(ax, 2, 2)
    times = _times(result._labels.index_of(series), len(e))
    seen, normal = np.sort(e[np.isfinite(e)]), NormalDist()
    over_time.plot(times, e[: len(times)], linewidth=0.7)
    over_time.set_title("Residuals")
    over_time.tick_params(axis="x", labelrotation=30)
    histogram.hist(seen, bins="auto", density=True, color="0.75")
    histogram.plot(x := np.linspace(-4, 4, 101), list(map(normal.pdf, x)))
    histogram.set_title("Histogram")
    expected = list(map(normal.inv_cdf, (np.arange(len(seen)) + 0.5) / len(seen)))
    quantiles.plot(expected, seen, ".", markersize=3)
    quantiles.axline((0, 0), slope=1, color="0.4", linewidth=1)
    quantiles.set(title="Quantiles", xlabel="normal")
    d, shifts = np.nan_to_num(e - seen.mean()), range(1, min(lags, len(e) - 1) + 1)
    by_lag.bar(shifts, [d[k:] @ d[:-k] / (d @ d) for k in shifts], width=0.4)
    by_lag.axhspan(*np.array([-1.96, 1.96]) / len(seen) ** 0.5, color="0.88", zorder=0)
    by_lag.set(title="Autocorrelation", xlabel="lag")
    by_lag.locator_params(axis="x", integer=True)
    return ax


def convergence(result: EMResult, *, ax: Any = None) -> Any:
    """Draw the log-likelihood after each iteration of EM, with a line for each fit of a batch.

    Args:
        result: the result of `kf.em`.
        ax: the axes to draw on; by default a new figure.

    Returns:
        The axes.

    >>> import numpy as np, jaxkf as kf
    >>> X = np.random.default_rng(0).normal(size=(50, 2))
    >>> ax = kf.plot.convergence(kf.em(kf.GMM([1.0], [[1.0, 1.0]], [np.eye(2)]), X))
    """
    ax = _new() if ax is None else ax
    histories, counts = np.atleast_2d(result.history), np.ravel(result.iterations)
    for history, count in zip(histories, counts, strict=True):
        ax.plot(1 + np.arange(count), history[:count], marker=".")
    ax.set(xlabel="iteration", ylabel="log-likelihood")
    ax.locator_params(axis="x", integer=True)
    return ax


def _ellipse(mean: np.ndarray, cov: np.ndarray, level: float) -> np.ndarray:
    """The outline (2, points) of the region that holds this share of a Gaussian in the plane."""
    variances, axes = np.linalg.eigh(cov)
    angles = np.linspace(0, 2 * np.pi, 80)
    radii = np.sqrt(-2 * np.log1p(-level) * variances.clip(0))
    return mean[:, None] + axes * radii @ [np.cos(angles), np.sin(angles)]


def mixture(
    model: Any,
    X: Any = None,
    columns: tuple[int, int] = (0, 1),
    *,
    frame: int | None = None,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """Draw each component of a mixture as an ellipse, darker for more weight.

    Args:
        model: a `GMM`, or a mixture with frames. For the view from the world, `adapt` it first.
        X: samples to draw underneath, (N, D), or (N, P, D) for a mixture with frames.
        columns: the two columns to draw.
        frame: for a mixture with frames, the number of the frame to view it from.
        level: the probability inside each ellipse.
        ax: the axes to draw on; by default a new figure.

    Returns:
        The axes.

    >>> import numpy as np, jaxkf as kf
    >>> ax = kf.plot.mixture(kf.GMM([0.3, 0.7], [[0.0, 0.0], [3.0, 1.0]], [np.eye(2)] * 2))
    """
    framed = len(model.sample_shape) == 2
    if model.n_features or model.weights.ndim != 1 or framed != (frame is not None):
        raise ValueError("This takes one GMM, or a mixture with frames and the number of a frame=.")
    view = lambda a: np.asarray(a)[:, frame] if framed else np.asarray(a)  # noqa: E731
    ax, kept, weights = _new() if ax is None else ax, list(columns), np.asarray(model.weights)
    if X is not None:
        ax.plot(*view(as_array(X, "X"))[:, kept].T, ".", color="0.5", markersize=2, zorder=0)
    shares = weights / weights.max()
    for share, mean, cov in zip(shares, view(model.means), view(model.covs), strict=True):
        ax.fill(*_ellipse(mean[kept], cov[np.ix_(kept, kept)], level), alpha=0.4 * share)
    return ax


def demonstrations(
    demos: Any,
    frames: Any = None,
    path: Gaussian | None = None,
    *,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """Draw demonstrations in grey, with frames and a reproduced path, in the plane or in space.

    Args:
        demos: a list or dict of arrays (T, D). Their first two or three columns are drawn.
        frames: one `Frames` or a list, drawn with their axes in red, green and blue. Moving frames
            are drawn at their first step.
        path: a reproduced `Path`. In the plane it is drawn with its region at each step.
        level: the probability inside those regions.
        ax: the axes to draw on; by default a new figure.

    Returns:
        The axes.

    >>> import jaxkf as kf
    >>> ax = kf.plot.demonstrations(*kf.datasets.simulated_reaches())
    """
    demos = list(map(np.asarray, read_members(demos, "Demonstration")[0]))
    lines = demos + ([] if path is None else [np.asarray(path.mean)])
    d = min(lines[0].shape[1], 2 if getattr(ax, "name", "3d") != "3d" else 3)
    if d < 2:
        raise ValueError("A path with one column is drawn against time, by kf.plot.states.")
    ax = _new(subplot_kw={"projection": "3d"} if d == 3 else {}) if ax is None else ax
    for i, demo in enumerate(demos):
        ax.plot(*demo.T[:d], color="0.7", linewidth=1, label="demonstrations" if i == 0 else None)
    if path is not None:
        for mean, cov in zip(lines[-1], np.asarray(path.cov), strict=True) if d == 2 else ():
            ax.fill(*_ellipse(mean[:2], cov[:2, :2], level), color="#dbe9f6", linewidth=0, zorder=0)
        ax.plot(*lines[-1].T[:d], color="C0", linewidth=2.5, label="reproduced")
    size = 0.1 * np.ptp(np.concatenate([line[:, :d] for line in lines]), axis=0).max()
    for each in [frames] if isinstance(frames, Frames) else frames or []:
        A, b = np.asarray(each.A), np.asarray(each.b)
        A, b = A[0] if A.ndim == 4 else A, b[0] if b.ndim == 3 else b
        for axes, origin in zip(A, b, strict=True):
            for axis, color in zip(axes.T, ("C3", "C2", "C9"), strict=False):
                ends = np.array([origin, origin + size * axis / np.linalg.norm(axis)])
                ax.plot(*ends.T[:d], color=color, linewidth=2, zorder=3)
    ax.set_aspect("equal")
    ax.legend()
    return ax


def relevance(path: Path, *, names: Any = None, ax: Any = None) -> Any:
    """Draw each frame's share in a reproduced path, over time.

    Args:
        path: the result of `Skill.reproduce`.
        names: a name for each frame, for the legend.
        ax: the axes to draw on; by default a new figure.

    Returns:
        The axes.

    >>> import jaxkf as kf
    >>> demos, frames = kf.datasets.simulated_reaches(count=1)
    >>> path = kf.learn(demos, frames).reproduce(frames[0])
    >>> ax = kf.plot.relevance(path, names=["start", "goal"])
    """
    ax, shares = _new() if ax is None else ax, np.asarray(path.relevance).T
    names = [f"frame {i}" for i in range(len(shares))] if names is None else names
    ax.stackplot(np.asarray(path.times), shares, labels=names, alpha=0.7)
    ax.set(xlabel="time", ylabel="relevance")
    ax.margins(0)
    ax.legend()
    return ax
