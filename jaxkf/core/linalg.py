"""Algebra on small matrices laid out as (..., rows, columns, lanes).

Leading axes are time. The last axis holds the members of a batch, and has length 1 where they
share a matrix or there is no batch: with it last, one vector instruction serves many members.
Small factorizations are array arithmetic, as a LAPACK call costs more than a whole filter step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import tuning
from jaxkf.core.product import Matrix, product, tr
from jaxkf.core.transforms import with_derivative


def mm(*factors: Matrix) -> Matrix:
    """The matrix product, taken from the left."""
    return functools.reduce(product, factors)


def stacked_mm(*factors: Float[Array, "... _rows _columns"]) -> Float[Array, "... _m _n"]:
    """`mm` for arrays without lanes. On stacks of small matrices it is far faster than `@`."""
    return mm(*(a[..., None] for a in factors))[..., 0]


def symmetric(a: Matrix) -> Matrix:
    """The symmetric part."""
    return a if a.shape[-2] == 1 else 0.5 * (a + tr(a))


def _pick(a: Matrix, i: int | Array, axis: int) -> Matrix:
    if isinstance(i, int):
        return lax.index_in_dim(a, i, axis)
    return lax.dynamic_index_in_dim(a, i, axis, allow_negative_indices=False)


def row(a: Matrix, i: int | Array) -> Matrix:
    """Row `i`, as a matrix."""
    return _pick(a, i, -3)


def column(a: Matrix, j: int | Array) -> Matrix:
    """Column `j`, as a matrix."""
    return _pick(a, j, -2)


def eye(n: int, like: Array) -> Matrix:
    """The identity, in the dtype of `like`."""
    return jnp.asarray(np.eye(n, dtype=like.dtype)[..., None])


def diagonal(a: Matrix) -> Matrix:
    """The diagonal, as a column."""
    n = a.shape[-2]
    flat = a.reshape(*a.shape[:-3], n * n, 1, a.shape[-1])
    return lax.slice_in_dim(flat, 0, n * n, n + 1, axis=-3)


def squares(a: Matrix) -> Matrix:
    """The sum of squares of each row, as a column."""
    rows = a[..., None, :, :]
    return mm(rows, tr(rows))[..., 0, :]


def join(parts: list[Matrix], axis: int = -2) -> Matrix:
    """Matrices side by side (or stacked, with axis -3), broadcast over time and lanes."""
    *stack, lanes = jnp.broadcast_shapes(*(a.shape[:-3] + a.shape[-1:] for a in parts))
    parts = [jnp.broadcast_to(a, (*stack, *a.shape[-3:-1], lanes)) for a in parts]
    return jnp.concatenate(parts, axis)


def in_lapack_layout(function: Callable[..., Array], *matrices: Matrix) -> Matrix:
    """Apply a `jnp.linalg` function, which wants its matrices on the last two axes."""
    return jnp.moveaxis(function(*(jnp.moveaxis(a, -1, -3) for a in matrices)), -3, -1)


def _sweep[T](step: Callable[[T, int | Array], T], start: T, count: int, few: float) -> T:
    """Run a step for each pivot: written out when there are few, else as a loop."""
    if count <= few:
        return functools.reduce(step, range(count), start)
    return lax.fori_loop(0, count, lambda i, state: step(state, i), start)


def _inverse_root(value: Array, keep: Array, otherwise: float) -> Array:
    return jnp.where(keep, lax.rsqrt(jnp.where(keep, value, 1)), otherwise)


@jax.jit
def whiten(C: Matrix) -> tuple[Matrix, Matrix]:
    """V, lower triangular with V C V' = I, and the pivots of C as a column.

    The pivots are conditional variances, and their product is det C. C is positive definite
    only if they are all positive; V is finite either way.
    """
    m = C.shape[-2]
    if tuning.should_call_lapack(m):
        return _whiten_by_lapack(C)
    order = np.arange(m)[:, None, None]

    def eliminate(rows: Matrix, i: int | Array) -> Matrix:
        pivot = column(row(rows, i), i)
        factor = jnp.where(order > i, column(rows, i), 0) / jnp.where(pivot > 0, pivot, jnp.inf)
        return rows - factor * row(rows, i)

    rows = _sweep(eliminate, join([C, eye(m, C)]), m - 1, tuning.unrolled_pivots())
    pivots = diagonal(rows[..., :m, :])
    return rows[..., m:, :] * _inverse_root(pivots, pivots > 0, 0), pivots


def _whiten_by_lapack(C: Matrix) -> tuple[Matrix, Matrix]:
    def factor(C: Array) -> tuple[Array, Array]:
        identity = jnp.eye(len(C), dtype=C.dtype)
        tried = jnp.linalg.cholesky(lax.stop_gradient(C))
        definite = jnp.isfinite(tried.diagonal()).all()
        like = jnp.linalg.cholesky(jnp.where(definite, C, identity))
        L = with_derivative(jnp.where(definite, tried, identity), like)
        V = jax.scipy.linalg.solve_triangular(L, identity, lower=True)
        # NaN in C stays NaN, so that overflow is not taken for a singular matrix.
        return V * definite, jnp.where(definite, L.diagonal() ** 2, 0 * C.diagonal())[:, None]

    # One matrix at a time stays in cache.
    stack = jnp.moveaxis(C, -1, -3)
    both = lax.map(factor, stack.reshape(-1, *stack.shape[-2:]))
    V, pivots = (jnp.moveaxis(a.reshape(*stack.shape[:-1], -1), -3, -1) for a in both)
    return V, pivots


def solve(M: Matrix, B: Matrix) -> Matrix:
    """M⁻¹ B, by Gauss-Jordan elimination with partial pivoting."""
    n = M.shape[-2]
    if not tuning.should_write_out_solve(n):
        return in_lapack_layout(jnp.linalg.solve, M, B)
    order = np.arange(n, dtype=M.dtype)[:, None, None]

    def eliminate(rows: Matrix, i: int) -> Matrix:
        size = jnp.where(order >= i, jnp.abs(lax.stop_gradient(column(rows, i))), -1)
        # XLA may compute `size` twice and round it differently, so no entry need equal the maximum.
        large = jnp.where(size >= 0.9 * size.max(-3, keepdims=True), order, n)
        chosen = order == large.min(-3, keepdims=True)
        pivots = jnp.where(chosen, rows, 0).sum(-3, keepdims=True)
        rows, pivots = jnp.where(chosen, row(rows, i), rows), pivots * (1 / column(pivots, i))
        return jnp.where(order == i, pivots, rows - column(rows, i) * pivots)

    return functools.reduce(eliminate, range(n), join([M, B]))[..., n:, :]


class Triangular(NamedTuple):
    """What Gram-Schmidt leaves: rows rows' = L L' + rest rest'."""

    L: Matrix
    rest: Matrix
    """What is left of each row, which is zero for those that were pivots."""
    steps: Matrix
    """The row operations: row i is the combination of pivot rows that was taken from row i."""

    def whitening(self) -> tuple[Matrix, Matrix]:
        """The inverse of the pivot rows' part of L, less empty pivots, and L's diagonal."""
        count = self.L.shape[-2]
        lengths = diagonal(self.L[..., :count, :, :])
        return self.steps[..., :count, :, :] / jnp.where(lengths > 0, lengths, jnp.inf), lengths


@functools.partial(jax.jit, static_argnums=1, static_argnames=("unroll", "reveal_rank"))
def triangularize(
    rows: Matrix, count: int, tolerance: Any = 0.0, unroll: bool = False, reveal_rank: bool = False
) -> Triangular:
    """Modified Gram-Schmidt on the first `count` rows, carrying the others along.

    A row of which no more than `tolerance` of its length is left gets a zero column in L. With
    `reveal_rank`, that length is of all the terms that cancelled, as each brings its rounding.
    `unroll` is faster on many lanes, and slower to compile.
    """
    total = rows.shape[-3]
    order, slots = np.arange(total)[:, None, None], np.arange(count)[:, None]
    info = jnp.finfo(rows.dtype)
    negligible = lax.stop_gradient(tolerance**2 * squares(rows))

    def eliminate(state: Triangular, i: int | Array) -> Triangular:
        products = mm(state.rest, tr(row(state.rest, i)))
        square, least = row(products, i), row(negligible, i)
        if reveal_rank:
            least = mm(row(state.steps, i) ** 2, negligible[..., :count, :, :])
        # Below tiny / eps, squares that matter to a length are flushed to zero.
        scale = _inverse_root(square, ~(square <= least + info.tiny / info.eps), 0)
        factor = jnp.where(order > i, products, 0) * scale**2
        return Triangular(
            jnp.where(slots == i, products * scale, state.L),
            jnp.where(order == i, 0, state.rest - factor * row(state.rest, i)),
            state.steps - factor * row(state.steps, i),
        )

    shape = (*rows.shape[:-2], count, rows.shape[-1])
    identity = jnp.broadcast_to(eye(total, rows)[:, :count], shape)
    start = Triangular(jnp.zeros_like(identity), rows, identity)
    return _sweep(eliminate, start, count, tuning.unrolled_gram_schmidt(unroll))


def compress(rows: Matrix) -> Matrix:
    """L, square and lower triangular, with L L' = rows rows'. It has no derivative."""
    rows, n = lax.stop_gradient(rows), rows.shape[-3]
    if rows.ndim > 3 or rows.shape[-1] > 1 or not tuning.should_call_lapack(n):
        return triangularize(rows, n).L
    L = jnp.linalg.qr(rows[..., 0].T, "r").T
    return (L * jnp.where(L.diagonal() < 0, -1, 1))[..., None]


@jax.jit
def square_root(P: Matrix) -> Matrix:
    """S with S S' = P, for P positive semidefinite: Cholesky's factor where that is stable."""
    n = P.shape[-2]
    order = np.arange(n)[:, None, None]
    variances = diagonal(lax.stop_gradient(P))

    def eliminate(state: tuple[Matrix, Matrix], i: int | Array) -> tuple[Matrix, Matrix]:
        S, rest = state
        left = diagonal(lax.stop_gradient(rest)) / jnp.where(variances > 0, variances, jnp.inf)
        most = left.max(-3, keepdims=True)
        # The first adequate pivot, not the largest: a tie must not make S jump with P.
        chosen = order == jnp.argmax(left >= most / 64, axis=-3, keepdims=True)
        pivots = mm(rest, chosen.astype(P.dtype))
        pivot = (pivots * chosen).sum(-3, keepdims=True)
        s = pivots * _inverse_root(pivot, most > 2 * jnp.finfo(P.dtype).eps, 0)
        rest = jnp.where(chosen | tr(chosen), 0, rest - s * tr(s))
        return jnp.where(order[..., 0] == i, s, S), rest

    return _sweep(eliminate, (jnp.zeros_like(P), P), n, tuning.unrolled_gram_schmidt(False))[0]
