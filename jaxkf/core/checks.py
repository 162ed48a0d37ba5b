"""Checks on the values of arrays, made inside the compiled program.

Each gives back a harmless stand-in for a bad array, so that no NaN reaches the gradient of a
parameter that a failed member of a batch shares with the others.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.linalg import Matrix, diagonal, eye, in_lapack_layout, symmetric, tr, whiten
from jaxkf.core.platform import on_cpu
from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, first_failure

# Wide enough for a matrix that was computed in float32, or nudged by a finite difference.
_ASYMMETRY = 1e-4
_SMALL = 8


def finite(array: Array, name: str, *, rows: bool = False) -> tuple[Array, Status]:
    """Check for NaN and infinity; with `rows`, report the position on the first axis."""
    bad = ~jnp.isfinite(array)
    return jnp.where(bad, 0, array), failure(Cause.NOT_FINITE, bad if rows else bad.any(), name)


def positive(array: Array, name: str) -> tuple[Array, Status]:
    """Check for finite numbers above zero."""
    bad = ~(jnp.isfinite(array) & (array > 0))
    return jnp.where(bad, 1, array), failure(Cause.NOT_POSITIVE, bad, name)


def covariance(
    array: Float[Array, "*stack n n"], name: str, *, definite: bool = False
) -> tuple[Float[Array, "*stack n n"], Status]:
    """Check for a covariance, whatever the units of its rows, and make it exactly symmetric."""
    n, stack = array.shape[-1], array.shape[:-2]

    def faults(C: Matrix) -> tuple[Array, Array, Array]:
        identity, variances = eye(n, C), diagonal(C)
        scale = jnp.sqrt(jnp.abs(variances))
        skew = (jnp.abs(C - tr(C)) > _ASYMMETRY * scale * tr(scale)).any((0, 1))
        if not definite:
            empty = (C == 0).all(-2, keepdims=True)
            C += identity * jnp.where(empty, 1, eps(C) ** 0.5 * variances)
        if n <= _SMALL:
            pivots = whiten(symmetric(C))[1]
        else:
            pivots = diagonal(in_lapack_layout(jnp.linalg.cholesky, C))
        skew &= (variances >= 0).all((0, 1))
        return ~jnp.isfinite(C).all((0, 1)), skew, ~(pivots > 0).all((0, 1))

    matrices = lax.stop_gradient(array).reshape(-1, n, n)
    if n > _SMALL and on_cpu():
        # One matrix at a time stays in cache.
        found = lax.map(faults, matrices[..., None])
    else:
        found = faults(jnp.moveaxis(matrices, 0, -1))
    negative = Cause.NOT_DEFINITE if definite else Cause.NOT_SEMIDEFINITE
    causes = zip((Cause.NOT_FINITE, Cause.NOT_SYMMETRIC, negative), found, strict=True)
    status = first_failure(*(failure(cause, bad.reshape(stack), name) for cause, bad in causes))
    return jnp.where(status.ok, (array + array.mT) / 2, jnp.eye(n, dtype=array.dtype)), status
