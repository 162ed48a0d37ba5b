"""Samples, read in chunks so that the work stays in cache and memory does not grow with N."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, failure_at, first_failure

T = TypeVar("T")

_CPU_CHUNK_BYTES = 2**18
_ACCELERATOR_CHUNK_BYTES = 2**29

# The least standard deviation of a component, as a share of its column's, by size of dtype.
_FLOOR = {4: 2e-6, 8: 1e-10}
_CONSTANT_VARIANCE = 1e-6


class Samples(NamedTuple):
    """N samples seen from P frames."""

    X: Float[Array, "N P D"]
    weights: Float[Array, " N"] | None
    centre: Float[Array, "P D"]


class Chunk(NamedTuple):
    """Some samples less their centre, on the last axis. Those without weight are zero."""

    x: Float[Array, "P D c"]
    weights: Float[Array, " c"]
    rows: Array


class Survey(NamedTuple):
    """What is known of the samples as a whole."""

    mass: Float[Array, ""]
    variances: Float[Array, "P D"]
    """Of each column, and 1 for a constant one."""
    floor: Float[Array, "P D"]
    """The least variance that a component may have in each column."""
    status: Status


def chunk_length(rows: int, width: int, like: Array) -> int:
    """How many rows to take at once, if each needs `width` numbers of working space."""
    budget = _CPU_CHUNK_BYTES if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_BYTES
    most = max(budget // (width * like.dtype.itemsize), 256)
    chunks = -(-rows // most)
    return rows if chunks <= 1 else -(-rows // (16 * chunks)) * 16


def fold(step: Callable[[T, Chunk], T], carry: T, samples: Samples, width: int) -> T:
    """Carry a value through every chunk."""
    N = len(samples.X)
    length = chunk_length(N, width, samples.X)

    def visit(i: Any, carry: T) -> T:
        # The last chunk overlaps the one before, as padding it would copy the data.
        start = jnp.minimum(i * length, N - length)
        rows = start + jnp.arange(length)
        weights = (rows >= i * length).astype(samples.X.dtype)
        if samples.weights is not None:
            weights *= lax.dynamic_slice_in_dim(samples.weights, start, length)
        x = jnp.moveaxis(lax.dynamic_slice_in_dim(samples.X, start, length) - samples.centre, 0, -1)
        used = weights > 0
        return step(carry, Chunk(jnp.where(used, x, 0), jnp.where(used, weights, 0), rows))

    return visit(0, carry) if length == N else lax.fori_loop(0, -(-N // length), visit, carry)


def map_rows(function: Callable[[Any], T], rows: Any, width: int) -> T:
    """Apply, by chunks, a function that takes rows on the last axis and gives them on the first."""
    first = jax.tree.leaves(rows)[0]
    N, length = len(first), chunk_length(len(first), width, first)

    def apply(chunk: Any) -> T:
        return function(jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), chunk))

    def cut(a: Array) -> Array:
        padded = jnp.pad(a, [(0, -N % length)] + [(0, 0)] * (a.ndim - 1), mode="edge")
        return padded.reshape(-1, length, *a.shape[1:])

    if length == N:
        return apply(rows)
    return jax.tree.map(
        lambda a: jax.lax.collapse(a, 0, 2)[:N], lax.map(apply, jax.tree.map(cut, rows))
    )


def survey(X: Float[Array, "N P D"], weights: Array | None) -> tuple[Samples, Survey]:
    """Check the samples, and centre them."""
    N, P, D = X.shape
    if N == 0:
        raise ValueError("X has no rows.")
    if weights is not None and weights.shape != (N,):
        raise ValueError(
            f"sample_weights must have shape {(N,)}, one for each row of X; got {weights.shape}."
        )
    mass = jnp.asarray(N, X.dtype) if weights is None else weights.sum()
    unfit = ~(jnp.isfinite(mass) & (mass > 0)) | (weights is not None and (weights < 0).any())
    # Measured from one of its own values, a constant column is exactly zero.
    anchor = X[0 if weights is None else jnp.argmax(weights)]
    still = lax.stop_gradient(Samples(X, weights, jnp.where(jnp.isfinite(anchor), anchor, 0)))

    def add(carry: tuple[Array, Array, Array], chunk: Chunk) -> tuple[Array, Array, Array]:
        share = chunk.weights / lax.stop_gradient(mass)
        bad = jnp.where(jnp.isfinite(chunk.x).all((0, 1)), N, chunk.rows).min()
        return carry[0] + chunk.x @ share, carry[1] + chunk.x**2 @ share, jnp.minimum(carry[2], bad)

    zeros = jnp.zeros((P, D), X.dtype)
    mean, square, bad = fold(add, (zeros, zeros, jnp.array(N, int)), still, 2 * P * D)
    status = first_failure(
        failure(Cause.NOT_WEIGHTS, unfit, "sample_weights"),
        failure_at(Cause.NOT_FINITE, jnp.where(bad < N, bad, jnp.inf), "X"),
        failure(Cause.OVERFLOW, ~jnp.isfinite(square).all()),
    )
    centre, variances = still.centre + mean, square - mean**2
    constant = variances <= (eps(X) * centre) ** 2
    floor = jnp.where(constant, _CONSTANT_VARIANCE, _FLOOR[X.dtype.itemsize] ** 2 * variances)
    return Samples(X, weights, centre), Survey(
        mass, jnp.where(constant, 1, variances), floor, status
    )
