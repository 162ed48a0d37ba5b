"""The log-likelihood of a series."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, nan_unless, value_or_raise
from jaxkf.kalman.gradient import Gradient, differentiable
from jaxkf.kalman.matrices import dense
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.problem import Likelihood, Problem, Steps, as_series
from jaxkf.kalman.solvers.choose import Method, solve
from jaxkf.kalman.step import Moments


def log_likelihood(
    model: StateSpaceModel, z: Any, *, method: Method = "auto", throw: bool = True
) -> Float[Array, ""]:
    """The log-density of a series of measurements under a model.

    Args:
        model: the model.
        z: (T, m), or (T,) where m = 1. NaN marks a missing entry.
        method: "sequential", "parallel" (in time), "fused" (into GPU kernels), or "auto" to
            choose by platform and length.
        throw: raise `NumericalError` on failure. Otherwise, and under any transformation, a
            failure gives NaN with a zero gradient, and `kalman_filter(...).status` says why.

    Returns:
        One number, which includes the 2π terms.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0=1)
    >>> print(f"{kf.log_likelihood(model, [1, None, 2]):.6f}")
    -3.445916
    """
    z, resolution = as_series(model, z)
    return value_or_raise(_compiled(model, z, method=method, resolution=resolution), throw)


def evaluate(
    model: StateSpaceModel, z: Array, *, method: Method, resolution: float
) -> tuple[Float[Array, ""], Status]:
    """The log-likelihood and its status, for arrays that are already in one dtype."""
    problem = Problem.of(model, z)
    likelihood = _likelihood(problem.steps, problem.start, method)
    status = problem.judge(likelihood, resolution)
    return nan_unless(status.ok, likelihood.value.reshape(())), status


_compiled = compiled(evaluate)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _likelihood(steps: Steps, start: Moments, method: Method) -> Likelihood:
    return solve(steps, start, query=Gradient(frozenset()), method=method)[0]


@functools.partial(_likelihood.defjvp, symbolic_zeros=True)
def _likelihood_jvp(method: Method, primals: Any, tangents: Any) -> tuple[Likelihood, Any]:
    """The derivative comes from the backward pass, and only for the arrays that move."""
    fixed = lambda a: type(a) is SymbolicZero  # noqa: E731
    moving = {
        name: dense(jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype) if fixed(a) else a, tangent))
        for name, tangent in differentiable(*tangents).items()
        if not all(map(fixed, jax.tree.leaves(tangent)))
    }
    likelihood, gradient = solve(*primals, query=Gradient(frozenset(moving)), method=method)
    # A failed member of a batch gets a zero cotangent, which must not meet a NaN.
    finite = jnp.isfinite(likelihood.value)
    slope = sum((jnp.where(finite, gradient[name], 0) * a).sum() for name, a in moving.items())
    zeros = jax.tree.map(jnp.zeros_like, likelihood)
    return likelihood, zeros._replace(value=zeros.value + slope)
