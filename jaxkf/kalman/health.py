"""Whether a pass kept its accuracy, judged by the rounding that it can have suffered."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.linalg import Matrix, diagonal, mm
from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, first_failure, in_steps
from jaxkf.kalman.step import Covariance

# The share of an innovation's standard deviation that rounding may reach.
_TOLERATED = 0.02


class Health(NamedTuple):
    """What the covariance recursion leaves to judge it by."""

    pivots: Matrix
    floor: Matrix
    """For each state, the largest standard deviation that rounding can have made or hidden."""
    wrong: Matrix
    """1 at steps where the parallel scan disagrees with an ordinary step."""


def rounding(P: Covariance, A: Matrix, F: Matrix) -> Matrix:
    """The standard deviation that rounding, in an update of P, can put into the next prediction."""
    size = jnp.sqrt(jnp.abs(diagonal(lax.stop_gradient(P.cov))))
    carried = mm(jnp.abs(lax.stop_gradient(A)), size)
    if P.root is not None:
        return eps(size) * carried
    # Joseph's form passes the error of the subtraction through F once more.
    kept = mm(jnp.abs(lax.stop_gradient(F)), size) + eps(size) * carried
    return jnp.sqrt(eps(size) * carried) * jnp.sqrt(kept)


def worst(floor: Matrix, observed: Matrix) -> Matrix:
    """The largest floor among steps that measured something, as only those subtract."""
    return jnp.where(observed.max(-3, keepdims=True) > 0, floor, 0).max(0)


def log_determinant(pivots: Matrix, observed: Matrix) -> Matrix:
    """The sum over time of ln det 2πC."""
    terms = jnp.log(jnp.where(pivots > 0, pivots, 1)) + LOG_2PI * observed
    return terms.reshape(-1, 1, 1, terms.shape[-1]).sum(0)


def swamped(health: Health, H: Matrix, observed: Matrix) -> Array:
    """Which innovations have no variance, or too little to stand out from rounding."""
    floor = mm(jnp.abs(H), health.floor)
    return (observed > 0) & ((health.pivots <= 0) | (floor > _TOLERATED * jnp.sqrt(health.pivots)))


def diagnose(
    health: Health, e: Matrix, H: Matrix, z: Matrix, observed: Matrix, resolution: float
) -> Status:
    """The status of a pass, from its health, its whitened innovations and the measurements."""
    pivots, e, H, z = lax.stop_gradient((health.pivots, e, H, z))
    allowed = _TOLERATED * jnp.sqrt(pivots)
    singular = swamped(health._replace(pivots=pivots), H, observed)
    overflow = ~(jnp.isfinite(pivots) & jnp.isfinite(e * e).all(-2, keepdims=True))
    coarse = max(resolution, eps(z)) * jnp.abs(z) > allowed
    anywhere = lambda bad: bad.any((-3, -2, -1))  # noqa: E731
    return first_failure(
        failure(Cause.NOT_PARALLEL, anywhere(health.wrong > 0)),
        failure(Cause.OVERFLOW, anywhere(overflow)),
        failure(Cause.SINGULAR, anywhere(singular)),
        in_steps(failure(Cause.PRECISION, anywhere(coarse), "z")),
    )
