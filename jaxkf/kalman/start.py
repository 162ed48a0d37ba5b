"""From a model's prior to the first predicted state.

Diffuse states are handled as de Jong does: the mean is a matrix, with a column for its
dependence on each unknown starting value, and last the column that the data move.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkf.core.linalg import Matrix, diagonal, eye, join, mm, square_root, tr
from jaxkf.core.status import Cause, Status, failure, first_failure
from jaxkf.kalman.model import Diagonal, StateSpaceModel, prior_of
from jaxkf.kalman.stationary import stationary
from jaxkf.kalman.step import Covariance, predict
from jaxkf.kalman.system import Affine, checked, checked_covariance, varies


class Moments(NamedTuple):
    """The distribution of a state, given the unknown starting values."""

    x: Matrix
    P: Covariance


def first_row(transition: Affine) -> Affine:
    """The transition that leads to the first measurement."""
    return jax.tree.map(lambda a: a[0] if varies(a) else a, transition)


def into_and_out(transition: Affine) -> tuple[Affine, Affine]:
    """The transition into the first step, and those out of each step; the last is not used."""
    arrays, structure = jax.tree.flatten(transition)
    first, out = zip(*(_rotated(a) if varies(a) else (a, a) for a in arrays), strict=True)
    return jax.tree.unflatten(structure, first), jax.tree.unflatten(structure, out)


@jax.custom_jvp
def _rotated(a: Matrix) -> tuple[Matrix, Matrix]:
    rotated = a.at[(jnp.arange(len(a)) + 1) % len(a)].get(mode="promise_in_bounds")
    return rotated[-1], rotated


@_rotated.defjvp
def _rotated_jvp(primals: Any, tangents: Any) -> Any:
    # Written so that the gradient is a gather and a select, which need no copies of their own.
    a, order = tangents[0], jnp.arange(len(tangents[0]))
    first = jnp.where(order[:, None, None, None] == 0, a, 0).sum(0)
    places = jnp.zeros_like(a).at[(order - 1) % len(a)]
    return _rotated(*primals), (first, places.add(a, unique_indices=True, mode="promise_in_bounds"))


def proper_prior(model: StateSpaceModel, first: Affine) -> tuple[Moments, Status]:
    """x0 and P0, with the stationary states solved for and no variance in the diffuse ones."""
    A, c, Q = first
    n, roots, prior = A.shape[0], Q.root is not None, prior_of(model)
    diffuse, steady = prior.masks(n)
    x, P, statuses = jnp.zeros_like(c), Covariance(0 * eye(n, A), 0 * eye(n, A)), []
    if prior.cov is not None:
        given = ~(diffuse | steady)
        if isinstance(prior.cov, Diagonal):
            cov = Diagonal(jnp.where(given, prior.cov.variances, 0))
        else:
            cov = jnp.where(np.outer(given, given), prior.cov, 0)
        P, status = checked_covariance(cov, "P0", roots)
        statuses.append(status)
    cov, root = P
    if steady.any():
        pick = eye(n, A)[np.flatnonzero(steady)]
        rows = mm(pick, A)
        mean, block, stable = stationary(mm(rows, tr(pick)), mm(pick, c), mm(pick, Q.cov, tr(pick)))
        x, cov = mm(tr(pick), mean), cov + mm(tr(pick), block, pick)
        root = square_root(lax.stop_gradient(cov)) if roots else None
        statuses.append(failure(Cause.NOT_STATIONARY, ~stable))
        statuses.append(failure(Cause.COUPLED, (rows * ~steady[:, None] != 0).any()))
    if model.x0 is not None:
        x, status = checked(model.x0, "x0")
        statuses.append(status)
    return Moments(x, Covariance(cov, root if roots else None)), first_failure(*statuses)


def natural_scale(transition: Affine, measurement: Affine) -> Matrix:
    """For each state, roughly the standard deviation that n measurements would leave it with."""
    average = lambda a: lax.stop_gradient(a.mean(0) if varies(a) else a)  # noqa: E731
    A, Q, R = map(average, (transition.matrix, transition.noise.cov, measurement.noise.cov))
    H = lax.stop_gradient(measurement.matrix)
    n = A.shape[0]

    def gramian(A: Matrix, C: Matrix) -> Matrix:
        return lax.fori_loop(0, n - 1, lambda _, X: C + mm(A, X, tr(A)), C)

    reach = gramian(A, Q)
    noise = average(diagonal(mm(H, reach, tr(H)))) + diagonal(R)
    seen = diagonal(gramian(tr(A), average(mm(tr(H), H / jnp.where(noise > 0, noise, 1)))))
    unseen = jnp.where(diagonal(reach) > 0, diagonal(reach), 1)
    return jnp.sqrt(jnp.where(seen > 0, 1 / seen, unseen))


def advance(moments: Moments, transition: Affine) -> Moments:
    """The prediction of a state's mean and covariance."""
    A, c, Q = transition
    x = mm(A, moments.x) + in_last_column(c, moments.x.shape[-2])
    return Moments(x, predict(moments.P, A, Q))


def make_diffuse(moments: Moments, mask: np.ndarray, scale: Matrix | None) -> Moments:
    """Add the unknown starting values to a proper distribution.

    A flat prior is the same with any finite variance added. Adding one of natural size keeps
    the innovation covariance regular under exact measurements.
    """
    if scale is None or not mask.any():
        return moments
    x, P = moments
    identity = eye(x.shape[0], x)
    columns = identity[:, np.flatnonzero(mask)]
    root = scale * columns
    return Moments(join([columns, x]), predict(P, identity, Covariance(mm(root, tr(root)), root)))


def in_last_column(vector: Matrix, columns: int) -> Matrix:
    """A known vector, as a mean with diffuse columns."""
    if columns == 1:
        return vector
    return jnp.where(np.arange(columns)[:, None] == columns - 1, vector, 0)
