"""What the data say of the unknown starting values δ, and the moments with δ integrated out.

The whitened innovations are e [δ; 1], so δ solves a least-squares problem. It is solved by
orthogonalizing, never by normal equations, and rank is judged column by column, so no
threshold has units.

Orthogonalizing gives directions of δ, each a combination of columns. The *amplification* of one
is the length of its terms over the length of their sum, and multiplies every rounding error. A
direction is then one of three kinds:

- seen, if its amplification leaves enough digits;
- unseen, if its sum is no more than rounding and the columns in it are otherwise well apart,
  as with a state that is not measured yet, or two levels that are only measured together;
- unresolved otherwise. The sums of nearly collinear columns shrink from one direction to the
  next until rounding hides them, so one that vanishes after a small one proves nothing.

Whatever depends on an unresolved direction is reported as not yet determined, or as a failure.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxkf.core.gaussian import LOG_2PI, Gaussian
from jaxkf.core.linalg import Matrix, diagonal, eye, join, mm, squares, tr, triangularize
from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, first_failure


class Posterior(NamedTuple):
    """What the data say of δ."""

    mix: Matrix
    """A mean times this has the columns of a root of δ's covariance, then the best mean."""
    null: Matrix
    """Its rows are the directions of δ that the data have not seen, or zero."""
    log_volume: Matrix
    """½ ln det 2π Cov(δ), which integrating δ out adds to the log-likelihood."""
    unresolved: Matrix
    """Its rows are the sizes of the unresolved directions at one standard deviation, or zero."""
    null_terms: Matrix
    """For each row of `null`, the length of the terms that cancel in the innovations."""
    rounding: Matrix
    """The share of a length that rounding can have reached by this step."""


class Scales(NamedTuple):
    """The natural sizes against which a dependence on δ is judged to be zero."""

    states: Matrix
    """A standard deviation for each state. It is zero if no state is diffuse."""
    diffuse: np.ndarray
    """Which states are diffuse."""


def _rounding(like: Array, steps: int | Array, d: int) -> Array:
    """The share of a length that rounding can reach in so many steps, with d unknowns."""
    t = jnp.asarray(steps, like.dtype)
    # A rounded frequency drifts from an exact one, which in the end outgrows the steps' own errors.
    return jnp.minimum(2 * eps(like) * (t + d + 4 + t**1.5 / 32), eps(like) ** 0.5)


def _tolerated(like: Array) -> float:
    """The relative error that rounding, once amplified, may bring to a result."""
    return eps(like) ** 0.3


def as_rows(e: Matrix) -> Matrix:
    """A series of whitened innovations (T, m, columns, lanes), with one row for each column."""
    return tr(e.reshape(-1, *e.shape[-2:]))


def absorb(information: Matrix, more: Matrix, count: int | Array) -> tuple[Matrix, Matrix]:
    """Both sets of rows as one of d columns, and the residuals that those cannot hold.

    It drops only the rounding of the rows of step `count`, and leaves the rank to `solve`. A
    direction that grows slowly would lose its start otherwise.
    """
    d = more.shape[-3] - 1
    if d == 0:
        return information, more
    noise = 4 * eps(more) * jnp.sqrt(jnp.asarray(count, more.dtype))
    L, rest, _ = triangularize(join([information, more]), d, jnp.minimum(noise, eps(more) ** 0.7))
    return L, rest[..., d:, :, :]


def unexplained(information: Matrix, more: Matrix, count: int | Array) -> Matrix:
    """The part of more innovations, at step `count`, that δ cannot explain."""
    d = more.shape[-3] - 1
    negligible = _rounding(more, count, d)
    known = triangularize(information, d, negligible, reveal_rank=True).L
    return triangularize(join([known, more]), d, negligible, reveal_rank=True).rest[..., d:, :, :]


def solve(rows: Matrix, count: int | Array) -> tuple[Posterior, Matrix]:
    """Estimate δ from the whitened innovations of `count` steps, with one row for each column.

    Where the data leave directions unseen, this is the limit of the prior δ ~ N(0, κI). The second
    result is the row of whitened innovations at the estimate.
    """
    d = rows.shape[-3] - 1
    if d == 0:
        one, nothing = eye(1, rows), eye(1, rows)[:0, :0]
        return Posterior(one, nothing, 0 * one, nothing, nothing, nothing), rows
    negligible = _rounding(rows, count, d)
    L, rest, steps = triangularize(rows, d, negligible, reveal_rank=True)
    lengths = diagonal(L[..., :d, :, :])
    unresolved, terms = _judge(rows[..., :d, :, :], steps[..., :d, :, :], lengths, negligible)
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
    log_volume = -0.5 * log_det.sum(-3, keepdims=True)
    terms, rounding = jnp.where(seen, 0, terms), negligible * jnp.ones_like(log_volume)
    return Posterior(mix, null, log_volume, unresolved, terms, rounding), rest[..., d:, :, :]


def _judge(
    columns: Matrix, directions: Matrix, lengths: Matrix, negligible: Array
) -> tuple[Matrix, Matrix]:
    """The unresolved directions, and the length of the terms of every direction."""
    columns, directions, lengths = lax.stop_gradient((columns, directions, lengths))
    d, terms = columns.shape[-3], jnp.abs(directions) * tr(jnp.sqrt(squares(columns)))
    size, seen = jnp.sqrt(squares(terms)), lengths > 0
    lost = d * eps(size) * size > _tolerated(size) * lengths
    # For a direction that vanished, the amplification of each seen one that shares its columns.
    divisor = jnp.where(size > 0, size, 1)
    shared = mm(terms / divisor, tr(terms / jnp.where(seen, lengths, jnp.inf)))
    # Sums that shrink geometrically pass the square root of what is left of the last one. The
    # bound is lower for earlier columns, as successive ratios are not quite equal.
    left = jnp.sqrt(squares(mm(directions, columns))) / divisor
    left = jnp.maximum(left, jnp.minimum(negligible, eps(size) ** 0.7))
    earlier = np.tri(d, k=-1, dtype=bool)[..., None]
    gradual = (shared > jnp.where(earlier, left**-0.4, left**-0.5)).any(-2, keepdims=True)
    deviation = 1 / jnp.where(seen, lengths, eps(size) * size)
    return jnp.where(jnp.where(seen, lost, gradual), jnp.abs(directions) * deviation, 0), size


def with_hindsight(running: Posterior) -> Posterior:
    """The posteriors of successive steps, with doubt cast on directions that emerge gradually.

    A direction that is unresolved at a later step was not unseen before, only below rounding.
    """
    null, terms = lax.stop_gradient((running.null, running.null_terms))
    ever = (running.unresolved != 0).any(-2, keepdims=True)
    steps = np.arange(len(ever), dtype=np.int32)[:, None, None, None]
    hidden = (steps < jnp.where(ever, steps, 0).max(0)) & (terms > 0)
    sizes = jnp.abs(null) / (eps(null) * terms)
    return running._replace(unresolved=jnp.where(hidden, sizes, running.unresolved))


def likelihood_lost(
    posterior: Posterior, measurements: Array | float = np.inf
) -> Bool[Array, "..."]:
    """Whether the log-likelihood depends on an unresolved direction.

    A direction that vanished is in no doubt if each of the `measurements` has seen another.
    """
    unresolved = (posterior.unresolved != 0).any(-2, keepdims=True)
    seen = (posterior.null == 0).all(-2, keepdims=True)
    spare = seen.sum(-3, keepdims=True) < measurements
    return (unresolved & (seen | spare)).any(-3, keepdims=True)


def mixed(x: Matrix, posterior: Posterior) -> Matrix:
    """A mean with its columns changed from δ to δ's whitened error."""
    return x if x.shape[-2] == 1 else mm(x, posterior.mix)


def added_covariance(x: Matrix, y: Matrix) -> Matrix:
    """The covariance that δ's error adds between two mixed means."""
    return mm(x[..., :-1, :], tr(y[..., :-1, :]))


def unseen(x: Matrix, posterior: Posterior, scale: Matrix, units: Matrix) -> Bool[Array, "..."]:
    """Which rows of a mean still move with a direction of δ that the data have not seen.

    `scale` is the natural size of each row and `units` that of each entry of δ.
    """
    x, posterior = lax.stop_gradient((x, posterior))
    X, null = x[..., :-1, :], posterior.null
    size = (scale + jnp.sqrt(squares(X * tr(units)))) * tr(jnp.sqrt(squares(null / tr(units))))
    # A row that the data determine is a combination of theirs, and inherits their rounding.
    inherited = jnp.sqrt(squares(mixed(x, posterior)[..., :-1, :])) * tr(posterior.null_terms)
    allowed = jnp.minimum(posterior.rounding * (size + inherited), eps(x) ** 0.5 * size)
    return (jnp.abs(mm(X, tr(null))) > allowed).any(-2, keepdims=True)


def unresolved(x: Matrix, P: Matrix, posterior: Posterior) -> Bool[Array, "..."]:
    """Which rows of a mean, whose covariance given δ is P, an unresolved direction can spoil."""
    x, P, posterior = lax.stop_gradient((x, P, posterior))
    reach = mm(jnp.abs(x[..., :-1, :]), posterior.unresolved.sum(-3)[..., None, :])
    return reach > _tolerated(x) * jnp.sqrt(jnp.abs(diagonal(P)))


def marginal(
    x: Matrix, P: Matrix, posterior: Posterior, scales: Scales, H: Matrix | None = None
) -> Gaussian:
    """The moments with δ integrated out, in the users' layout.

    They are those of the states or, given H, of measurements. A row that is still diffuse, or
    unresolved, has infinite variance and zero covariance with the others.
    """
    if scales.diffuse.any():
        scale = scales.states if H is None else mm(jnp.abs(H), scales.states)
        units = scales.states[np.flatnonzero(scales.diffuse)]
        diffuse = unseen(x, posterior, scale, units) | unresolved(x, P, posterior)
        x = mixed(x, posterior)
        flat = jnp.where(eye(P.shape[-2], P) > 0, jnp.inf, 0)
        P = jnp.where(diffuse | tr(diffuse), flat, P + added_covariance(x, x))
    return Gaussian(x[..., -1, 0], jnp.broadcast_to(P, (*x.shape[:-2], *P.shape[-2:]))[..., 0])


def lost_despite_data(
    posterior: Posterior, observed: Matrix, *moments: tuple[Matrix, Matrix]
) -> Status:
    """A failure if a row of the moments (x, P) is unresolved, though the data should determine it.

    With fewer measurements than unknowns that move them, its infinite variance is the answer.
    """
    if posterior.null.size == 0:
        return first_failure()
    unmeasured = (posterior.null != 0).any(-2, keepdims=True) & (posterior.null_terms == 0)
    lost = jnp.stack([unresolved(x, P, posterior).any() for x, P in moments]).any()
    return failure(Cause.COLLINEAR, lost & (observed.sum() >= (~unmeasured).sum()))
