"""The Kalman filter over a whole series."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxkf.core.gaussian import Gaussian
from jaxkf.core.linalg import Matrix, eye, mm, square_root, symmetric, tr
from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, nan_unless, raise_failure
from jaxkf.kalman import diffuse
from jaxkf.kalman.matrices import dense
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.problem import Likelihood, Problem, Steps, as_series
from jaxkf.kalman.recurrences import shift
from jaxkf.kalman.solvers.choose import Method, solve
from jaxkf.kalman.solvers.collapsed import Collapse
from jaxkf.kalman.solvers.interface import Answer, Query, Recursion
from jaxkf.kalman.step import Cov, Gain, Moments, innovation, innovation_covariance


class States(Gaussian):
    """The distribution of the state: `mean` (..., n) and `cov` (..., n, n)."""

    @property
    def diffuse(self) -> Bool[Array, "*stack n"]:
        """Which states the data have not determined. Their variance is infinite."""
        return self.cov.diagonal(axis1=-2, axis2=-1) == float("inf")


class FilterResult(States):
    """Each state given the measurements up to its own step: `mean` (T, n), `cov` (T, n, n).

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0=0)
    >>> filtered = kf.kalman_filter(model, [1.0, 4.0])
    >>> filtered.gain.ravel().round(3), filtered.innovation.mean.ravel().round(3)
    (array([0.5, 0.6]), array([1. , 3.5]))
    """

    predicted: Gaussian
    """Each state given the measurements before its step."""
    innovation: Gaussian
    """z less its prediction (NaN where z is missing), and the covariance of that."""
    gain: Float[Array, "T n m"]
    """K, with a zero column for each missing entry."""
    log_likelihood: Float[Array, ""]
    """The log-density of the whole series."""
    status: Status
    """Why the numbers are NaN, if they are."""


def kalman_filter(
    model: StateSpaceModel, z: Any, *, method: Method = "auto", throw: bool = True
) -> FilterResult:
    """Estimate each state from the measurements up to its step.

    Args:
        model: the model.
        z: (T, m), or (T,) where m = 1. NaN marks a missing entry.
        method: as in `log_likelihood`.
        throw: raise `NumericalError` on failure. Otherwise the result holds NaN and a status.

    Returns:
        The filtered and predicted states, the innovations, the gains and the log-likelihood.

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


@compiled
def _filter(model: StateSpaceModel, z: Array, *, method: Method, resolution: float) -> FilterResult:
    problem = Problem.of(model, z)
    steps, scales, H = problem.steps, problem.system.scales, dense(problem.steps.H)
    run: FilterPass
    likelihood, run = solve(steps, problem.start, query=Filter(), method=method)
    before, after = run.running or (run.posterior, run.posterior)
    filtered = diffuse.marginal(*run.filtered, after, scales)
    predicted = diffuse.marginal(*run.predicted, before, scales)
    error = diffuse.marginal(innovation(run.predicted[0], H, steps.y), run.C, before, scales, H)
    error = Gaussian(jnp.where(steps.observed[..., 0, 0] > 0, error.mean, jnp.nan), error.cov)
    status, value = problem.judge(likelihood, resolution), likelihood.value.reshape(())
    moments = filtered.mean, filtered.cov, predicted, error
    return nan_unless(status.ok, FilterResult(*moments, run.K[..., 0], value, status))


class FilterPass(NamedTuple):
    """Every moment of a forward pass, given the unknown starting values δ."""

    posterior: diffuse.Posterior
    running: tuple[diffuse.Posterior, diffuse.Posterior] | None
    """What is known of δ before each measurement and after it, if any state is diffuse."""
    predicted: tuple[Matrix, Matrix]
    filtered: tuple[Matrix, Matrix]
    C: Matrix
    K: Matrix


@dataclasses.dataclass(frozen=True)
class Filter(Query):
    """Asks for the log-likelihood and a `FilterPass`."""

    def answer(self, solver: Recursion, steps: Steps, start: Moments) -> Answer:
        def keep(predicted: Cov, gain: Gain) -> Any:
            return *map(symmetric, (predicted.cov, gain.P.cov, gain.C)), gain.K, gain.V

        accuracy, (predicted, P, C, K, V), means, _ = solver.forward(steps, start, keep)
        likelihood, posterior = Likelihood.of(accuracy, means.e, steps.observed)
        x, running = means.filtered, None
        if x.shape[-2] > 1:
            running = _, after = _running_posteriors(solver, means.e)
            # A measurement moves the state through its estimate of δ, too.
            K -= mm(diffuse.added_covariance(*(diffuse.mixed(a, after) for a in (x, means.e))), V)
        moments = (means.predicted, predicted), (x, P)
        return likelihood, FilterPass(posterior, running, *moments, C, K)

    def through_collapse(self, collapse: Collapse, solve: Callable[[Query], Answer]) -> Answer:
        (likelihood, run), wide = solve(self), dense(collapse.wide)
        # In the coordinates of a root of P, C is symmetric without a second pass over it.
        S = square_root(run.predicted[1])
        C = innovation_covariance(eye(S.shape[-2], S), mm(wide.H, S), wide.R.cov)
        return likelihood, run._replace(C=C, K=mm(run.K, collapse.projection))


def _running_posteriors(
    solver: Recursion, e: Matrix
) -> tuple[diffuse.Posterior, diffuse.Posterior]:
    """What the whitened innovations say of δ, before each step and after it."""
    nothing = jnp.zeros((e.shape[-2], e.shape[-2] - 1, 1), e.dtype)
    counts = jnp.arange(1, len(e) + 1, dtype=e.dtype)[:, None, None, None]

    def absorb(known: tuple[Matrix, Matrix], more: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        return diffuse.absorb(known[0], *more)[0], jnp.maximum(known[1], more[1])

    information = solver.accumulate(absorb, (nothing, counts[0]), (tr(e), counts))[0]
    after = diffuse.with_hindsight(diffuse.solve(information, counts)[0])
    return jax.tree.map(shift, after, diffuse.solve(nothing, 0)[0]), after
