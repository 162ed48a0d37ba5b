"""Maximum likelihood."""

import warnings
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Bool, Float, Int

from jaxkf.core.arrays import check_count, non_negative
from jaxkf.core.precision import cast, compiled, transformed
from jaxkf.core.status import ConvergenceWarning, Status, nan_unless, raise_failure
from jaxkf.core.transforms import refuse_derivative
from jaxkf.estimation.coordinates import flatten, hide_static, layout, values_at
from jaxkf.estimation.search import Search, advance
from jaxkf.estimation.spec import Spec, as_spec
from jaxkf.kalman.likelihood import evaluate
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.problem import Method, as_series


class FitResult(eqx.Module):
    """A fitted model."""

    model: StateSpaceModel
    _values: Any
    log_likelihood: Float[Array, ""]
    converged: Bool[Array, ""]
    iterations: Int[Array, ""]
    status: Status

    @property
    def params(self) -> Any:
        """The estimates, in the structure of `params`, or by name for `free`."""
        return paramax.unwrap(self._values)


def fit(
    spec: Any,
    z: Any,
    *,
    free: Any = None,
    params: Any = None,
    max_iter: int = 2000,
    tol: float | None = None,
    method: Method = "auto",
    throw: bool = True,
) -> FitResult:
    """Estimate parameters by maximum likelihood. It has no derivative.

    Args:
        spec: a `StateSpaceModel` with `free`, or a pure function `build(params)` with `params`.
        z: (T, m), or (T,) where m = 1. NaN marks a missing entry.
        free: the names of the arrays to estimate, or a dict of names and boolean masks.
        params: a tree of starting values: numbers, arrays, `Positive`, `Covariance` and the like.
        max_iter: the most L-BFGS iterations.
        tol: the gradient at which to stop, in log-likelihood per standard error; by default
            about 1e-7, or 1e-3 in float32.
        method: as for `log_likelihood`.
        throw: raise `NumericalError` if the start is invalid, and warn if the search does not
            converge. Otherwise, and under any transformation, read `status` and `converged`.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0="diffuse")
    >>> result = kf.fit(model, kf.datasets.nile(), free=("Q", "R"))
    >>> print(f"{result.model.R:.2f} {result.model.Q:.2f}")
    15098.52 1469.18
    """
    z, resolution = as_series(z)
    result = _fit(
        as_spec(spec, free, params),
        z,
        None if tol is None else non_negative(tol, "tol"),
        non_negative(check_count(max_iter, "max_iter"), "max_iter"),
        method=method,
        resolution=resolution,
    )
    raise_failure(result.status, throw)
    if throw and not transformed() and not result.converged:
        warnings.warn(
            f"fit stopped after {result.iterations} iterations without converging. Raise "
            "max_iter, try other starting values, or look for a likelihood that has no maximum.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


@compiled
def _fit(
    spec: Spec, z: Array, tol: Array | None, max_iter: Array, *, method: Method, resolution: float
) -> FitResult:
    spec, z = refuse_derivative(
        (spec, z),
        "fit has no derivative. Differentiate log_likelihood instead, or pass fit its inputs "
        "through jax.lax.stop_gradient.",
    )
    tree = spec.start(z)

    def objective(x: Array) -> tuple[Array, Status]:
        model = cast(spec.build(values_at(tree, x), None), z.dtype)
        value, status = evaluate(model, z, method=method, resolution=resolution)
        return -value, status

    shape, count = layout(tree), jnp.isfinite(z).sum(dtype=z.dtype)
    search = advance(
        Search.begin(flatten(tree), shape),
        objective,
        shape,
        count,
        tol,
        max_iter,
        jnp.array(jnp.inf),
    )
    values = values_at(tree, search.best.x)
    model = cast(spec.build(values, None), z.dtype)
    result = FitResult(
        model,
        hide_static(values),
        -search.best.f,
        search.converged,
        search.iterations,
        search.status,
    )
    return nan_unless(search.status.ok, result)
