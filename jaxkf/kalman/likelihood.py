"""The log-likelihood of a series."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure
from jaxkf.kalman.diffuse import collinear
from jaxkf.kalman.gradient import Evidence, differentiable, value_and_gradient
from jaxkf.kalman.health import diagnose
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.problem import Method, Problem, Steps, as_series, choose, prepare
from jaxkf.kalman.start import Moments


def log_likelihood(
    model: StateSpaceModel, z: Any, *, method: Method = "auto", throw: bool = True
) -> Float[Array, ""]:
    """The log-density of the measurements, with its 2π terms.

    Args:
        model: the model.
        z: (T, m), or (T,) where m = 1. NaN marks a missing entry.
        method: "sequential", "parallel" (in time), or "auto" to choose by platform and length.
        throw: raise `NumericalError` on failure. Otherwise, and under any transformation, a
            failure gives NaN with a zero gradient, and `kalman_filter(...).status` says why.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0=1)
    >>> print(f"{kf.log_likelihood(model, [1, None, 2]):.6f}")
    -3.445916
    """
    z, resolution = as_series(model, z)
    value, status = _compiled(model, z, method=method, resolution=resolution)
    raise_failure(status, throw)
    return value


def evaluate(
    model: StateSpaceModel, z: Array, *, method: Method, resolution: float
) -> tuple[Float[Array, ""], Status]:
    """The log-likelihood and its status, for arrays that are already in one dtype."""
    problem = prepare(model, z)
    found = _evidence(problem.steps, problem.start, choose(method, len(z)), problem.diagonal)
    status = status_of(problem, found, resolution)
    return nan_unless(status.ok, found.log_likelihood.reshape(())), status


_compiled = compiled(evaluate)


def status_of(problem: Problem, found: Evidence, resolution: float) -> Status:
    """The status of a problem after its forward pass."""
    steps = problem.steps
    passed = diagnose(found.health, found.e, steps.H, problem.z, steps.observed, resolution)
    return first_failure(problem.status, passed, collinear(found.lost > 0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _evidence(steps: Steps, start: Moments, method: str, diagonal: bool) -> Evidence:
    return value_and_gradient(steps, start, method=method, wanted=frozenset(), diagonal=diagonal)[0]


def _evidence_jvp(method: str, diagonal: bool, primals: Any, tangents: Any) -> tuple[Evidence, Any]:
    moving = {k: a for k, a in differentiable(*tangents).items() if type(a) is not SymbolicZero}
    found, gradient = value_and_gradient(
        *primals, method=method, wanted=frozenset(moving), diagonal=diagonal
    )
    # A failed member of a batch gets a zero cotangent, which must not meet a NaN.
    finite = jnp.isfinite(found.log_likelihood)
    slope = sum((jnp.where(finite, gradient[k], 0) * a).sum() for k, a in moving.items())
    still = jax.tree.map(jnp.zeros_like, found)
    return found, still._replace(log_likelihood=still.log_likelihood + slope)


_evidence.defjvp(_evidence_jvp, symbolic_zeros=True)
