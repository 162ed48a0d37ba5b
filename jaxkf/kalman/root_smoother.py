"""A square-root backward pass, for when the usual one cancels.

The usual pass subtracts from the filtered covariance, which fails where that is many orders
wider than the smoothed one: under a large prior, or late in a long gap. This one writes each
prediction error as S ξ with ξ standard normal, and reads from the filter's own orthogonalizations

    ξ[t] = E e[t] + B ξ[t+1] + rest η,

where η is independent of all the measurements. Going back, it only adds and multiplies.
"""

from typing import Any

import jax.numpy as jnp

from jaxkf.core.linalg import Matrix, eye, join, mm, tr, triangularize
from jaxkf.core.shortcut import shortcut
from jaxkf.kalman.forward import covariance_inputs
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import scan
from jaxkf.kalman.step import measure_roots


@shortcut
def smooth_by_roots(
    steps: Steps, S: Matrix, filtered: Matrix, e: Matrix, *, fast: bool
) -> tuple[Matrix, Matrix, Matrix]:
    """The smoothed means, covariances and lag-one covariances, from the first predicted root."""
    n, m = S.shape[0], e.shape[-3]

    def forward(S: Matrix, now: Any) -> tuple[Matrix, Any]:
        A, Q, H, R, observed = now
        L, rest, _ = measure_roots(join([S, eye(n, S)], -3), H, R.root, observed)
        x, xi = rest[m : m + n], rest[m + n :]
        rows = join([join([mm(A, x), Q.root]), join([xi, jnp.zeros_like(Q.root)])], -3)
        moved, rest, _ = triangularize(rows, n)
        return moved[:n], (S, moved[:n], L[m + n :], moved[n:], rest[n:])

    def backward(root: Matrix, now: Any) -> tuple[Matrix, Any]:
        S, S_next, _, B, rest = now
        shared = mm(B, root)
        earlier = triangularize(join([shared, rest]), n).L
        smoothed = mm(S, earlier)
        return earlier, (mm(smoothed, tr(smoothed)), mm(mm(S_next, root), tr(mm(S, shared))))

    def mean(xi: Matrix, now: Any) -> tuple[Matrix, Matrix]:
        (S, _, E, B, _), e = now
        return mm(E, e) + mm(B, xi), mm(S, mm(B, xi))

    links = scan(forward, S, covariance_inputs(steps))[1]
    covariances = scan(backward, eye(n, S), links, reverse=True)[1]
    moves = scan(mean, jnp.zeros_like(filtered[0]), (links, e), reverse=True)[1]
    return filtered + moves, *covariances
