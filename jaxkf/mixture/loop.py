"""The EM loop, for every covariance structure: how it begins, goes on and ends."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxkf.core.precision import Exact, eps
from jaxkf.core.printing import Record
from jaxkf.core.status import Cause, Status, failure, first_failure, nan_unless
from jaxkf.mixture.base import Mixture
from jaxkf.mixture.moments import Expectation, Moments, occupied
from jaxkf.mixture.samples import Data, zeros
from jaxkf.mixture.survey import Ridge, Survey, Tally

M = TypeVar("M", bound=Mixture)


class EMResult(Record, Generic[M]):
    """A fitted mixture, and how it was reached."""

    model: M
    log_likelihood: Float[Array, ""]
    """Of `model`, summed over the samples with their weights."""
    history: Float[Array, " iterations"]
    """The log-likelihood after each iteration. Under a transformation the last value repeats
    up to `max_iter`."""
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    """Whether `tol` was met; False with `tol=None`."""
    collapsed: Bool[Array, " K"]
    """Components that are empty, or that would have no density but for `reg`."""
    status: Status
    starts: Float[Array, " n_init"]
    """The log-likelihood that each start reached."""


class EMStep(Record, Generic[M]):
    """One iteration of EM."""

    model: M
    """The mixture after the step."""
    log_likelihood: Float[Array, ""]
    """Of the mixture before the step, summed over the samples with their weights."""
    collapsed: Bool[Array, " K"]
    status: Status


class Setting(eqx.Module, Exact):
    """What stays the same through a fit."""

    survey: Survey
    ridge: Ridge
    tol: Array | None
    status: Status

    @staticmethod
    def of(start: Mixture, found: Tally, status: Status, reg: Any, tol: Any) -> "Setting":
        survey, status = Survey.of(found, status, start._isotropic)
        return Setting(survey, Ridge.of(reg, survey), tol, status)


class State(eqx.Module, Exact):
    """A model that has been scored, and the next. All are centred on the samples."""

    iterations: Int[Array, ""]
    """Those that led to `model`; −1 until the start is scored, so that a step compiles once."""
    model: Any
    next: Any
    history: Array
    """The log-likelihood of the start and of each model since."""
    sources: tuple[tuple[Any, Moments], tuple[Any, Moments]]
    """The models and moments whose M-steps gave `model` and `next`."""
    singular: Bool[Array, " K"]
    converged: Bool[Array, ""]
    status: Status

    @property
    def value(self) -> Float[Array, ""]:
        return self.history[jnp.maximum(self.iterations, 0)]


def each(function: Callable[..., Any], many: bool) -> Callable[..., Any]:
    """The function for a stack of starts, if there are many."""
    return jax.vmap(function) if many else function


@jax.jit
def expect(model: Mixture, data: Data, setting: Setting) -> tuple[Expectation, Array]:
    """The E-step on some of the samples, and which components have no density."""
    return model._expect(setting.survey.samples(data), setting.ridge)


def begin(start: Mixture, data: Data, setting: Setting, max_iter: int) -> State:
    """The state before any pass. The data give only their shapes."""
    start, status = start._checked()
    start = start._shifted(-setting.survey.centre)
    source = start, zeros(expect, start, data, setting)[0].moments
    history = jnp.zeros(max_iter + 1, start.weights.dtype)
    singular, status = jnp.zeros(start.weights.shape, bool), first_failure(setting.status, status)
    return State(
        jnp.int32(-1), start, start, history, (source, source), singular, jnp.array(False), status
    )


def advance(state: State, setting: Setting, found: Expectation, singular: Array) -> State:
    """Go on, given the E-step of `state.next`."""
    i, model, value = state.iterations + 1, state.next, setting.survey.unit * found.log_likelihood
    met = jnp.array(False)
    if setting.tol is not None:
        allowed = setting.tol * setting.survey.mass + 2 * eps(value) * jnp.abs(value)
        met = (i > 0) & (jnp.abs(value - state.value) <= allowed)
    return State(
        i,
        model,
        model._maximize(found.moments, setting.ridge),
        state.history.at[i].set(value),
        (state.sources[1], (model, found.moments)),
        state.singular | singular,
        met,
        state.status,
    )


def unfinished(state: State) -> Bool[Array, ""]:
    """Whether another pass is due."""
    sound = state.status.ok & jnp.isfinite(state.value) & ~state.singular.any()
    return sound & ~state.converged & (state.iterations < len(state.history) - 1)


def _status(state: State) -> Status:
    return first_failure(
        state.status,
        failure(Cause.NOT_DEFINITE, state.singular, "covs"),
        failure(Cause.OVERFLOW, ~jnp.isfinite(state.value)),
    )


def _collapsed(source: tuple[Any, Moments], ridge: Ridge) -> Bool[Array, " K"]:
    (model, moments), ridge = lax.stop_gradient((source, ridge))
    return ~(model._spread(moments, ridge) & occupied(moments.mass))


def finish(state: State, setting: Setting) -> EMResult:
    """The last model that was scored."""
    status, centre = _status(state), setting.survey.centre
    done = jnp.arange(len(state.history) - 1) < state.iterations
    result = EMResult(
        state.model._shifted(centre),
        state.value,
        jnp.where(done, state.history[1:], state.value),
        jnp.maximum(state.iterations, 0),
        state.converged & status.ok,
        _collapsed(state.sources[0], setting.ridge) & status.ok,
        status,
        state.value[None],
    )
    return nan_unless(status.ok, result)


def finish_step(state: State, setting: Setting) -> EMStep:
    """The model that follows the last one scored."""
    status, centre = _status(state), setting.survey.centre
    collapsed = _collapsed(state.sources[1], setting.ridge) & status.ok
    step = EMStep(state.next._shifted(centre), state.value, collapsed, status)
    return nan_unless(status.ok, step)


def best(results: EMResult) -> EMResult:
    """Of a stack of results, the likeliest of those with the fewest collapsed components."""
    values, K = results.log_likelihood, results.collapsed.shape[-1]
    # A collapsed component's likelihood is bounded only by the floor, so it proves nothing.
    faults = jnp.where(results.status.ok, results.collapsed.sum(-1), K + 1)
    chosen = jnp.where(results.status.ok & (faults == faults.min()), values, -jnp.inf).argmax()
    return eqx.tree_at(lambda r: r.starts, jax.tree.map(lambda a: a[chosen], results), values)
