"""Run a fitted model over its data, for residuals, forecasts and components."""

import functools
from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array

from jaxkf.core import tuning
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.precision import compiled
from jaxkf.core.sharding import placed_like
from jaxkf.core.status import Status
from jaxkf.data.labels import Labels
from jaxkf.data.time_axis import pandas
from jaxkf.estimation import reduced
from jaxkf.estimation.nesting import Nesting
from jaxkf.estimation.task import Series, Task
from jaxkf.kalman.arma import Chandrasekhar
from jaxkf.kalman.filter import States, kalman_filter
from jaxkf.kalman.forecast import Forecast, forecast_from
from jaxkf.kalman.smoother import smooth


class Labelled(Gaussian):
    """A Gaussian for each step, with `mean` (..., steps, m) and `cov` (..., steps, m, m)."""

    labels: Labels = eqx.field(static=True)
    """The dates and the names of the data, which `to_frame` and the plots use."""
    status: Status
    """Whether the computation succeeded, for each series."""

    def to_frame(self, level: float = 0.95) -> Any:
        """Tabulate the path by the dates and names of the data. This needs pandas.

        Args:
            level: the probability inside the interval.

        Returns:
            A DataFrame with the columns mean, std, lower and upper. With several columns or series,
            its columns are (statistic, name). Series that came in a list or dict, each with an
            index of its own, have (series, time) for rows instead.
        """
        statistics = self.mean, self.std, *self.interval(level)
        frames = [_frame(np.asarray(array), self.labels) for array in statistics]
        frame = pandas().concat(frames, axis=1, keys=["mean", "std", "lower", "upper"])
        if frame.shape[1] > len(frames):
            return frame
        names = self.labels.columns or self.labels.series
        return frame.droplevel(1, axis=1).rename_axis(columns=names[0] if names else None)


def _frame(array: np.ndarray, labels: Labels) -> Any:
    """One statistic, (T, m) or (B, T, m), as a DataFrame."""
    pd = pandas()
    columns = pd.Index(labels.columns or range(array.shape[-1]))
    if array.ndim == 2:
        return pd.DataFrame(array, labels.index, columns)
    frames = [
        pd.DataFrame(rows if index is None else rows[: len(index)], index, columns)
        for rows, index in zip(array, map(labels.index_of, range(len(array))), strict=True)
    ]
    keys = range(len(frames)) if labels.listed or labels.series is None else list(labels.series)
    if isinstance(labels.index, tuple):
        return pd.concat(frames, keys=keys, names=["series"])
    wide = pd.concat(frames, axis=1, keys=keys)
    return wide.droplevel(-1, axis=1) if len(columns) == 1 else wide


class FittedForecast(Labelled):
    """Future measurements, noise included. The parameters are taken as known."""

    state: States
    """The distribution of the state at each of those steps."""


def _per_series[T](task: Task, values: Any, function: Callable[[Series], T]) -> T:
    """Call a function on each series, with the model of its own estimate."""
    return _per_estimate(task, values, lambda task, own: task.for_each_series(function, own))


def _per_estimate[T](task: Task, values: Any, function: Callable[[Task, Any], T]) -> T:
    """Call a function on the task and the values of each estimate, in groups that fit in memory."""
    values, most = paramax.unwrap(values), 0
    if task.data.mode == "each":
        models = eqx.filter_eval_shape(task.for_each_estimate, Task.model, values)
        most = task.series_in_memory(models)
    return task.for_each_estimate(function, values, most=most)


def _first_rows[T](tree: T, count: int) -> T:
    """Cut each series of a result short. A slice on the device would compile for each count."""
    is_status = lambda node: isinstance(node, Status)  # noqa: E731
    cut = lambda a: a if is_status(a) else placed_like(np.asarray(a)[:count], a)  # noqa: E731
    return jax.tree.map(cut, tree, is_leaf=is_status)


def _by_cheapest_way[T](
    run: Callable[[Task, Any], T], task: Task, values: Any, status_of: Callable[[T], Status]
) -> tuple[T, Nesting]:
    """Run a task by its spec's own recursion, and by the filter if it has none or that fails.

    The result may be that of a wider family, from which the `Nesting` takes the task's own.
    """
    wider, nesting = reduced.widened(task)
    if cheaper := reduced.by_recursion(wider):
        result = run(cheaper, nesting.wider_values(values))
        if np.all(status_of(result).ok):
            return result, nesting
    return run(task, values), Nesting()


def _on_padded_series[T](function: Callable[[Task, Any], T]) -> Callable[[Task, Any], T]:
    """Let a function that has a row for each step run in programs that many lengths share."""

    @functools.wraps(function)
    def call(task: Task, values: Any) -> T:
        if not reduced.is_paddable(task):
            return function(task, values)
        return _first_rows(function(reduced.padded(task), values), task.data.z.shape[1])

    return call


@_on_padded_series
def residuals(task: Task, values: Any) -> Array:
    """Each innovation over its standard deviation; NaN where it is missing or diffuse."""
    (standardized, _), _ = _by_cheapest_way(_residuals, task, values, itemgetter(1))
    return standardized


@compiled
def _residuals(task: Task, values: Any) -> tuple[Array, Status]:
    def standardized(series: Series) -> tuple[Array, Status]:
        if isinstance(task.method, Chandrasekhar):
            return task.method.residuals(series.model, series.z)
        filtered = kalman_filter(series.model, series.z, method=task.method)
        mean, std = filtered.innovation.mean, filtered.innovation.std
        return jnp.where(jnp.isfinite(std), mean / std, jnp.nan), filtered.status

    return _per_series(task, values, standardized)


@compiled
def final_states(task: Task, values: Any) -> States:
    """The filtered state at each series' own end."""

    def last(series: Series) -> States:
        filtered = kalman_filter(series.model, series.z, method=task.method)
        end = -1 if series.length is None else series.length.astype(int) - 1
        return States(filtered.mean[end], filtered.cov[end])

    return _per_series(task, values, last)


def forecasts(task: Task, values: Any, steps: int) -> Forecast:
    """Forecast the steps after each series' own end."""
    padded = reduced.is_paddable(task)
    wanted, horizon = (np.array(steps), tuning.shared_horizon(steps)) if padded else (None, steps)
    run = lambda task, values: _forecasts(task, values, wanted, steps=horizon)  # noqa: E731
    forecast, nesting = _by_cheapest_way(run, reduced.padded(task), values, attrgetter("status"))
    return nesting.forecast(_first_rows(forecast, steps)) if padded else forecast


@compiled
def _forecasts(task: Task, values: Any, wanted: Any, *, steps: int) -> Forecast:
    def forecast(series: Series) -> Forecast:
        model, z, end = series[:3]
        if isinstance(task.method, Chandrasekhar):
            return task.method.forecast(model, z, end, steps)
        options = {"method": task.method, "resolution": task.data.resolution}
        return forecast_from(model, z, end, wanted, steps=steps, **options)

    return _per_series(task, values, forecast)


@_on_padded_series
@compiled
def components(task: Task, values: Any) -> tuple[dict[str, Gaussian], Status]:
    """Each named term of the measurement's mean, given the whole series."""

    def terms(series: Series) -> tuple[dict[str, Gaussian], Status]:
        parts, by_name = series.spec.parts(series.values), {}
        x = smooth(series.model, series.z, method=task.method, resolution=task.data.resolution)
        for name, (states, H, offset) in parts.items():
            P, unknown = x.cov[:, states, states], x.diffuse[:, None, states]
            cov = H @ jnp.where(jnp.isinf(P), 0, P) @ H.mT
            # A column that reads a state which is still diffuse has an infinite variance.
            infinite = ((H != 0) & unknown).any(-1)[..., None] & np.eye(H.shape[-2], dtype=bool)
            mean = (H @ x.mean[:, states, None])[..., 0] + offset
            by_name[name] = Gaussian(mean, jnp.where(infinite, jnp.inf, cov))
        return by_name, x.status

    return _per_series(task, values, terms)


def score(task: Task, values: Any) -> tuple[Any, Array, Status, Array]:
    """The model, the log-likelihood with its status, and the number of observations."""
    scores, nesting = _by_cheapest_way(_score, reduced.padded(task), values, itemgetter(2))
    return nesting.model(scores[0]), *scores[1:]


@compiled
def _score(task: Task, values: Any) -> tuple[Any, Array, Status, Array]:
    def one(task: Task, values: Any) -> tuple[Any, Array, Status, Array]:
        return task.model(values), *task.log_likelihood(values), task.n_observations(values)

    return _per_estimate(task, values, one)
