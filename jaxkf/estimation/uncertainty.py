"""Standard errors from the observed information, and the cases in which they mean nothing.

The Hessian is taken by central differences of the exact gradient, in the scales that the search
has measured. That is accurate to about eps^(2/3), and reuses the program compiled for the search.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxkf.core.precision import compiled, eps, transformed
from jaxkf.data.arrays import namespace
from jaxkf.estimation.coordinates import layout, margins, only_parameters, unflatten
from jaxkf.estimation.driver import run
from jaxkf.estimation.search import Search
from jaxkf.estimation.task import Settings, Task


class Uncertainty(NamedTuple):
    """Three trees in the structure of the parameters."""

    std_errors: Any
    on_boundary: Any
    identified: Any


def _stride(like: Any) -> float:
    """The step of a difference, in units of a coordinate's scale."""
    return 10 * eps(like) ** (1 / 3)


def assess(task: Task, state: Search, settings: Settings, width: int) -> Uncertainty:
    """Judge the point at which a search ended."""
    x, p = state.best.x, state.best.x.shape[-1]
    steps, xp = _stride(x) * state.probing.scale, namespace(x)
    directions = np.concatenate([np.eye(p), -np.eye(p)]).astype(x.dtype)

    def gradient(direction: Any, state: Search = state) -> Any:
        once = settings._replace(turns=np.ones(()))
        return run(task, state.at(x + direction * steps), once, width).best.g

    if transformed():
        gradients = jnp.moveaxis(lax.map(gradient, directions), 0, -2)
    elif task.data.mode == "each" or width == 1:
        gradients = xp.stack([gradient(direction) for direction in directions], -2)
    else:
        # The search's program takes `width` starts at a time, so it gets as many directions.
        stack = jax.tree.map(lambda a: xp.broadcast_to(a, (width, *a.shape)), state)
        groups = np.resize(directions, (-(-2 * p // width), width, p))
        gradients = xp.concatenate([gradient(group, stack) for group in groups])[: 2 * p]
    return _assess(task, state, gradients)


@compiled
def _assess(task: Task, state: Search, gradients: Array) -> Uncertainty:
    return task.for_each_estimate(_assess_one, state, gradients)


def _assess_one(task: Task, state: Search, gradients: Float[Array, "directions p"]) -> Uncertainty:
    tree, x, scale = (
        only_parameters(task.start()),
        state.best.x,
        state.probing.scale,
    )
    p, rounding = len(x), eps(x)
    hessian = (gradients[:p] - gradients[p:]) * scale / (2 * _stride(x))
    tolerance = max(0.02, 3 * rounding**0.2) * scale
    # In an exact fit every variance is at zero, and the curvature is lost in rounding.
    tolerance = jnp.where(state.exact, jnp.where(layout(tree).groups >= 0, jnp.inf, 0), tolerance)
    # A coordinate on a boundary is held there, and so is one with an invalid model beside it.
    walled = ~jnp.isfinite(hessian).all(1) & ~state.exact
    held = (margins(tree, x) < tolerance) | walled
    hessian = jnp.where(held[:, None] | held, jnp.eye(p, dtype=x.dtype), hessian)
    curvatures, axes = jnp.linalg.eigh(hessian)
    # What is left of the gradient bends a flat ridge by as much.
    flat = curvatures < jnp.maximum(rounding**0.33, 3 * jnp.abs(state.best.g * scale).max())

    def values(x: Array) -> Any:
        return unflatten(tree, lambda parameter, part: parameter.decode(part), x)

    def share(part: Array, whole: Array) -> Array:
        return (part**2).sum(1) > rounding**0.33 * (whole**2).sum(1)

    unravel = ravel_pytree(values(x))[1]
    jacobian = jax.jacfwd(lambda x: ravel_pytree(values(x))[0])(x)
    scaled = jacobian * scale
    along = (scaled * ~held) @ axes
    edge = ravel_pytree(unflatten(tree, lambda a, *parts: a.on_boundary(*parts), x, tolerance))[0]
    edge |= share(scaled * walled, scaled)
    unidentified = (share(along * flat, along) | (jacobian * (scale == 0)).any(1)) & ~edge
    unidentified &= ~state.exact
    errors = jnp.sqrt((along**2 / jnp.where(flat, jnp.inf, curvatures)).sum(1))
    errors = jnp.where(edge | unidentified | ~state.converged | state.exact, jnp.nan, errors)
    flags = lambda a: jax.tree.map(lambda b: b > 0, unravel(a.astype(x.dtype)))  # noqa: E731
    return Uncertainty(
        unravel(errors), flags(edge & state.status.ok), flags(~unidentified & state.status.ok)
    )
