"""Expectation-maximization for any model that has an E-step and an M-step.

`begin` makes the first state, and `run` iterates to the last. A caller that cannot hold its data
in memory computes each E-step itself, and calls `advance` for as long as `unfinished` holds.
"""

from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxkf.core.precision import Exact, eps
from jaxkf.core.printing import Record
from jaxkf.core.status import Status

# How many earlier log-likelihoods are compared with the latest, to see whether EM repeats itself.
_LONGEST_CYCLE = 64


class Expectation(NamedTuple):
    """The result of an E-step."""

    log_likelihood: Float[Array, ""]
    statistics: Any
    """The expected sufficient statistics, as a pytree that the M-step takes."""
    invalid: Any = None
    """Flags, of any shape, for the parts of the model that have no density. One stops the loop."""


class EMProblem(Protocol):
    """All that the loop needs to know about a kind of model. Models and data are pytrees."""

    def e_step(self, model: Any, data: Any) -> Expectation:
        """The log-likelihood of the data, and their expected statistics under the model."""
        ...

    def m_step(self, model: Any, statistics: Any) -> Any:
        """The model that follows `model`, given the statistics of its E-step."""
        ...


class EMState(eqx.Module, Exact):
    """The latest model whose log-likelihood is known, with the one before it and the one after."""

    iterations: Int[Array, ""]
    """The M-steps that led to `model`. It is −1 at first: the start is evaluated inside the loop,
    so that the E-step is compiled only once."""
    previous: tuple[Any, Any]
    """The model and the statistics whose M-step gave `model`."""
    model: Any
    statistics: Any
    """The statistics of `model`, whose M-step gave `next`."""
    next: Any
    history: Array
    """The log-likelihood of the start and of each later model, (max_iter + 1,)."""
    invalid: Array
    """The flags that any E-step has set."""
    converged: Bool[Array, ""]
    tolerance: Array | None
    """The change in the log-likelihood that counts as convergence. None runs every iteration."""
    status: Status
    """The result of the checks on the inputs."""

    @property
    def log_likelihood(self) -> Float[Array, ""]:
        """The log-likelihood of `model`."""
        return self.history[jnp.maximum(self.iterations, 0)]


def begin(
    problem: EMProblem, start: Any, data: Any, max_iter: int, tolerance: Any, status: Status
) -> EMState:
    """The state before the first E-step. Only the shapes of the data are used."""
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(problem.e_step, start, data))
    return EMState(
        iterations=jnp.int32(-1),
        previous=(start, zero.statistics),
        model=start,
        statistics=zero.statistics,
        next=start,
        history=jnp.zeros(max_iter + 1, zero.log_likelihood.dtype),
        invalid=jnp.array(False) if zero.invalid is None else zero.invalid,
        converged=jnp.array(False),
        tolerance=tolerance,
        status=status,
    )


def advance(problem: EMProblem, state: EMState, expectation: Expectation) -> EMState:
    """One iteration, given the E-step of `state.next`: test for convergence, then maximize."""
    i, (value, statistics, invalid) = state.iterations + 1, expectation
    converged = state.converged
    if state.tolerance is not None:
        rounding = 2 * eps(value) * jnp.abs(value)
        converged = (i > 0) & (jnp.abs(value - state.log_likelihood) <= state.tolerance + rounding)
        # Where a component has collapsed, rounding can exceed the tolerance. EM then goes in
        # circles, and comes back to exactly a value that it has had.
        earlier = i - 1 - jnp.arange(_LONGEST_CYCLE)
        converged |= ((state.history[jnp.maximum(earlier, 0)] == value) & (earlier >= 0)).any()
    return EMState(
        iterations=i,
        previous=(state.model, state.statistics),
        model=state.next,
        statistics=statistics,
        next=problem.m_step(state.next, statistics),
        history=state.history.at[i].set(value),
        invalid=state.invalid if invalid is None else jnp.logical_or(state.invalid, invalid),
        converged=converged,
        tolerance=state.tolerance,
        status=state.status,
    )


def unfinished(state: EMState) -> Bool[Array, ""]:
    """Whether the loop has neither failed, converged nor used up its iterations."""
    ok = state.status.ok & jnp.isfinite(state.log_likelihood) & ~state.invalid.any()
    return ok & ~state.converged & (state.iterations < len(state.history) - 1)


def run(problem: EMProblem, state: EMState, data: Any) -> EMState:
    """Iterate to the end. Without a tolerance the loop has a fixed length, and a derivative."""

    def iterate(state: EMState) -> EMState:
        return advance(problem, state, problem.e_step(state.next, data))

    if state.tolerance is None:
        return lax.fori_loop(0, len(state.history), lambda _, state: iterate(state), state)
    return lax.while_loop(unfinished, iterate, state)


class EMResult[Model](Record):
    """What `em` returns: the fitted model, and how it was reached.

    >>> import jaxkf as kf
    >>> result = kf.em(kf.GMM([1.0], [[0.0]], [[[1.0]]]), [[1.0], [5.0]])
    >>> print(result.model.means, result.converged)
    [[3.]] True
    """

    model: Model
    """The fitted model, of the same class as the start."""
    log_likelihood: Float[Array, ""]
    """The log-likelihood of `model`, summed over the samples with their weights."""
    history: Float[Array, " iterations"]
    """The log-likelihood after each iteration. Under a transformation, or with `throw=False`, the
    last value repeats up to `max_iter`."""
    iterations: Int[Array, ""]
    """The number of iterations that led to `model`."""
    converged: Bool[Array, ""]
    """Whether `tol` was met. It is False with `tol=None`."""
    collapsed: Bool[Array, " K"]
    """Which parts of the model the data do not support. For a mixture, these are the components
    that are empty, or that would have no density without `reg`."""
    status: Status
    """Whether the fit succeeded and, if not, why."""
    starts: Float[Array, " n_init"]
    """The log-likelihood that each start reached."""


class EMStep[Model](Record):
    """What `em_step` returns: the result of one iteration.

    >>> import jaxkf as kf
    >>> step = kf.em_step(kf.GMM([1.0], [[0.0]], [[[1.0]]]), [[1.0], [5.0]], reg=0)
    >>> print(step.model.means, step.log_likelihood.round(2))
    [[3.]] -14.84
    """

    model: Model
    """The model after the step."""
    log_likelihood: Float[Array, ""]
    """The log-likelihood of the model before the step, summed over the weighted samples."""
    collapsed: Bool[Array, " K"]
    """Which parts of the new model the data do not support, as in `EMResult`."""
    status: Status
    """Whether the step succeeded and, if not, why."""
