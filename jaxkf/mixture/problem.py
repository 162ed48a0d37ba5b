"""A mixture's side of EM: the steps that the loop calls, and the results made from its state."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxkf.core.precision import Exact
from jaxkf.core.status import Cause, Status, failure, first_failure, nan_unless
from jaxkf.mixture import loop
from jaxkf.mixture.base import Mixture
from jaxkf.mixture.loop import EMResult, EMState, EMStep, Expectation
from jaxkf.mixture.samples import Dataset
from jaxkf.mixture.scaling import Scaling
from jaxkf.mixture.statistics import Statistics, occupied


class MixtureProblem(eqx.Module, Exact):
    """The `EMProblem` of a mixture. Inside the loop, samples and models are centred on the data."""

    scaling: Scaling

    # `loop.begin` traces the E-step for its shapes, and `jit` lets the loop reuse that trace.
    @jax.jit
    def e_step(self, model: Mixture, data: Dataset) -> Expectation:
        """The E-step on all the samples, or on one block of a stream."""
        cache, singular = model._precompute()
        samples = self.scaling.samples(data)
        value, statistics, _ = model._e_step(cache, samples, self.scaling.ridge)
        return Expectation(samples.max_weight * value, statistics, singular)

    def m_step(self, model: Mixture, statistics: Statistics) -> Mixture:
        """The mixture that follows `model`, given the statistics of its E-step."""
        return model._m_step(statistics, self.scaling.ridge)

    def result(self, state: EMState) -> EMResult:
        """What `em` returns: the last model whose log-likelihood is known."""
        status, value = _status(state), state.log_likelihood
        done = jnp.arange(len(state.history) - 1) < state.iterations
        result = EMResult(
            model=state.model._shifted(self.scaling.centre),
            log_likelihood=value,
            history=jnp.where(done, state.history[1:], value),
            iterations=jnp.maximum(state.iterations, 0),
            converged=state.converged & status.ok,
            collapsed=self._collapsed(*state.previous) & status.ok,
            status=status,
            starts=value[None],
        )
        return nan_unless(status.ok, result)

    def step(self, state: EMState) -> EMStep:
        """What `em_step` returns: the model after the last M-step."""
        status, model = _status(state), state.next._shifted(self.scaling.centre)
        collapsed = self._collapsed(state.model, state.statistics) & status.ok
        return nan_unless(status.ok, EMStep(model, state.log_likelihood, collapsed, status))

    def _collapsed(self, model: Mixture, statistics: Statistics) -> Bool[Array, " K"]:
        model, statistics, ridge = lax.stop_gradient((model, statistics, self.scaling.ridge))
        return ~(model._has_full_rank(statistics, ridge) & occupied(statistics.mass))


def begin(
    starts: Mixture, data: Dataset, summarized: Any, reg: Any, tol: Any, *, max_iter: int
) -> tuple[MixtureProblem, EMState]:
    """The problem, and the first state for one start or a stack. `summarize` gives `summarized`."""
    scaling, data_status = Scaling.of(summarized[0], summarized[1], starts._isotropic, reg)
    problem = MixtureProblem(scaling)
    tolerance = None if tol is None else tol * scaling.total_weight

    def first_state(start: Mixture) -> EMState:
        start, status = start._checked()
        start, status = start._shifted(-scaling.centre), first_failure(data_status, status)
        return loop.begin(problem, start, data, max_iter, tolerance, status)

    return problem, starts._vmap(first_state)(starts)


def _status(state: EMState) -> Status:
    singular = failure(Cause.NOT_DEFINITE, state.invalid, "covs")
    overflow = failure(Cause.OVERFLOW, ~jnp.isfinite(state.log_likelihood))
    return first_failure(state.status, singular, overflow)


def best_start(results: Any) -> Any:
    """Of a stack of results, the likeliest of those with the fewest collapsed components."""
    values, K = results.log_likelihood, results.collapsed.shape[-1]
    if values.ndim == 0:
        return results
    # Only the variance floor bounds a collapsed component's likelihood, so that is no evidence.
    faults = jnp.where(results.status.ok, results.collapsed.sum(-1), K + 1)
    best = jnp.where(results.status.ok & (faults == faults.min()), values, -jnp.inf).argmax()
    return eqx.tree_at(lambda r: r.starts, jax.tree.map(lambda a: a[best], results), values)
