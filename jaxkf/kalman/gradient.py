"""The log-likelihood and its gradient, by one pass each way."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkf.core.linalg import Matrix, mm, symmetric, tr
from jaxkf.core.shortcut import shortcut
from jaxkf.kalman import blocks, diffuse
from jaxkf.kalman.backward import Factors, backward, curvatures, scores
from jaxkf.kalman.forward import Gains, Means, cut, forward, gains, means
from jaxkf.kalman.health import Health, log_determinant
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of
from jaxkf.kalman.start import Moments
from jaxkf.kalman.step import Covariance

# A history larger than this, in bytes, is computed again on the way back instead of kept.
_HISTORY = 2**25


class Evidence(NamedTuple):
    """The log-likelihood, and what is needed to judge it."""

    log_likelihood: Matrix
    health: Health
    e: Matrix


class _History(NamedTuple):
    """A block of the forward pass. Only the gradients of A and H need its states."""

    K: Matrix
    V: Matrix
    P: Matrix | None
    x: Matrix | None


def evidence(health: Health, e: Matrix, observed: Matrix) -> tuple[Evidence, diffuse.Solution]:
    """Sum up the blocks of a forward pass."""
    T = len(observed)
    health, e = blocks.merge((health._replace(floor=health.floor.max(0)), e), T)
    solution = diffuse.solve(diffuse.as_rows(e))
    value = solution.log_likelihood - 0.5 * log_determinant(health.pivots, observed)
    return Evidence(value, health, e[..., -1:, :]), solution


def _outer(a: Matrix, b: Matrix, like: Matrix) -> Matrix:
    """a b' at each step if `like` varies in time, else its sum over the steps."""
    if like.ndim > 3:
        return mm(a, tr(b))
    flat = lambda a: jnp.swapaxes(a, 1, 2).reshape(-1, a.shape[1], a.shape[3])  # noqa: E731
    return mm(tr(flat(a)), flat(b))


def _total(a: Matrix, like: Matrix) -> Matrix:
    return a if like.ndim > 3 else a.sum(0)


@shortcut
def value_and_gradient(
    steps: Steps, start: Moments, *, method: str, wanted: frozenset[str], fast: bool
) -> tuple[Evidence, dict[str, Matrix]]:
    """The evidence, and its gradient for those of A, c, Q, H, R, y, x and P that are wanted."""
    cut_steps = cut(steps, method, fast)
    (n, columns, _), (T, m, _, _) = start.x.shape, steps.y.shape
    states = bool(wanted & {"A", "H"})
    size = math.prod((T, m * (n + m) + states * n * (n + columns), lanes_of(steps, start)))
    keep = size * steps.y.dtype.itemsize <= _HISTORY or len(cut_steps.y) == 1

    def history(table: Gains, x: Matrix | None) -> _History:
        return _History(table.K, table.V, *((table.filtered, x) if states else (None, None)))

    def output(table: Gains, found: Means) -> tuple[Health, Matrix, Any]:
        checkpoint = jax.tree.map(lambda a: a[None], Moments(found.predicted[0], table.first))
        return table.health, found.e, history(table, found.filtered) if keep else checkpoint

    passed = forward(cut_steps, start, method, output)
    health, e, kept = passed.outputs
    result, solution = evidence(health, e, steps.observed)
    if not wanted:
        return result, {}

    def covariance_half(N: Covariance, block: Any) -> tuple[Covariance, Any]:
        now, (_, kept) = block
        table = None if keep else gains(jax.tree.map(lambda a: a[0], kept.P), now, method)[1]
        K, V, P, _ = kept if table is None else history(table, None)
        factors = Factors.of(now, K, V)
        first, each = curvatures(N, factors, method)
        lag = None if P is None else mm(now.A, P)
        return first, (table, factors, lag, _covariance_terms(now, factors, K, lag, each, wanted))

    def mean_half(r: Matrix, block: Any, tables: Any) -> tuple[Matrix, dict[str, Matrix]]:
        (now, (e, kept)), (table, factors, lag, terms) = block, tables
        e = diffuse.mixed(e, solution)
        first, each = scores(r, factors, e, method)
        smoothed = None
        if lag is not None:
            x = kept.x if keep else means(kept.x[0], now, table, method)[1].filtered
            smoothed = diffuse.mixed(x, solution) + mm(tr(lag), each)
        found = _mean_terms(now, factors, e, each, smoothed, wanted)
        return first, {name: term + terms.get(name, 0) for name, term in found.items()}

    N, r, terms, _ = backward(
        covariance_half, mean_half, cut_steps, start, (e, kept), passed.reused
    )
    gradient = {k: blocks.merge(a, T) if a.ndim > 4 else a.sum(0) for k, a in terms.items()}
    if "x" in wanted:
        gradient["x"] = r if columns == 1 else mm(r, tr(solution.mix))
    if "P" in wanted:
        gradient["P"] = 0.5 * (mm(r, tr(r)) - symmetric(N.cov))
    return result, gradient


def _covariance_terms(
    now: Steps, factors: Factors, K: Matrix, lag: Any, N: Matrix, wanted: frozenset[str]
) -> dict[str, Matrix]:
    """The part of each gradient that the values of the measurements do not move."""
    V, G = factors.V, factors.G
    GN = mm(tr(G), N)
    terms = {
        "A": lambda: -_outer(N, tr(lag), now.A),
        "Q": lambda: -0.5 * _total(N, now.Q.cov),
        "H": lambda: _outer(GN, tr(lag), now.H) - _total(tr(K), now.H),
        "R": lambda: -0.5 * _total(mm(tr(V), V) + mm(GN, G), now.R.cov),
    }
    return {name: term() for name, term in terms.items() if name in wanted}


def _mean_terms(
    now: Steps, factors: Factors, e: Matrix, r: Matrix, smoothed: Any, wanted: frozenset[str]
) -> dict[str, Matrix]:
    """The rest of each gradient. Products sum over the diffuse columns too."""
    u = mm(tr(factors.V), e) - mm(tr(factors.G), r)
    terms = {
        "A": lambda: _outer(r, smoothed, now.A),
        "c": lambda: _total(r[..., -1:, :], now.c),
        "Q": lambda: 0.5 * _outer(r, r, now.Q.cov),
        "H": lambda: _outer(u, smoothed, now.H),
        "R": lambda: 0.5 * _outer(u, u, now.R.cov),
        "y": lambda: -u[..., -1:, :],
    }
    return {name: term() for name, term in terms.items() if name in wanted}
