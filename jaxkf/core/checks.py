"""Checks on the values of arrays, made inside the compiled program.

Each gives back a harmless stand-in for a bad array, so that no NaN reaches the gradient of a
parameter that a failed member of a batch shares with the others.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.linalg import diagonal, eye, symmetric, tr, whiten
from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, first_failure

# Wide enough for a matrix that was computed in float32, or nudged by a finite difference.
_ASYMMETRY = 1e-4


def finite(array: Array, name: str, *, rows: bool = False) -> tuple[Array, Status]:
    """Check for NaN and infinity; with `rows`, report the position on the first axis."""
    bad = ~jnp.isfinite(array)
    return jnp.where(bad, 0, array), failure(Cause.NOT_FINITE, bad if rows else bad.any(), name)


def covariance(
    array: Float[Array, "*stack n n"], name: str, *, definite: bool = False
) -> tuple[Float[Array, "*stack n n"], Status]:
    """Check for a covariance, whatever the units of its rows, and make it exactly symmetric."""
    array, status = finite(array, name, rows=array.ndim > 2)
    C = lax.stop_gradient(array)[..., None]
    identity, variances = eye(C.shape[-2], C), diagonal(C)
    scale = jnp.sqrt(jnp.abs(variances))
    skew = (jnp.abs(C - tr(C)) > _ASYMMETRY * scale * tr(scale)).any((-3, -2, -1))
    if definite:
        padded = C
    else:
        empty = (C == 0).all(-2, keepdims=True)
        padded = C + identity * jnp.where(empty, 1, eps(C) ** 0.5 * variances)
    negative = ~(whiten(symmetric(padded))[1] > 0).all((-3, -2, -1))
    status = first_failure(
        status,
        failure(Cause.NOT_SYMMETRIC, skew & (variances >= 0).all((-3, -2, -1)), name),
        failure(Cause.NOT_DEFINITE if definite else Cause.NOT_SEMIDEFINITE, negative, name),
    )
    return jnp.where(status.ok, symmetric(array[..., None]), identity)[..., 0], status
