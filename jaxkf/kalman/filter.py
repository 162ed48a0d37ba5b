"""The Kalman filter over a whole series."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxkf.core.gaussian import Gaussian
from jaxkf.core.linalg import Matrix, mm, square_root, symmetric, tr
from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, nan_unless, raise_failure
from jaxkf.kalman import diffuse, wide
from jaxkf.kalman.batches import over_series
from jaxkf.kalman.forward import Gains, cut, forward
from jaxkf.kalman.gradient import Evidence, evidence
from jaxkf.kalman.likelihood import status_of
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.problem import Method, Steps, as_series, choose, prepare
from jaxkf.kalman.recurrences import prefixes, scan, shift
from jaxkf.kalman.start import Moments, in_last_column


class States(Gaussian):
    """The distribution of the state: `mean` (..., n) and `cov` (..., n, n)."""

    @property
    def diffuse(self) -> Bool[Array, "*stack n"]:
        """Which states the data have not pinned down. Their variance is infinite."""
        return self.cov.diagonal(axis1=-2, axis2=-1) == float("inf")


class FilterResult(States):
    """Each state given the measurements up to its own step: `mean` (T, n), `cov` (T, n, n)."""

    predicted: Gaussian
    """Each state given the measurements before its step."""
    innovation: Gaussian
    """z less its prediction (NaN where z is missing), and the covariance of that."""
    gain: Float[Array, "T n m"]
    """K, with a zero column for each missing entry."""
    log_likelihood: Float[Array, ""]
    status: Status


def kalman_filter(
    model: StateSpaceModel, z: Any, *, method: Method = "auto", throw: bool = True
) -> FilterResult:
    """Estimate each state from the measurements up to its step.

    The arguments are those of `log_likelihood`.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0="diffuse")
    >>> kf.kalman_filter(model, [1.0, 4.0]).mean.round(3)
    array([[1.],
           [3.]])
    """
    z, resolution = as_series(model, z)
    result = _filter(model, z, method=method, resolution=resolution)
    raise_failure(result.status, throw)
    return result


class Passed(NamedTuple):
    """A forward pass. Its moments are given the unknown starting values δ."""

    evidence: Evidence
    solution: diffuse.Solution
    running: tuple[diffuse.Solution, diffuse.Solution] | None
    """What is known of δ before each measurement and after it, if any state is diffuse."""
    predicted: tuple[Matrix, Matrix]
    filtered: tuple[Matrix, Matrix]
    C: Matrix
    K: Matrix


@over_series
def run(steps: Steps, start: Moments, *, method: str, diagonal: bool, fast: bool) -> Passed:
    """Filter, keeping every moment. `diagonal` says that R is."""
    plain = functools.partial(_forward, start=start, method=method, fast=fast)
    if not (fast and diagonal and wide.pays(steps)):
        return plain(steps)
    few = wide.collapse(steps, start)
    found = plain(few.steps)
    # By a root, C is symmetric without a second pass over it.
    HS = mm(steps.H, square_root(found.predicted[1]))
    found = found._replace(C=mm(HS, tr(HS)) + steps.R.cov, K=mm(found.K, few.mixing))
    return wide.if_sound(steps, few, found, lambda: plain(steps))


def _forward(steps: Steps, start: Moments, method: str, fast: bool) -> Passed:
    def of_gains(table: Gains) -> Any:
        covariances = map(symmetric, (table.predicted.cov, table.filtered, table.C))
        return table.health, *covariances, *table.factors[:2]

    cut_steps, T = cut(steps, method, fast), len(steps.y)
    passed = forward(cut_steps, start, method, of_gains, lambda found: found, merged=T)
    (health, predicted, filtered, C, K, V), (x_predicted, x, e) = passed.outputs
    running = None
    if x.shape[-2] > 1:
        running = _, after = _running_solutions(e, method)
        K -= mm(diffuse.spread(diffuse.mixed(x, after), diffuse.mixed(e, after)), V)
    summary = evidence(health, e, steps.observed)
    return Passed(*summary, running, (x_predicted, predicted), (x, filtered), C, K)


def measured(
    H: Matrix,
    x: Matrix,
    offset: Matrix,
    C: Matrix,
    solution: diffuse.Solution,
    scale: Matrix | None,
    units: Matrix | None,
) -> Gaussian:
    """The distribution of H x + offset + noise, whose covariance given δ is C."""
    mean = mm(H, x) + in_last_column(offset, x.shape[-2])
    return diffuse.marginal(
        mean, C, solution, None if scale is None else mm(jnp.abs(H), scale), units
    )


def _running_solutions(e: Matrix, method: str) -> tuple[diffuse.Solution, diffuse.Solution]:
    nothing = jnp.zeros((e.shape[-2], e.shape[-2] - 1, 1), e.dtype)
    counts = jnp.arange(1, len(e) + 1, dtype=e.dtype)[:, None, None, None]

    def absorb(known: Matrix, more: Matrix, count: Matrix = counts[-1]) -> Matrix:
        return diffuse.absorb(known, more, count)[0]

    if method == "sequential":
        step = lambda known, now: (after := absorb(known, *now), after)  # noqa: E731
        known = scan(step, nothing, (tr(e), counts))[1]
    else:
        known = prefixes(absorb, absorb(nothing, tr(e), counts))
    after = diffuse.with_hindsight(diffuse.solve(known, counts))
    return diffuse.Solution(*map(shift, after, diffuse.solve(nothing, 0))), after


@compiled
def _filter(model: StateSpaceModel, z: Array, *, method: Method, resolution: float) -> FilterResult:
    problem = prepare(model, z)
    passed = run(
        problem.steps, problem.start, method=choose(method, len(z)), diagonal=problem.diagonal
    )
    before, after = passed.running or (passed.solution, passed.solution)
    sizes = problem.scale, problem.units
    filtered = diffuse.marginal(*passed.filtered, after, *sizes)
    predicted = diffuse.marginal(*passed.predicted, before, *sizes)
    miss = measured(
        problem.steps.H, passed.predicted[0], -problem.steps.y, passed.C, before, *sizes
    )
    innovation = jnp.where(problem.steps.observed[..., 0, 0] > 0, -miss.mean, jnp.nan)
    status = status_of(problem, passed.evidence, resolution)
    result = FilterResult(
        filtered.mean,
        filtered.cov,
        predicted,
        Gaussian(innovation, miss.cov),
        passed.K[..., 0],
        passed.evidence.log_likelihood.reshape(()),
        status,
    )
    return nan_unless(status.ok, result)
