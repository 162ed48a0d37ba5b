"""Forecasts: the filter, run on into steps where nothing is measured."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkf.core import limits
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.limits import check_count, check_size
from jaxkf.core.linalg import mm
from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure
from jaxkf.kalman import diffuse
from jaxkf.kalman.filter import Filter, States
from jaxkf.kalman.matrices import dense, varies
from jaxkf.kalman.model import StateSpaceModel, check_steps, sizes
from jaxkf.kalman.problem import Problem, as_series, series_shape
from jaxkf.kalman.solvers.choose import Method, solve
from jaxkf.kalman.step import as_mean


class Forecast(Gaussian):
    """Future measurements: `mean` (steps, m) and `cov` (steps, m, m), noise included.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=0.5, H=2, Q=1, R=0, P0="stationary")
    >>> future = kf.forecast(model, [8.0], 2)
    >>> future.mean.ravel(), future.state.mean.ravel()
    (array([4., 2.]), array([2., 1.]))
    """

    state: States
    """The future states: `mean` (steps, n) and `cov` (steps, n, n)."""
    status: Status
    """Why the numbers are NaN, if they are."""


def forecast(
    model: StateSpaceModel, z: Any, steps: int, *, method: Method = "auto", throw: bool = True
) -> Forecast:
    """Predict the measurements that follow a series.

    Args:
        model: the model. Its time-varying arrays need T + steps rows.
        z: (T, m), or (T,) where m = 1. NaN marks a missing entry.
        steps: how many steps to predict.
        method: as in `log_likelihood`.
        throw: raise `NumericalError` on failure. Otherwise the result holds NaN and a status.

    Returns:
        The distribution of each future measurement and state.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=0.5, H=1, Q=1, R=0, P0="stationary")
    >>> future = kf.forecast(model, [8.0], 2)
    >>> future.mean.ravel(), future.cov.ravel()
    (array([4., 2.]), array([1.  , 1.25]))
    """
    z, resolution = as_series(model, z)
    steps, (n, m, _) = check_count(steps, "steps", most=limits.STEPS), sizes(model)
    check_size(steps * (n * n + n + m * m + m), f"steps={steps}")
    result = _compiled(model, z, None, steps=steps, method=method, resolution=resolution)
    raise_failure(result.status, throw)
    return result


def forecast_from(
    model: StateSpaceModel,
    z: Array,
    end: Any,
    wanted: Any = None,
    *,
    steps: int,
    method: Method,
    resolution: float,
) -> Forecast:
    """The forecast from row `end` on, where the rows after that are padding. None stands for T.

    If only the first steps are `wanted`, the last of those is repeated in place of the others.
    """
    T, m = series_shape(z, sizes(model).m)
    check_steps(model, T + steps, f"{T} measured and {steps} future steps")
    z = jnp.pad(z.reshape(T, m), ((0, steps), (0, 0)), constant_values=jnp.nan)
    problem = Problem.of(model, z)
    likelihood, run = solve(problem.steps, problem.start, query=Filter(), method=method)
    first = T if end is None else end.astype(int)
    rows = first + jnp.minimum(
        jnp.arange(steps), steps if wanted is None else wanted.astype(int) - 1
    )
    ahead = lambda a: a.at[rows].get(mode="promise_in_bounds") if varies(a) else a  # noqa: E731
    measurement, scales = dense(problem.system.measurement[:2]), problem.system.scales
    (H, d), (x, P), C = jax.tree.map(ahead, (measurement, run.predicted, run.C))
    mean = mm(H, x) + as_mean(d, x)
    state = diffuse.marginal(x, P, run.posterior, scales)
    measured = diffuse.marginal(mean, C, run.posterior, scales, H)
    # A forecast does not need the log-likelihood, so its own rows are judged instead.
    status = first_failure(
        problem.judge(likelihood._replace(collinear=0 * likelihood.collinear), resolution),
        diffuse.lost_despite_data(run.posterior, problem.steps.observed, (x, P), (mean, C)),
    )
    result = Forecast(measured.mean, measured.cov, States(state.mean, state.cov), status)
    return nan_unless(status.ok, result)


_compiled = compiled(forecast_from)
