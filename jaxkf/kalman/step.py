"""One step of the Kalman filter: the prediction, the update and the log-likelihood's term.

    predict   x ← A x + c                 P ← A P A' + Q
    update    ν = z − H x − d             C = H P H' + R             K = P H' C⁻¹
              x ← x + K ν                 P ← (I − K H) P
    term      −½ (ln det 2πC + ν' C⁻¹ ν)

Here Q and R stand for the model's W Q W' and U R U'. The covariances depend on which entries were
measured but not on their values. So that half can also be called alone, by the solvers that share
it among series or stop it once it has converged.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkf.core import tuning
from jaxkf.core.fast_primal import fast_primal
from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.linalg import (
    Matrix,
    compress,
    eye,
    join,
    mm,
    squares,
    symmetric,
    tr,
    triangularize,
    whiten,
)


class Cov(NamedTuple):
    """A covariance and, in the square-root form, a root S with S S' = cov.

    S keeps the digits that rounding takes from `cov`. It has no derivative, as it would have none
    at a singular covariance: derivatives flow through `cov`.
    """

    cov: Any
    root: Any = None


class Moments(NamedTuple):
    """The mean and the covariance of a state.

    With diffuse states, x has a column for its dependence on each unknown starting value, and then
    the column that the data move (de Jong, 1991). See `diffuse.py`.
    """

    x: Matrix
    P: Cov


class Affine(NamedTuple):
    """x → matrix x + offset + noise. A transition is (A, c, Q), and a measurement (H, d, R)."""

    matrix: Any
    offset: Matrix
    noise: Cov


class Gain(NamedTuple):
    """The covariance half of an update. A missing entry has a zero column in K and V."""

    P: Cov
    C: Matrix
    K: Matrix
    V: Matrix
    """Lower triangular, with V'V = C⁻¹."""
    pivots: Matrix
    """The variance of each innovation given those before it, or 1. Their product is det C."""


class Update(NamedTuple):
    """What a measurement does to a state."""

    moments: Moments
    gain: Gain
    e: Matrix
    """The whitened innovation V ν."""


def predict(moments: Moments, transition: Affine) -> Moments:
    """The next state, before its measurement."""
    (x, P), (A, c, Q) = moments, transition
    return Moments(mm(A, x) + as_mean(c, x), predict_covariance(P, A, Q))


def update(moments: Moments, measurement: Affine, z: Matrix, observed: Matrix) -> Update:
    """The state given z. `observed` is 1 for each entry of z that was measured, and else 0."""
    (x, P), (H, d, R) = moments, measurement
    gain = update_covariance(P, H, R, observed)
    x, e = update_mean(x, H, z - d, gain.K, gain.V)
    return Update(Moments(x, gain.P), gain, e)


def log_likelihood(pivots: Matrix, observed: Matrix, e: Matrix) -> Matrix:
    """−½ (ln det 2πC + ν' C⁻¹ ν), summed over any steps. The row e holds all of their V ν."""
    return -0.5 * (log_determinant(pivots, observed) + squares(e))


def log_determinant(pivots: Matrix, observed: Matrix) -> Matrix:
    """ln det 2πC over the measured entries, summed over any steps."""
    terms = jnp.log(jnp.where(pivots > 0, pivots, 1)) + LOG_2PI * observed
    return terms.reshape(-1, 1, 1, terms.shape[-1]).sum(0)


def as_mean(vector: Matrix, like: Matrix) -> Matrix:
    """A known vector, in the last column of a mean that has diffuse columns too."""
    columns = like.shape[-2]
    return vector if columns == 1 else vector * (np.arange(columns)[:, None] == columns - 1)


def innovation(x: Matrix, H: Matrix, y: Matrix) -> Matrix:
    """ν = y − H x, for y = z − d."""
    return as_mean(y, x) - mm(H, x)


def update_mean(x: Matrix, H: Matrix, y: Matrix, K: Matrix, V: Matrix) -> tuple[Matrix, Matrix]:
    """x + K ν and V ν."""
    nu = innovation(x, H, y)
    return x + mm(K, nu), mm(V, nu)


def predict_covariance(P: Cov, A: Matrix, Q: Cov) -> Cov:
    """A P A' + Q."""
    cov = mm(A, mm(P.cov, tr(A))) + Q.cov
    return Cov(cov, None if P.root is None else compress(join([mm(A, P.root), Q.root])))


def innovation_covariance(P: Matrix, H: Matrix, R: Matrix) -> Matrix:
    """C = H P H' + R."""
    return mm(H, P, tr(H)) + R


def update_covariance(P: Cov, H: Matrix, R: Cov, observed: Matrix) -> Gain:
    """K = P H' C⁻¹ and (I − K H) P, for the entries that were observed."""
    C = innovation_covariance(P.cov, H, R.cov)
    if P.root is not None:
        P, K, V, pivots = _update_root(P, H, R, observed)
        return Gain(P, C, K, V, pivots)
    V, pivots = whiten(jnp.where(observed * tr(observed) > 0, C, eye(C.shape[-2], C)))
    V, HP = tuning.stored_mask(V, observed), mm(H, P.cov)
    K = tr(mm(tr(V), V, HP))
    # Joseph's form J P J' + K R K' with J = I − K H, rearranged to need no product of two n × n
    # matrices. It damps asymmetry like any other error, so only results are made symmetric.
    JP = P.cov - mm(K, HP)
    return Gain(Cov(JP - mm(mm(JP, tr(H)) - mm(K, R.cov), tr(K))), C, K, V, pivots)


@fast_primal
def _update_root(
    P: Cov, H: Matrix, R: Cov, observed: Matrix, *, fast: bool
) -> tuple[Cov, Matrix, Matrix, Matrix]:
    """P, K, V and the pivots, by orthogonalizing the rows of [[H S, √R], [S, 0]]."""
    S, fixed_H, root_R = lax.stop_gradient((P.root, H, R.root))
    m, no_noise = H.shape[-3], jnp.zeros((S.shape[-3], root_R.shape[-2], 1), S.dtype)
    rows = [lax.stop_gradient(observed) * join([mm(fixed_H, S), root_R]), join([S, no_noise])]
    factor = triangularize(join(rows, axis=-3), m)
    (V, deviations), S = factor.whitening(), factor.rest[..., m:, :, :]
    K, pivots = mm(factor.L[..., m:, :, :], V), jnp.where(observed > 0, deviations**2, 1)
    cov = mm(S, tr(S))
    if fast:
        return Cov(cov, S), K, V, pivots

    # The roots have no derivative. So for one, the update is written as an exact function of P, H
    # and R, expanded about the values just computed. Each d is zero, with its term's derivative.
    J = eye(S.shape[-3], S) - mm(K, H)
    JP, KR = mm(J, P.cov), mm(K, R.cov)
    joseph = mm(JP, tr(J)) + mm(KR, tr(K))
    terms = innovation_covariance(P.cov, H, R.cov), mm(JP, tr(H)) - KR, joseph
    dC, dG, dJoseph = jax.tree.map(lambda term: term - lax.stop_gradient(term), terms)
    turn, growth = whiten(eye(m, H) + symmetric(mm(V, dC, tr(V))))
    V = mm(turn, V)
    dK = mm(dG, tr(V), V)
    return Cov(cov + symmetric(dJoseph - mm(dK, tr(dG))), S), K + dK, V, pivots * growth
