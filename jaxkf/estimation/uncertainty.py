"""Standard errors from the observed information, and the cases in which they mean nothing.

The Hessian is taken by central differences of the exact gradient, in the scales that the search
has measured. That reuses the program compiled for the search.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxkf.core.precision import compiled, eps, transformed
from jaxkf.estimation import coordinates
from jaxkf.estimation.driver import Driver
from jaxkf.estimation.nesting import Nesting
from jaxkf.estimation.search import Search
from jaxkf.estimation.task import Task


class Uncertainty(NamedTuple):
    """Three trees in the structure of the parameters. `FitResult` says what each means."""

    std_errors: Any
    on_boundary: Any
    identified: Any

    def get(self) -> "Uncertainty":
        return self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LazyUncertainty:
    """A finished search, whose `Uncertainty` is computed on first use and then kept.

    It is not an equinox module, as a cached attribute would change a module's tree structure.
    """

    driver: Driver
    search: Search
    nesting: Nesting = dataclasses.field(metadata={"static": True})

    def get(self) -> Uncertainty:
        # Traced arrays must not outlive their transformation, so they are never cached.
        return self._compute() if transformed() and "_cached" not in vars(self) else self._cached

    def _compute(self) -> Uncertainty:
        x, scale = self.search.best.x, self.search.probing.scale
        axes = np.eye(x.shape[-1], dtype=x.dtype)
        gradients = self.driver.gradients(
            self.search, np.r_[axes, -axes], _step(self.search) * scale
        )
        trees = _from_gradients(self.driver.task, self.search, gradients)
        return Uncertainty(*map(self.nesting.values, trees))

    _cached = functools.cached_property(_compute)


def _step(state: Search) -> Any:
    """The step (..., 1) of the central differences, in units of a coordinate's scale.

    At the maximum the gradient should be zero, so its size there estimates its rounding noise. That
    noise is large beside a regressor far from zero, and a step must far outweigh it.
    """
    noise = abs(state.best.g * state.probing.scale).max(-1, keepdims=True)
    return (1000 * noise).clip(10 * eps(noise) ** (1 / 3), 0.05)


@compiled
def _from_gradients(task: Task, state: Search, gradients: Array) -> Uncertainty:
    return task.for_each_estimate(_of_one_estimate, state, gradients)


def _of_one_estimate(task: Task, state: Search, gradients: Float[Array, "k p"]) -> Uncertainty:
    """Invert the Hessian in the scaled coordinates, and map it to the values by the delta method.

    `gradients` holds those one step forward along each axis, and then those one step back.
    """
    tree = coordinates.only_parameters(task.initial_params())
    x, scale = state.best.x, state.probing.scale
    p, rounding, (groups, _, used) = len(x), eps(x), task.coordinate_info(tree)
    hessian = (gradients[:p] - gradients[p:]) * scale / (2 * _step(state))
    tolerance = max(0.02, 3 * rounding**0.2) * scale
    # In an exact fit every variance is at zero, and the curvature is lost in rounding.
    tolerance = jnp.where(state.exact, jnp.where(groups >= 0, jnp.inf, 0), tolerance)
    # A coordinate is held fixed if it is on a boundary, or if a step in it gave an invalid model.
    blocked = ~jnp.isfinite(hessian).all(1) & ~state.exact
    held = (coordinates.margins(tree, x) < tolerance) | blocked
    hessian = jnp.where(held[:, None] | held, jnp.eye(p, dtype=x.dtype), hessian)
    curvatures, axes = jnp.linalg.eigh(hessian)
    # Short of the exact maximum, a flat ridge shows about as much curvature as there is gradient.
    flat = curvatures < jnp.maximum(rounding**0.33, 3 * jnp.abs(state.best.g * scale).max())

    def matters(part: Array, whole: Array) -> Array:
        """For each value, whether this part of its row of the Jacobian is more than rounding."""
        return (part**2).sum(1) > rounding**0.33 * (whole**2).sum(1)

    unravel = ravel_pytree(coordinates.values_at(tree, x))[1]
    jacobian = jax.jacfwd(lambda x: ravel_pytree(coordinates.values_at(tree, x))[0])(x)
    scaled = jacobian * scale
    along_axes = (scaled * ~held) @ axes
    near = coordinates.unflatten(tree, lambda a, *parts: a._on_boundary(*parts), x, tolerance)
    on_boundary = ravel_pytree(near)[0] | matters(scaled * blocked, scaled)
    no_effect = (scale == 0) & (True if used is None else used)
    unidentified = matters(along_axes * flat, along_axes) | (jacobian * no_effect).any(1)
    unidentified &= ~on_boundary & ~state.exact
    errors = jnp.sqrt((along_axes**2 / jnp.where(flat, jnp.inf, curvatures)).sum(1))
    errors = jnp.where(on_boundary | unidentified | ~state.converged | state.exact, jnp.nan, errors)

    def as_flags(vector: Array) -> Any:
        return jax.tree.map(lambda a: a > 0, unravel((vector & state.status.ok).astype(x.dtype)))

    return Uncertainty(unravel(errors), as_flags(on_boundary), as_flags(~unidentified))
