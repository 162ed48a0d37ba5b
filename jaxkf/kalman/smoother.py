"""Each state given the whole series.

With the filtered x and P, the smoothed mean is x + P A' r and its covariance P − P A' N A P.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.linalg import Matrix, diagonal, mm, symmetric, tr
from jaxkf.core.precision import compiled, eps
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure
from jaxkf.core.transforms import repair, with_derivative
from jaxkf.kalman import diffuse
from jaxkf.kalman.backward import Backward, Kept, TwoPassQuery
from jaxkf.kalman.filter import States
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.problem import Likelihood, Problem, Steps, as_series
from jaxkf.kalman.root_smoother import smooth_by_roots
from jaxkf.kalman.solvers.choose import Method, solve
from jaxkf.kalman.solvers.interface import Answer, Query, Recursion
from jaxkf.kalman.step import Cov, Gain, Moments


class SmootherResult(States):
    """Each state given all the measurements: `mean` (T, n) and `cov` (T, n, n).

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=0, P0="diffuse")
    >>> kf.kalman_smoother(model, [1.0, None, 4.0]).cov.ravel().round(3) + 0
    array([0. , 0.5, 0. ])
    """

    cross_cov: Float[Array, "pairs n n"]
    """Row t is Cov(x[t+1], x[t])."""
    log_likelihood: Float[Array, ""]
    """The log-density of the whole series."""
    status: Status
    """Why the numbers are NaN, if they are."""


def kalman_smoother(
    model: StateSpaceModel, z: Any, *, method: Method = "auto", throw: bool = True
) -> SmootherResult:
    """Estimate each state from all the measurements, before its step and after it.

    Args:
        model: the model.
        z: (T, m), or (T,) where m = 1. NaN marks a missing entry.
        method: as in `log_likelihood`.
        throw: raise `NumericalError` on failure. Otherwise the result holds NaN and a status.

    Returns:
        The smoothed states, their lag-one covariances and the log-likelihood.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=0, P0="diffuse")
    >>> kf.kalman_smoother(model, [1.0, None, 4.0]).mean.ravel().round(3)
    array([1. , 2.5, 4. ])
    """
    z, resolution = as_series(model, z)
    result = _compiled(model, z, method=method, resolution=resolution)
    raise_failure(result.status, throw)
    return result


def smooth(
    model: StateSpaceModel, z: Array, *, method: Method, resolution: float
) -> SmootherResult:
    """The smoother, for arrays that are already in one dtype."""
    problem = Problem.of(model, z)
    likelihood, answer = solve(problem.steps, problem.start, query=Smoother(), method=method)
    (posterior, moments, cancelled), scales = answer, problem.system.scales
    by_roots = functools.partial(_by_roots, model, z, posterior.mix)
    x, P, cross, mix = repair((*moments, posterior.mix), cancelled.any(), by_roots)
    posterior, cross = posterior._replace(mix=mix), cross[:-1]
    states = diffuse.marginal(x, P, posterior, scales)
    if scales.diffuse.any():
        mixed = diffuse.mixed(x, posterior)
        flat = jnp.isinf(states.cov.diagonal(axis1=1, axis2=2))[..., None, None]
        cross += diffuse.added_covariance(mixed[1:], mixed[:-1])
        cross = jnp.where(flat[1:] | tr(flat[:-1]), 0, cross)
    lost = diffuse.lost_despite_data(posterior, problem.steps.observed, (x, P))
    status = first_failure(problem.judge(likelihood, resolution), lost)
    value = likelihood.value.reshape(())
    result = SmootherResult(states.mean, states.cov, cross[..., 0], value, status)
    return nan_unless(status.ok, result)


_compiled = compiled(smooth)


def _by_roots(model: StateSpaceModel, z: Array, mix: Matrix) -> tuple[Matrix, ...]:
    """The moments again, and the posterior of δ with a derivative that is as accurate."""
    x, P, cross, e = smooth_by_roots(model, z)
    return x, P, cross, with_derivative(mix, diffuse.solve(diffuse.as_rows(e), len(e))[0].mix)


@dataclasses.dataclass(frozen=True)
class Smoother(TwoPassQuery):
    """Asks for the means, covariances and lag-one covariances, given the unknown starting values.

    Beside them come the posterior of those values, and 1 if the subtraction lost too many digits.
    """

    differentiated: bool = False

    def answer(self, solver: Recursion, steps: Steps, start: Moments) -> Answer:
        history = solver.forward(steps, start, self.keep)
        likelihood, posterior = Likelihood.of(history.accuracy, history.means.e, steps.observed)
        *moments, cancelled = self.backward(solver, steps, start, history)[1]
        return likelihood, (posterior, tuple(moments), cancelled.max(0))

    def under_derivative(self) -> Query:
        return Smoother(differentiated=True)

    def keep(self, predicted: Cov, gain: Gain) -> Kept:
        return Kept(gain.K, gain.V, gain.P.cov, diagonal(predicted.cov))

    def from_N(self, at: Backward, kept: Kept, N: Matrix) -> tuple[Matrix, ...]:
        A, Q, NAP = at.steps.A, at.steps.Q.cov, mm(N, at.AP)
        cov = symmetric(kept.P - mm(tr(at.AP), NAP))
        cancelled = self._cancelled(*lax.stop_gradient((at.AP, N, cov, kept.predicted, Q)))
        return cov, mm(A, cov) - mm(Q, NAP), cancelled.any((0, 1), keepdims=True).astype(N.dtype)

    def from_r(self, at: Backward, part: Any, r: Matrix, e: Matrix, smoothed: Any) -> Any:
        return smoothed, *part

    def _cancelled(self, AP: Matrix, N: Matrix, cov: Matrix, predicted: Matrix, Q: Matrix) -> Array:
        """Which smoothed variances are small beside the rounding of their terms."""
        variances, tolerated = jnp.abs(diagonal(cov)), eps(N) ** 0.6
        error = eps(N) * tr(mm(tr(jnp.sqrt(jnp.abs(diagonal(N)))), jnp.abs(AP))) ** 2
        cancelled = error > tolerated * (variances + eps(N) * predicted)
        if self.differentiated:
            # Under a wide prediction the filter's derivatives cancel, though its values do not.
            cancelled |= eps(N) * predicted > tolerated * (variances + diagonal(Q))
        return cancelled
