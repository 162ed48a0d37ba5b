"""What the data say of the unknown starting values δ, and the moments with δ integrated out.

The whitened innovations are e [δ; 1], so δ solves a least-squares problem. It is solved by
orthogonalizing, never by normal equations, and rank is judged column by column, so no
threshold has units.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxkf.core.gaussian import LOG_2PI, Gaussian
from jaxkf.core.linalg import Matrix, diagonal, eye, join, mm, squares, tr, triangularize
from jaxkf.core.precision import eps


class Solution(NamedTuple):
    """The posterior of δ."""

    mix: Matrix
    """A mean times this has the columns of a root of δ's covariance, then the best mean."""
    null: Matrix
    """Its rows are the directions of δ that the data have not seen, or zero."""
    log_likelihood: Matrix
    """The part of the log-likelihood that depends on the innovations."""


def _negligible(like: Array) -> float:
    """The share of a length that is taken for accumulated rounding."""
    return eps(like) ** 0.7


def as_rows(e: Matrix) -> Matrix:
    """A series of whitened innovations (T, m, columns, lanes), with one row for each column."""
    return tr(e.reshape(-1, *e.shape[-2:]))


def absorb(information: Matrix, more: Matrix) -> tuple[Matrix, Matrix]:
    """Both sets of rows as one of d columns, and the sum of squares that δ cannot explain."""
    d = more.shape[-3] - 1
    if d == 0:
        return information, squares(more)
    L, rest, _ = triangularize(join([information, more]), d, _negligible(more))
    return L, squares(rest[..., d:, :, :])


def solve(rows: Matrix) -> Solution:
    """Estimate δ from the whitened innovations, given with one row for each column.

    Where the data leave directions unseen, this is the limit of the prior δ ~ N(0, κI).
    """
    d = rows.shape[-3] - 1
    if d == 0:
        return Solution(eye(1, rows), eye(1, rows)[:0, :0], -0.5 * squares(rows))
    L, rest, steps = triangularize(rows, d, _negligible(rows))
    lengths = diagonal(L[..., :d, :, :])
    seen = lengths > 0
    lengths = jnp.where(seen, lengths, 1)
    log_det = jnp.where(seen, 2 * jnp.log(lengths) - LOG_2PI, 0)
    null = jnp.where(seen, 0, steps[..., :d, :, :])
    estimate = join([jnp.where(seen, steps[..., :d, :, :] / lengths, 0), steps[..., d:, :, :]], -3)
    if d > 1:
        # Of all solutions take the shortest, and of the determinant that of the seen part.
        L, shortest, _ = triangularize(join([null, estimate], -3), d)
        estimate = shortest[..., d:, :, :]
        log_det += 2 * jnp.log(jnp.where(seen, 1, diagonal(L[..., :d, :, :])))
    mix = join([tr(estimate), eye(d + 1, rows)[d:]], -3)
    misfit = squares(rest[..., d:, :, :]) + log_det.sum(-3, keepdims=True)
    return Solution(mix, null, -0.5 * misfit)


def mixed(x: Matrix, solution: Solution) -> Matrix:
    """A mean with its columns changed from δ to δ's whitened error."""
    return x if x.shape[-2] == 1 else mm(x, solution.mix)


def spread(x: Matrix, y: Matrix) -> Matrix:
    """The covariance that δ's error adds between two mixed means."""
    return mm(x[..., :-1, :], tr(y[..., :-1, :]))


def unseen(x: Matrix, solution: Solution, scale: Matrix, units: Matrix) -> Bool[Array, "..."]:
    """Which rows of a mean still move with a direction of δ that the data have not seen.

    `scale` is the natural size of each row and `units` that of each entry of δ.
    """
    X, null = lax.stop_gradient((x[..., :-1, :], solution.null))
    size = (scale + jnp.sqrt(squares(X * tr(units)))) * tr(jnp.sqrt(squares(null / tr(units))))
    return (jnp.abs(mm(X, tr(null))) > eps(x) ** 0.5 * size).any(-2, keepdims=True)


def marginal(
    x: Matrix, P: Matrix, solution: Solution, scale: Matrix | None, units: Matrix | None
) -> Gaussian:
    """The moments with δ integrated out, in the users' layout.

    A row that is still diffuse has infinite variance, and zero covariance with the others.
    """
    if scale is not None and units is not None:
        diffuse = unseen(x, solution, scale, units)
        x = mixed(x, solution)
        flat = jnp.where(eye(P.shape[-2], P) > 0, jnp.inf, 0)
        P = jnp.where(diffuse | tr(diffuse), flat, P + spread(x, x))
    return Gaussian(x[..., -1, 0], jnp.broadcast_to(P, (*x.shape[:-2], *P.shape[-2:]))[..., 0])
