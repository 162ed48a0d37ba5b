"""Forecasts: the filter, run on into steps where nothing is measured."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkf.core import limits
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.limits import check_count, check_size
from jaxkf.core.linalg import mm
from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure
from jaxkf.kalman import diffuse
from jaxkf.kalman.filter import States, measured, run
from jaxkf.kalman.likelihood import status_of
from jaxkf.kalman.model import StateSpaceModel, check_steps, sizes
from jaxkf.kalman.problem import Method, as_series, choose, prepare, series_shape
from jaxkf.kalman.system import varies


class Forecast(Gaussian):
    """Future measurements: `mean` (steps, m) and `cov` (steps, m, m), noise included."""

    state: States
    """The future states."""
    status: Status


def forecast(
    model: StateSpaceModel, z: Any, steps: int, *, method: Method = "auto", throw: bool = True
) -> Forecast:
    """Predict the `steps` measurements after z. Time-varying arrays need T + steps rows.

    The other arguments are those of `log_likelihood`.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=0.5, H=1, Q=1, R=0, P0="stationary")
    >>> found = kf.forecast(model, [8.0], 2)
    >>> found.mean.ravel(), found.cov.ravel()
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
    end: Array | None,
    *,
    steps: int,
    method: Method,
    resolution: float,
) -> Forecast:
    """The forecast from row `end` on, where the rows after that are padding."""
    T, m = series_shape(z, sizes(model).m)
    check_steps(model, T + steps, f"{T} measured and {steps} future steps")
    problem = prepare(
        model, jnp.pad(z.reshape(T, m), ((0, steps), (0, 0)), constant_values=jnp.nan)
    )
    passed = run(
        problem.steps, problem.start, method=choose(method, T + steps), diagonal=problem.diagonal
    )
    # A forecast does not need the log-likelihood, so its own rows are judged instead.
    evidence = passed.evidence._replace(lost=jnp.zeros_like(passed.evidence.lost))
    status = status_of(problem, evidence, resolution)
    future = problem.measurement, *passed.predicted, passed.C
    first = T if end is None else end.astype(int)
    ahead = lambda a: lax.dynamic_slice_in_dim(a, first, steps) if varies(a) else a  # noqa: E731
    (H, offset, _), x, P, C = jax.tree.map(ahead, future)
    known = passed.solution, problem.scale, problem.units
    state, found = diffuse.marginal(x, P, *known), measured(H, x, offset, C, *known)
    if problem.scale is not None:
        lost = diffuse.lost_despite_data(
            passed.solution, problem.steps.observed, (x, P), (mm(H, x), C)
        )
        status = first_failure(status, lost)
    return nan_unless(
        status.ok, Forecast(found.mean, found.cov, States(state.mean, state.cov), status)
    )


_compiled = compiled(forecast_from)
