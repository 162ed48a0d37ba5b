"""Fitting by an optax optimizer of the user's choice, on minibatches of series if asked."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import paramax
from jaxtyping import Array, Int

from jaxkf.core.precision import Exact, cast, compiled, transformed, working_precision
from jaxkf.core.progress import progress
from jaxkf.core.snapshot import Snapshot
from jaxkf.core.transforms import select
from jaxkf.data.arrays import non_negative
from jaxkf.estimation.coordinates import flatten, is_parameter, only_parameters
from jaxkf.estimation.parameters import Parameter
from jaxkf.estimation.search import Search
from jaxkf.estimation.task import Task

_STEPS_PER_REPORT = 20


class _Training(eqx.Module, Exact):
    """The state of the training loop."""

    params: Any
    last_valid: Any
    """The last parameters whose likelihood could be computed."""
    optax_state: Any
    steps: Int[Array, ""]


@dataclass(frozen=True)
class Optimizer:
    """An optax transformation with its batch size, as a static argument of a compiled function.

    It compares by what the transformation computes. So an equal optimizer reuses the program, and
    one whose learning rate is a variable that has changed does not.
    """

    fingerprint: Hashable
    batch_size: int | None
    transformation: Any = field(compare=False)

    @staticmethod
    def of(transformation: Any, batch_size: int | None, task: Task) -> "Optimizer":
        if batch_size is not None and batch_size > (B := len(task.data.z)):
            raise ValueError(f"batch_size must be at most the {B} series of z; got {batch_size}.")
        transformation = optax.with_extra_args_support(transformation)

        def first_step(params: Any) -> Any:
            loss = lambda params: optax.tree.norm(params, squared=True)  # noqa: E731
            extras = {"value": loss(params), "grad": params, "value_fn": loss}
            return transformation.update(params, transformation.init(params), params, **extras)

        with working_precision(task) as dtype:
            snapshot = Snapshot.of(first_step, (jax.eval_shape(_initial_params, task),), dtype)
        return Optimizer(snapshot.fingerprint(), batch_size, transformation)


def train(task: Task, state: Search, key: Any, optimizer: Optimizer, steps: int) -> Search:
    """Take `steps` steps, and give a search at the result that will only test for convergence."""
    training = _begin(task, optimizer=optimizer)
    with progress() as show:
        for pause in () if transformed() else range(_STEPS_PER_REPORT, steps, _STEPS_PER_REPORT):
            training = _train(task, training, key, non_negative(pause, "step"), optimizer=optimizer)
            show(f"step {training.steps} of {steps}")
    training = _train(task, training, key, non_negative(steps, "max_iter"), optimizer=optimizer)
    return _search_at_optimum(training, state)


@compiled
def _initial_params(task: Task) -> Any:
    return cast(only_parameters(task.initial_params()), task.data.z.dtype)


@compiled
def _begin(task: Task, *, optimizer: Optimizer) -> _Training:
    params = _initial_params(task)
    return _Training(params, params, optimizer.transformation.init(params), jnp.int32(0))


def _restore_fixed(new: Parameter, old: Parameter) -> Parameter:
    """Put back the fixed entries, since weight decay moves even those that have no gradient."""
    return eqx.tree_at(lambda a: a.raw, new, jnp.where(new._movable(), new.raw, old.raw))


@compiled
def _train(task: Task, start: _Training, key: Any, end: Any, *, optimizer: Optimizer) -> _Training:
    """Train on the mean log-likelihood until `end` steps have been taken in all."""
    initial, data, batch_size = task.initial_params(), task.data, optimizer.batch_size
    key, B = jax.random.key(0) if key is None else key, len(data.z)
    is_wrapper = lambda node: isinstance(node, paramax.AbstractUnwrappable | None)  # noqa: E731

    def step(now: _Training) -> _Training:
        batch, count = task, (batch_size or B) / B * data.count()
        if batch_size is not None:
            rows = jax.random.choice(jax.random.fold_in(key, now.steps), B, (batch_size,), False)
            batch = replace(task, data=data.take(rows))

        def loss(params: Any) -> Array:
            values = paramax.unwrap(eqx.combine(params, initial, is_leaf=is_wrapper))
            return -batch.log_likelihood(values)[0] / count

        value, gradient = jax.value_and_grad(loss)(now.params)
        updates, optax_state = optimizer.transformation.update(
            gradient, now.optax_state, now.params, value=value, grad=gradient, value_fn=loss
        )
        moved = optax.apply_updates(now.params, updates)
        moved = jax.tree.map(_restore_fixed, moved, now.params, is_leaf=is_parameter)
        # After an invalid model, go halfway back to the last valid one.
        pair = now.params, now.last_valid
        halfway = jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(a), (a + b) / 2, b), *pair)
        onward, back = (moved, now.params, optax_state), (halfway, now.last_valid, now.optax_state)
        return _Training(*select(jnp.isfinite(value), onward, back), now.steps + 1)

    return jax.lax.while_loop(lambda now: now.steps < end, step, start)


@compiled
def _search_at_optimum(training: _Training, state: Search) -> Search:
    """Move a new search to the trained parameters. A step size of 0 keeps the variances there."""
    x = flatten(training.last_valid)
    sizing = state.sizing._replace(x=x, step_size=0 * state.sizing.step_size)
    return replace(state, best=state.best._replace(x=x), sizing=sizing, iterations=training.steps)
