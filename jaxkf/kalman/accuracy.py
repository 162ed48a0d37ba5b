"""Whether a filter kept its accuracy, judged by the rounding that it can have suffered."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkf.core.linalg import Matrix, diagonal, mm
from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, first_failure, in_steps
from jaxkf.kalman.step import Cov

# The share of an innovation's standard deviation that rounding may reach.
_TOLERATED = 0.02


class Accuracy(NamedTuple):
    """What the covariance recursion records so that its accuracy can be judged."""

    pivots: Matrix
    floor: Matrix
    """For each state, the largest standard deviation that rounding can have made or hidden."""
    wrong: Matrix
    """1 at steps where a solver's result disagrees with an ordinary step."""


def rounding_floor(P: Cov, A: Matrix, F: Matrix, observed: Matrix) -> Matrix:
    """The standard deviation that rounding, in an update of P, can put into the next prediction.

    F is A (I − K H). A step that measures nothing subtracts nothing, and so has a floor of zero.
    """
    cov, A, F = lax.stop_gradient((P.cov, A, F))
    size = jnp.sqrt(jnp.abs(diagonal(cov)))
    floor = eps(size) * mm(jnp.abs(A), size)
    if P.root is None:
        # Joseph's form passes the error of the subtraction through F once more.
        floor = jnp.sqrt(floor) * jnp.sqrt(mm(jnp.abs(F), size) + floor)
    return jnp.where(observed.max(-3, keepdims=True) > 0, floor, 0)


def singular(accuracy: Accuracy, H: Matrix, observed: Matrix) -> Array:
    """Which innovations have no variance, or too little to stand out from rounding."""
    pivots, floor = accuracy.pivots, mm(jnp.abs(H), accuracy.floor)
    return (observed > 0) & ((pivots <= 0) | (floor > _TOLERATED * jnp.sqrt(pivots)))


def diagnose(
    accuracy: Accuracy, e: Matrix, H: Matrix, z: Matrix, observed: Matrix, resolution: float
) -> Status:
    """The status of a filter, given its whitened innovations e and the relative rounding of z."""
    accuracy, e, H, z = lax.stop_gradient((accuracy, e, H, z))
    overflow = ~(jnp.isfinite(accuracy.pivots) & jnp.isfinite(e * e).all(-2, keepdims=True))
    coarse = max(resolution, eps(z)) * jnp.abs(z) > _TOLERATED * jnp.sqrt(accuracy.pivots)
    anywhere = lambda bad: bad.any((-3, -2, -1))  # noqa: E731
    return first_failure(
        failure(Cause.NOT_PARALLEL, anywhere(accuracy.wrong > 0)),
        failure(Cause.OVERFLOW, anywhere(overflow)),
        failure(Cause.SINGULAR, anywhere(singular(accuracy, H, observed))),
        in_steps(failure(Cause.PRECISION, anywhere(coarse), "z")),
    )
