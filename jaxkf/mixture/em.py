"""The EM loop, for every covariance structure."""

import dataclasses
import warnings
from typing import Any, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxkf.core.arrays import as_array, check_count, non_negative, optional_array
from jaxkf.core.precision import compiled, eps, transformed
from jaxkf.core.status import (
    Cause,
    ConvergenceWarning,
    Status,
    failure,
    first_failure,
    nan_unless,
    raise_failure,
)
from jaxkf.core.transforms import refuse_derivative
from jaxkf.mixture.base import Mixture, Ridge, Step, check_single, with_frame_axis
from jaxkf.mixture.samples import survey

M = TypeVar("M", bound=Mixture)


class EMResult(eqx.Module, Generic[M]):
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
    """Components that are empty, or whose samples do not span every dimension."""
    status: Status


def em(
    start: M,
    X: Any,
    *,
    max_iter: int = 1000,
    tol: float | None = 1e-5,
    reg: Any = None,
    sample_weights: Any = None,
    throw: bool = True,
) -> EMResult[M]:
    """Fit a mixture by expectation-maximization.

    Args:
        start: the mixture to start from, such as `TPGMM.init` gives.
        X: the samples, (N, D) for a `GMM` and (N, P, D) for a `TPGMM`.
        max_iter: the most iterations to run.
        tol: stop when the mean log-likelihood changes by less. None runs exactly `max_iter`
            iterations, which can be differentiated.
        reg: each variance of a component grows by this share of itself: by default 1e-6, or
            1.2e-5 in float32. Above 0, a variance also has a floor (see the manual).
        sample_weights: (N,). A row of weight 0 is ignored, whatever it holds.
        throw: raise `NumericalError` on failure, and warn if `tol` is not met. Otherwise, and
            under any transformation, read `status` and `converged`.

    >>> import numpy as np, jaxkf as kf
    >>> x = np.random.default_rng(0).normal(size=(100, 1)) + 50 * (np.arange(100) < 10)[:, None]
    >>> np.sort(kf.em(kf.GMM.init(x, n_components=2), x).model.weights).round(3)
    array([0.1, 0.9])
    """
    if not isinstance(start, Mixture):
        raise ValueError(f"start must be a mixture, such as GMM.init gives; got {type(start)}.")
    result = _fit(
        start,
        as_array(X, "X"),
        optional_array(sample_weights, "sample_weights"),
        None if reg is None else non_negative(reg, "reg"),
        None if tol is None else non_negative(tol, "tol"),
        max_iter=check_count(max_iter, "max_iter"),
    )
    if transformed() or not throw:
        return result
    raise_failure(result.status)
    if tol is not None and not result.converged:
        message = f"EM did not converge in {max_iter} iterations. Raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    # Cut on the host, as a slice on the device would compile once for each length.
    history = np.asarray(result.history)[: int(result.iterations)]
    on_device = isinstance(result.history, jax.Array)
    return dataclasses.replace(result, history=jax.device_put(history) if on_device else history)


class _State(NamedTuple):
    """A model that has been scored, with the step that scored it."""

    iterations: Array
    model: Any
    collapsed: Array
    step: Step
    converged: Array
    history: Array


@compiled
def _fit(
    start: Mixture,
    X: Array,
    weights: Array | None,
    reg: Array | None,
    tol: Array | None,
    *,
    max_iter: int,
) -> EMResult:
    check_single(start, "em")
    shape = start.sample_shape
    if X.shape[1:] != shape:
        fits = ", ".join(map(str, shape))
        raise ValueError(f"X must have shape (N, {fits}) for this mixture; got {X.shape}.")
    if tol is not None:
        start, X, weights, reg = refuse_derivative(
            (start, X, weights, reg),
            "em has a derivative only for a fixed number of iterations: pass tol=None.",
        )
    start, start_status = start._checked()
    samples, found = survey(with_frame_axis(X, shape), weights)
    status = first_failure(found.status, start_status)
    start, ridge = start._shifted(-samples.centre), Ridge.of(reg, found)

    def iterate(state: _State) -> _State:
        i, last = state.iterations + 1, state.step
        step = last.model._step(samples, ridge)
        change = jnp.abs(step.log_likelihood - last.log_likelihood)
        rounding = 2 * eps(X) * jnp.abs(step.log_likelihood)
        met = jnp.array(False) if tol is None else (i > 0) & (change <= tol * found.mass + rounding)
        history = state.history.at[i].set(step.log_likelihood)
        return _State(i, last.model, last.collapsed, step, met, history)

    def unfinished(state: _State) -> Array:
        sound = status.ok & jnp.isfinite(state.step.log_likelihood) & ~state.step.singular.any()
        return sound & ~state.converged & (state.iterations < max_iter)

    # The first round scores the start, so that the step is compiled only once.
    none, history = jnp.zeros(start.weights.shape, bool), jnp.zeros(max_iter + 1, X.dtype)
    step = Step(history[0], start, none, none)
    state = _State(jnp.int32(-1), start, none, step, jnp.array(False), history)
    if tol is None:
        state, singular = lax.scan(
            lambda state, _: (state := iterate(state), state.step.singular),
            state,
            length=max_iter + 1,
        )
        singular = singular.any(0)
    else:
        state = lax.while_loop(unfinished, iterate, state)
        singular = state.step.singular
    value = state.step.log_likelihood
    status = first_failure(
        status,
        failure(Cause.NOT_DEFINITE, singular, "covs"),
        failure(Cause.OVERFLOW, ~jnp.isfinite(value)),
    )
    history = jnp.where(jnp.arange(max_iter) < state.iterations, state.history[1:], value)
    model = state.model._shifted(samples.centre)
    iterations, converged = jnp.maximum(state.iterations, 0), state.converged & status.ok
    result = EMResult(model, value, history, iterations, converged, state.collapsed, status)
    return nan_unless(status.ok, result)
