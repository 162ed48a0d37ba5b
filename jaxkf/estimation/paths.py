"""What a fitted model says of each step: residuals, forecasts and components."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array

from jaxkf.core.gaussian import Gaussian
from jaxkf.core.precision import compiled
from jaxkf.core.status import Status
from jaxkf.data.labels import Labels
from jaxkf.estimation.task import Series, Task
from jaxkf.kalman.filter import States, kalman_filter
from jaxkf.kalman.forecast import Forecast, forecast_from
from jaxkf.kalman.smoother import smooth

T = TypeVar("T")


class Labelled(Gaussian):
    """A distribution for each step, with the labels of the data: `mean` (..., steps, m), `cov`."""

    labels: Labels = eqx.field(static=True)
    status: Status

    def to_frame(self, level: float = 0.95) -> Any:
        """A DataFrame of the mean, std, and the interval's lower and upper ends.

        With several columns or series, its columns are (statistic, name). Series that end at
        different times have (series, time) for rows instead.
        """
        import pandas as pd

        statistics = self.mean, self.std, *self.interval(level)
        frames = {
            name: _frame(np.asarray(array), self.labels)
            for name, array in zip(("mean", "std", "lower", "upper"), statistics, strict=True)
        }
        frame = pd.concat(frames, axis=1)
        if frame.shape[1] > len(frames):
            return frame
        names = self.labels.columns or self.labels.series
        return frame.droplevel(1, axis=1).rename_axis(columns=names[0] if names else None)


def _frame(array: np.ndarray, labels: Labels) -> Any:
    """One statistic, (T, m) or (B, T, m), as a DataFrame."""
    import pandas as pd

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


def _per_series(task: Task, values: Any, function: Callable[..., T]) -> T:
    def one(task: Task, values: Any) -> T:
        values = paramax.unwrap(values)
        return task.for_each_series(lambda series: function(series, values), values)

    return task.for_each_estimate(one, values)


@compiled
def residuals(task: Task, values: Any) -> Array:
    """Each innovation over its standard deviation; NaN where it is missing or diffuse."""

    def standardized(series: Series, _: Any) -> Array:
        found = kalman_filter(series.model, series.z, method=task.method).innovation
        return jnp.where(jnp.isfinite(found.std), found.mean / found.std, jnp.nan)

    return _per_series(task, values, standardized)


@compiled
def final_states(task: Task, values: Any) -> States:
    """The filtered state at each series' own end."""

    def last(series: Series, _: Any) -> States:
        found = kalman_filter(series.model, series.z, method=task.method)
        end = -1 if series.length is None else series.length.astype(int) - 1
        return States(found.mean[end], found.cov[end])

    return _per_series(task, values, last)


@compiled
def forecasts(task: Task, values: Any, *, steps: int) -> Forecast:
    """The steps after each series' own end."""
    options = {"steps": steps, "method": task.method, "resolution": task.data.resolution}
    return _per_series(task, values, lambda s, _: forecast_from(s.model, s.z, s.length, **options))


@compiled
def components(task: Task, values: Any) -> tuple[dict[str, Gaussian], Status]:
    """Each named term of the measurement's mean, given the whole series."""

    def terms(series: Series, values: Any) -> tuple[dict[str, Gaussian], Status]:
        parts, found = series.spec.parts(values), {}
        x = smooth(series.model, series.z, method=task.method, resolution=task.data.resolution)
        for name, (states, H, offset) in parts.items():
            P, unknown = x.cov[:, states, states], x.diffuse[:, None, states]
            cov = H @ jnp.where(jnp.isinf(P), 0, P) @ H.mT
            flat = ((H != 0) & unknown).any(-1)[..., None] & np.eye(H.shape[-2], dtype=bool)
            found[name] = Gaussian(
                (H @ x.mean[:, states, None])[..., 0] + offset, jnp.where(flat, jnp.inf, cov)
            )
        return found, x.status

    return _per_series(task, values, terms)


@compiled
def likelihoods(task: Task, values: Any) -> tuple[Any, Array, Status, Array]:
    """The model, the log-likelihood with its status, and the number of observations."""

    def one(task: Task, values: Any) -> tuple[Any, Array, Status, Array]:
        values = paramax.unwrap(values)
        return task.model(values), *task.log_likelihood(values), task.observations(values)

    return task.for_each_estimate(one, values)
