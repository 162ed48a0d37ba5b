"""The log-likelihood and its gradient, by one pass each way."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core.linalg import Matrix, mm, symmetric, tr
from jaxkf.kalman import blocks, diffuse, wide
from jaxkf.kalman.backward import backward, curvatures, scores
from jaxkf.kalman.batches import over_series
from jaxkf.kalman.forward import (
    Factors,
    Gains,
    Means,
    covariance_inputs,
    cut,
    forward,
    gains,
    repeated,
)
from jaxkf.kalman.health import Health, log_determinant
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of
from jaxkf.kalman.start import Moments
from jaxkf.kalman.step import Covariance

# A history is kept if it is small, and computed again on the way back if it is large. Between
# these sizes, in bytes, it is kept unless a steady state will make computing it again cheap.
_SMALL_HISTORY, _LARGE_HISTORY = 2**25, 2**28


class Evidence(NamedTuple):
    """The log-likelihood, and what is needed to judge it."""

    log_likelihood: Matrix
    health: Health
    e: Matrix
    lost: Matrix
    """1 if the log-likelihood is lost to nearly collinear diffuse states."""


def evidence(health: Health, e: Matrix, observed: Matrix) -> tuple[Evidence, diffuse.Solution]:
    """Sum up the blocks of a forward pass."""
    T = len(observed)
    health, e = blocks.merge((health._replace(floor=health.floor.max(0)), e), T)
    solution = diffuse.solve(diffuse.as_rows(e), T)
    value = solution.log_likelihood - 0.5 * log_determinant(health.pivots, observed)
    lost = diffuse.likelihood_lost(solution, observed.sum((0, 1)))
    return Evidence(value, health, e[..., -1:, :], lost.astype(value.dtype)), solution


def differentiable(steps: Steps, start: Moments) -> dict[str, Any]:
    """The arrays that have a gradient, by name."""
    A, c, Q, H, R, y, _ = steps
    return {"A": A, "c": c, "Q": Q.cov, "H": H, "R": R.cov, "y": y, "x": start.x, "P": start.P.cov}


def _outer(a: Matrix, b: Matrix, like: Matrix) -> Matrix:
    """a b' at each step if `like` varies in time, else its sum over the steps."""
    if like.ndim > 3:
        return mm(a, tr(b))
    if lanes_of(a, b) > 1:
        return mm(tr(jnp.moveaxis(a, 2, 0)), jnp.moveaxis(b, 2, 0)).sum(0)
    # Alone, a series is best served by one long product.
    flat = lambda a: jnp.swapaxes(a, 1, 2).reshape(-1, a.shape[1], a.shape[3])  # noqa: E731
    return mm(tr(flat(a)), flat(b))


def _total(a: Matrix, like: Matrix) -> Matrix:
    if like.ndim > 3:
        return a
    # As a product, since XLA:CPU sums along a leading axis several times more slowly.
    ones = jnp.ones((1, len(a), 1), a.dtype)
    return mm(ones, a.reshape(len(a), -1, a.shape[-1])).reshape(a.shape[1:])


@over_series
def value_and_gradient(
    steps: Steps, start: Moments, *, method: str, wanted: frozenset[str], diagonal: bool, fast: bool
) -> tuple[Evidence, dict[str, Matrix]]:
    """The evidence, and its gradient for those of A, c, Q, H, R, y, x and P that are wanted.

    `diagonal` says that R is, so that only the diagonal of its gradient matters.
    """
    plain = functools.partial(_within_memory, start=start, method=method, fast=fast)
    if not (fast and diagonal and wide.pays(steps)):
        return plain(steps, wanted=wanted)
    few = wide.collapse(steps, start)
    return wide.if_sound(
        steps, few, few.gradient(plain, wanted), lambda: plain(steps, wanted=wanted)
    )


def _within_memory(
    steps: Steps, start: Moments, wanted: frozenset[str], *, method: str, fast: bool
) -> tuple[Evidence, dict[str, Matrix]]:
    cut_steps = cut(steps, method, fast)
    (n, _, _), (T, m, _, _) = start.x.shape, steps.y.shape
    numbers = (
        T
        * (m * (n + m) + bool(wanted & {"A", "H"}) * n * n)
        * lanes_of(covariance_inputs(steps), start.P)
    )
    size = numbers * steps.y.dtype.itemsize
    passes = functools.partial(_both_passes, cut_steps, start, steps.observed, method, wanted)
    if size <= _SMALL_HISTORY or len(cut_steps.y) == 1 or not wanted:
        return passes(keep=True)
    repeats = repeated(cut_steps)
    if size > _LARGE_HISTORY or repeats is None:
        return passes(keep=size <= _LARGE_HISTORY)
    return lax.cond(repeats.mean() > 0.5, lambda: passes(keep=False), lambda: passes(keep=True))


def _both_passes(
    cut_steps: Steps,
    start: Moments,
    observed: Matrix,
    method: str,
    wanted: frozenset[str],
    keep: bool,
) -> tuple[Evidence, dict[str, Matrix]]:
    T, columns, states = len(observed), start.x.shape[1], bool(wanted & {"A", "H"})

    # Only the gradients of A and H need the states.
    def history(table: Gains) -> tuple[Matrix, Matrix, Matrix | None]:
        return table.factors.K, table.factors.V, table.filtered if states else None

    def of_gains(table: Gains) -> tuple[Health, Any]:
        return table.health, history(table) if keep else jax.tree.map(
            lambda a: a[None], table.first
        )

    def of_means(found: Means) -> tuple[Matrix, Matrix | None]:
        return found.e, found.filtered if states else None

    passed = forward(cut_steps, start, method, of_gains, of_means)
    (health, kept), (e, x) = passed.outputs
    result, solution = evidence(health, e, observed)
    if not wanted:
        return result, {}

    def covariance_half(N: Covariance, block: Any) -> tuple[Covariance, Any]:
        now, (kept, _, _) = block
        K, V, P = (
            kept if keep else history(gains(jax.tree.map(lambda a: a[0], kept), now, method)[1])
        )
        factors = Factors.of(now, K, V)
        first, each = curvatures(N, now.H, factors, method)
        lag = None if P is None else mm(now.A, P)
        return first, (factors, lag, _covariance_terms(now, factors, lag, each, wanted))

    def mean_half(r: Matrix, block: Any, table: Any) -> tuple[Matrix, dict[str, Matrix]]:
        (now, (_, e, x)), (factors, lag, terms) = block, table
        e = diffuse.mixed(e, solution)
        first, each = scores(r, now.H, factors, e, method)
        smoothed = None if lag is None else diffuse.mixed(x, solution) + tr(mm(tr(each), lag))
        found = _mean_terms(now, factors, e, each, smoothed, wanted)
        return first, {name: term + terms.get(name, 0) for name, term in found.items()}

    N, r, terms, _ = backward(
        covariance_half, mean_half, cut_steps, start, (kept, e, x), passed.reused, T
    )
    given = differentiable(cut_steps, start)
    gradient = {k: a if given[k].ndim > 3 else a.sum(0) for k, a in terms.items()}
    if "x" in wanted:
        gradient["x"] = r if columns == 1 else mm(r, tr(solution.mix))
    if "P" in wanted:
        gradient["P"] = 0.5 * (mm(r, tr(r)) - symmetric(N.cov))
    return result, gradient


def _covariance_terms(
    now: Steps, factors: Factors, lag: Any, N: Matrix, wanted: frozenset[str]
) -> dict[str, Matrix]:
    """The part of each gradient that the values of the measurements do not move."""
    K, V, G, _ = factors
    GN = tr(mm(N, G))
    terms = {
        "A": lambda: -_outer(tr(N), tr(lag), now.A),
        "Q": lambda: -0.5 * _total(N, now.Q.cov),
        "H": lambda: _outer(GN, tr(lag), now.H) - _total(tr(K), now.H),
        "R": lambda: -0.5 * (_outer(tr(V), tr(V), now.R.cov) + _outer(GN, tr(G), now.R.cov)),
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
