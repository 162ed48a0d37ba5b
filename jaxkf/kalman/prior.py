"""From a model's prior to the first predicted state."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkf.core.linalg import Matrix, diagonal, eye, join, mm, square_root, tr
from jaxkf.core.status import Cause, Status, failure, first_failure
from jaxkf.kalman.diffuse import Scales
from jaxkf.kalman.matrices import dense, varies
from jaxkf.kalman.model import Diagonal, StateSpaceModel, prior_of
from jaxkf.kalman.stationary import stationary
from jaxkf.kalman.step import Affine, Cov, Moments, predict_covariance
from jaxkf.kalman.system import checked, checked_covariance


def proper_prior(model: StateSpaceModel, first: Affine) -> tuple[Moments, Status]:
    """x0 and P0, with the stationary states solved for and no variance in the diffuse ones."""
    A, c, Q = first
    n, roots, prior = A.shape[0], Q.root is not None, prior_of(model)
    diffuse, steady = prior.masks(n)
    x, P, statuses = jnp.zeros_like(c), Cov(0 * eye(n, A), 0 * eye(n, A)), []
    if prior.cov is not None:
        given = ~(diffuse | steady)
        if isinstance(prior.cov, Diagonal):
            cov = Diagonal(jnp.where(given, prior.cov.variances, 0))
        else:
            cov = jnp.where(np.outer(given, given), prior.cov, 0)
        P, status = checked_covariance(cov, "P0", roots)
        statuses.append(status)
    cov, root = dense(P)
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
    return Moments(x, Cov(cov, root if roots else None)), first_failure(*statuses)


def natural_scale(transition: Affine, measurement: Affine) -> Matrix:
    """For each state, roughly the standard deviation that n measurements would leave it with."""
    (A, _, Q), (H, _, R) = lax.stop_gradient(dense((transition, measurement)))
    average = lambda a: a.mean(0) if varies(a) else a  # noqa: E731
    A, Q, R = map(average, (A, Q.cov, R.cov))

    def gramian(A: Matrix, C: Matrix) -> Matrix:
        return lax.fori_loop(0, len(A) - 1, lambda _, X: C + mm(A, X, tr(A)), C)

    reach = gramian(A, Q)
    noise = average(diagonal(mm(H, reach, tr(H)))) + diagonal(R)
    seen = diagonal(gramian(tr(A), average(mm(tr(H), H / jnp.where(noise > 0, noise, 1)))))
    unseen = jnp.where(diagonal(reach) > 0, diagonal(reach), 1)
    return jnp.sqrt(jnp.where(seen > 0, 1 / seen, unseen))


def make_diffuse(moments: Moments, scales: Scales) -> Moments:
    """Give a proper distribution a column for each unknown starting value.

    A flat prior is the same with any finite variance added. Adding one of the state's natural
    scale keeps the innovation covariance regular under exact measurements.
    """
    scale, mask = scales
    if not mask.any():
        return moments
    x, P = moments
    identity = eye(len(x), x)
    columns = identity[:, np.flatnonzero(mask)]
    root = scale * columns
    P = predict_covariance(P, identity, Cov(mm(root, tr(root)), root))
    return Moments(join([columns, x]), P)
