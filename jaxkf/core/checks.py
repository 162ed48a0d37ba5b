"""Checks on the values of arrays, made inside the compiled program.

Each gives back a harmless stand-in for a bad array, so that no NaN reaches the gradient of a
parameter that a failed member of a batch shares with the others.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import tuning
from jaxkf.core.linalg import diagonal, eye, symmetric, tr, whiten
from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, first_failure
from jaxkf.core.transforms import map_chunks

# Wide enough for a matrix that was computed in float32, or nudged by a finite difference.
_ASYMMETRY = 1e-4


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
    small = n <= tuning.unrolled_pivots()
    cholesky = functools.partial(lax.linalg.cholesky, symmetrize_input=False)

    def faults(matrices: Array) -> list[Array]:
        # Small matrices are factored in lanes; large ones stay as LAPACK wants them.
        C = jnp.moveaxis(matrices, 0, -1) if small else matrices[..., None]
        identity, variances = eye(n, C), diagonal(C)
        scale, even = jnp.sqrt(jnp.abs(variances)), symmetric(C)
        skew = jnp.abs(C - even) > _ASYMMETRY / 2 * scale * tr(scale)
        if not definite:
            empty = (C == 0).all(-2, keepdims=True)
            even += identity * jnp.where(empty, 1, eps(C) ** 0.5 * variances)
        pivots = whiten(even)[1] if small else diagonal(cholesky(even[..., 0].mT)[..., None])
        anywhere = lambda bad: bad.any((-3, -2)).ravel()  # noqa: E731
        skew = anywhere(skew) & ~anywhere(variances < 0)
        return [anywhere(~jnp.isfinite(C)), skew, anywhere(~(pivots > 0))]

    matrices = lax.stop_gradient(array).reshape(-1, n, n)
    flags = map_chunks(faults, matrices, tuning.rows_per_chunk(4 * n**2, array))
    negative = Cause.NOT_DEFINITE if definite else Cause.NOT_SEMIDEFINITE
    causes = zip((Cause.NOT_FINITE, Cause.NOT_SYMMETRIC, negative), flags, strict=True)
    status = first_failure(*(failure(cause, bad.reshape(stack), name) for cause, bad in causes))
    return jnp.where(status.ok, (array + array.mT) / 2, jnp.eye(n, dtype=array.dtype)), status
