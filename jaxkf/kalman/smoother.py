"""Each state given the whole series."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.linalg import Matrix, diagonal, mm, symmetric, tr
from jaxkf.core.precision import compiled, eps
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure
from jaxkf.core.transforms import repair, with_derivative
from jaxkf.kalman import diffuse, wide
from jaxkf.kalman.backward import backward, curvatures, scores
from jaxkf.kalman.batches import over_series
from jaxkf.kalman.filter import States
from jaxkf.kalman.forward import Factors, Gains, cut, forward
from jaxkf.kalman.gradient import Evidence, evidence
from jaxkf.kalman.likelihood import status_of
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.problem import Method, Steps, as_series, choose, prepare
from jaxkf.kalman.root_smoother import smooth_by_roots
from jaxkf.kalman.start import Moments
from jaxkf.kalman.step import Covariance


class SmootherResult(States):
    """Each state given all the measurements: `mean` (T, n) and `cov` (T, n, n)."""

    cross_cov: Float[Array, "pairs n n"]
    """Row t is Cov(x[t+1], x[t])."""
    log_likelihood: Float[Array, ""]
    status: Status


def kalman_smoother(
    model: StateSpaceModel, z: Any, *, method: Method = "auto", throw: bool = True
) -> SmootherResult:
    """Estimate each state from all the measurements.

    The arguments are those of `log_likelihood`.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=0, P0="diffuse")
    >>> kf.kalman_smoother(model, [1.0, None, 4.0]).mean.ravel().round(3)
    array([1. , 2.5, 4. ])
    """
    z, resolution = as_series(model, z)
    result = _compiled(model, z, method=method, resolution=resolution)
    raise_failure(result.status, throw)
    return result


class _Smoothed(NamedTuple):
    """Both passes, given the unknown starting values."""

    evidence: Evidence
    solution: diffuse.Solution
    moments: tuple[Matrix, Matrix, Matrix]
    """The means, the covariances and the lag-one covariances."""
    cancelled: Matrix
    """1 if the covariances lost too many digits or, under a derivative, if that did."""


@over_series
def _run(steps: Steps, start: Moments, *, method: str, diagonal: bool, fast: bool) -> _Smoothed:
    plain = functools.partial(_both_passes, start=start, method=method, fast=fast)
    if not (fast and diagonal and wide.pays(steps)):
        return plain(steps)
    few = wide.collapse(steps, start)
    found = plain(few.steps)
    return wide.if_sound(steps, few, found, lambda: plain(steps), found.cancelled.any())


def _both_passes(steps: Steps, start: Moments, method: str, fast: bool) -> _Smoothed:
    cut_steps, T = cut(steps, method, fast), len(steps.y)

    def of_gains(table: Gains) -> Any:
        return table.health, (*table.factors[:2], table.filtered, diagonal(table.predicted.cov))

    passed = forward(cut_steps, start, method, of_gains, lambda found: (found.filtered, found.e))
    (health, kept), (x, e) = passed.outputs

    def covariance_half(N: Covariance, block: Any) -> tuple[Covariance, Any]:
        now, ((K, V, P, predicted), _, _) = block
        factors = Factors.of(now, K, V)
        first, each = curvatures(N, now.H, factors, method)
        lag = mm(now.A, P)
        pull = mm(each, lag)
        cov = symmetric(P - mm(tr(lag), pull))
        cross = mm(now.A, cov) - mm(now.Q.cov, pull)
        cancelled = _cancelled(lag, each, cov, predicted)
        if not fast:
            cancelled = jnp.maximum(cancelled, _derivatives_cancelled(cov, predicted, now.Q.cov))
        return first, (factors, lag, cov, cross, cancelled)

    def mean_half(r: Matrix, block: Any, table: Any) -> tuple[Matrix, Any]:
        (now, (_, x, e)), (factors, lag, *covariances) = block, table
        first, each = scores(r, now.H, factors, e, method)
        return first, (x + tr(mm(tr(each), lag)), *covariances)

    back = backward(covariance_half, mean_half, cut_steps, start, (kept, x, e), passed.reused, T)
    *moments, cancelled = back.outputs
    return _Smoothed(*evidence(health, e, steps.observed), tuple(moments), cancelled.max(0))


def _cancelled(lag: Matrix, N: Matrix, cov: Matrix, predicted: Matrix) -> Matrix:
    lag, N, cov, predicted = lax.stop_gradient((lag, N, cov, predicted))
    error = eps(N) * tr(mm(tr(jnp.sqrt(jnp.abs(diagonal(N)))), jnp.abs(lag))) ** 2
    allowed = eps(N) ** 0.6 * (jnp.abs(diagonal(cov)) + eps(N) * predicted)
    return (error > allowed).any((0, 1), keepdims=True)[0].astype(N.dtype)


def _derivatives_cancelled(cov: Matrix, predicted: Matrix, Q: Matrix) -> Matrix:
    """1 if a prediction is so wide that the filter's derivatives cancel, unlike its values."""
    narrow = lax.stop_gradient(jnp.abs(diagonal(cov)) + diagonal(Q))
    lost = eps(cov) * lax.stop_gradient(predicted) > eps(cov) ** 0.6 * narrow
    return lost.any((0, 1), keepdims=True)[0].astype(cov.dtype)


def _by_roots(model: StateSpaceModel, z: Array, mix: Matrix) -> tuple[Matrix, ...]:
    """The moments again, and the posterior of δ with a derivative that is as accurate."""
    x, P, cross, e = smooth_by_roots(model, z)
    return x, P, cross, with_derivative(mix, diffuse.solve(diffuse.as_rows(e), len(e)).mix)


def smooth(
    model: StateSpaceModel, z: Array, *, method: Method, resolution: float
) -> SmootherResult:
    """The smoother, for arrays that are already in one dtype."""
    problem = prepare(model, z)
    found = _run(
        problem.steps, problem.start, method=choose(method, len(z)), diagonal=problem.diagonal
    )
    mix = found.solution.mix
    x, P, cross, mix = repair(
        (*found.moments, mix), found.cancelled.any(), _by_roots, model, z, mix
    )
    solution = found.solution._replace(mix=mix)
    states = diffuse.marginal(x, P, solution, problem.scale, problem.units)
    cross = cross[:-1]
    if problem.scale is not None:
        mixed = diffuse.mixed(x, solution)
        flat = jnp.isinf(states.cov.diagonal(axis1=1, axis2=2))[..., None, None]
        cross = jnp.where(
            flat[1:] | tr(flat[:-1]), 0, cross + diffuse.spread(mixed[1:], mixed[:-1])
        )
    status = status_of(problem, found.evidence, resolution)
    if problem.scale is not None:
        status = first_failure(
            status, diffuse.lost_despite_data(solution, problem.steps.observed, (x, P))
        )
    value = found.evidence.log_likelihood.reshape(())
    return nan_unless(
        status.ok, SmootherResult(states.mean, states.cov, cross[..., 0], value, status)
    )


_compiled = compiled(smooth)
