"""The covariance recursion as an associative scan (Särkkä and García-Fernández, 2021)."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxkf.core.linalg import Matrix, eye, in_lapack_layout, join, mm, symmetric, tr
from jaxkf.kalman.recurrences import lanes_of, prefixes, widen
from jaxkf.kalman.step import Covariance, update


class _Span(NamedTuple):
    """A stretch of steps, as the map P → A (I + P J)⁻¹ P A' + C of filtered covariances."""

    A: Matrix
    C: Matrix
    J: Matrix


def _compose(first: _Span, then: _Span) -> _Span:
    n = first.A.shape[-2]
    coupling = eye(n, first.A) + mm(first.C, then.J)
    solved = in_lapack_layout(jnp.linalg.solve, coupling, join([first.A, first.C]))
    A, C = solved[..., :n, :], solved[..., n:, :]
    return _Span(
        mm(then.A, A),
        symmetric(mm(then.A, C, tr(then.A))) + then.C,
        symmetric(mm(tr(A), then.J, first.A)) + first.J,
    )


def filtered_covariances(
    P: Matrix, A: Matrix, Q: Matrix, H: Matrix, R: Matrix, observed: Matrix
) -> Matrix:
    """Every filtered covariance, from the first predicted one; A[t] and Q[t] lead out of step t.

    The result is wrong where H Q H' + R is singular, so the caller must check it.
    """
    first = jnp.arange(len(observed))[:, None, None, None] == 0
    into = lambda a: jnp.roll(a, 1, axis=0) if a.ndim > 3 else a  # noqa: E731
    A, Q = jnp.where(first, 0, into(A)), jnp.where(first, P, into(Q))
    step = update(Covariance(Q), H, Covariance(R), observed)
    HA = mm(H, A)
    seen = mm(step.V, HA)
    spans = _Span(A - mm(step.K, HA), step.P.cov, mm(tr(seen), seen))
    return prefixes(_compose, widen(spans, lanes_of(spans))).C
