"""One step of the covariance recursion, which every driver shares.

The mean is no part of it: covariances depend on which entries were measured but not on their
values, so series can share them and a recursion that has converged can stop.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core.fast_primal import fast_primal
from jaxkf.core.linalg import (
    Matrix,
    Triangular,
    compress,
    eye,
    join,
    mm,
    symmetric,
    tr,
    triangularize,
    whiten,
)


class Covariance(NamedTuple):
    """A covariance and, in the square-root form, S with S S' = cov.

    S keeps what rounding takes from `cov`. It has no derivative, as it would have none at a
    singular covariance: derivatives flow through `cov`.
    """

    cov: Matrix
    root: Matrix | None = None


class Update(NamedTuple):
    """What a measurement does. A missing entry has a zero column in K and V, and a pivot of 1."""

    P: Covariance
    K: Matrix
    V: Matrix
    """Lower triangular, with V'V the inverse of the innovation covariance C."""
    pivots: Matrix
    """The variance of each innovation given those before it. Their product is det C."""


def predict(P: Covariance, A: Matrix, Q: Covariance) -> Covariance:
    """A P A' + Q."""
    cov = mm(A, mm(P.cov, tr(A))) + Q.cov
    if P.root is None or Q.root is None:
        return Covariance(cov)
    return Covariance(cov, compress(join([mm(A, P.root), Q.root])))


def update(P: Covariance, H: Matrix, R: Covariance, observed: Matrix) -> Update:
    """K = P H' C⁻¹ and (I − K H) P, with C = H P H' + R, for the entries where `observed` is 1."""
    if P.root is not None:
        return _root_update(P, H, R, observed)
    HP = mm(H, P.cov)
    V, pivots = _whiten_observed(mm(HP, tr(H)) + R.cov, observed)
    K = tr(mm(tr(V), V, HP))
    JP = P.cov - mm(K, HP)
    # Joseph's form, rearranged so that it costs no product of two n × n matrices. It damps
    # asymmetry as it does any other error, so only the results need to be made symmetric.
    cov = JP - mm(mm(JP, tr(H)) - mm(K, R.cov), tr(K))
    return Update(Covariance(cov), K, V, pivots)


def _whiten_observed(C: Matrix, observed: Matrix) -> tuple[Matrix, Matrix]:
    V, pivots = whiten(jnp.where(observed * tr(observed) > 0, C, eye(C.shape[-2], C)))
    # XLA stores a quotient, where it would work out a product again for every use.
    return V / jnp.where(observed > 0, 1, jnp.inf), pivots


def measure_roots(S: Matrix, H: Matrix, R_root: Matrix, observed: Matrix) -> Triangular:
    """Condition the rows of S on a measurement of the states, which are its first rows."""
    m, n = H.shape[-3:-1]
    measurement = observed * join([mm(H, S[..., :n, :, :]), R_root])
    no_noise = jnp.zeros((S.shape[-3], R_root.shape[-2], 1), S.dtype)
    return triangularize(join([measurement, join([S, no_noise])], axis=-3), m)


@fast_primal
def _root_update(P: Covariance, H: Matrix, R: Covariance, observed: Matrix, fast: bool) -> Update:
    m = H.shape[-3]
    assert P.root is not None and R.root is not None
    found = measure_roots(*lax.stop_gradient((P.root, H, R.root, observed)))
    (V, deviations), S = found.whitening(), found.rest[..., m:, :, :]
    pivots = jnp.where(observed > 0, deviations**2, 1)
    exact = Update(Covariance(mm(S, tr(S)), S), mm(found.L[..., m:, :, :], V), V, pivots)
    return exact if fast else _attach_derivatives(exact, P.cov, H, R.cov)


def _attach_derivatives(at: Update, P: Matrix, H: Matrix, R: Matrix) -> Update:
    """The update as an exact function of P, H and R, expanded about its computed value."""
    J = eye(P.shape[-2], P) - mm(at.K, H)
    JP, KR = mm(J, P), mm(at.K, R)
    terms = (mm(H, P, tr(H)) + R, mm(JP, tr(H)) - KR, mm(JP, tr(J)) + mm(KR, tr(at.K)))
    dC, dG, dJoseph = jax.tree.map(lambda term: term - lax.stop_gradient(term), terms)
    turn, growth = whiten(eye(H.shape[-3], H) + symmetric(mm(at.V, dC, tr(at.V))))
    V = mm(turn, at.V)
    dK = mm(dG, tr(V), V)
    cov = at.P.cov + symmetric(dJoseph - mm(dK, tr(dG)))
    return Update(Covariance(cov, at.P.root), at.K + dK, V, at.pivots * growth)
