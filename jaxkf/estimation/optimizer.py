"""Fitting by an optax optimizer of the user's choice, on minibatches of series if asked."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import paramax
from jax import lax
from jaxtyping import Array

from jaxkf.core.arrays import non_negative
from jaxkf.core.precision import Exact, cast, compiled, transformed
from jaxkf.core.progress import Progress
from jaxkf.core.transforms import select
from jaxkf.estimation.coordinates import flatten, only_parameters
from jaxkf.estimation.search import Search
from jaxkf.estimation.task import Task

_STRETCH = 20


class _Training(eqx.Module, Exact):
    tree: Any
    valid: Any
    """The last parameters whose likelihood could be computed."""
    memory: Any
    steps: Array


def train(
    task: Task, state: Search, key: Array | None, optimizer: Any, batch_size: int | None, steps: int
) -> Search:
    """Take `steps` steps; gives a search that stands at the result, ready to judge it."""
    count = len(task.data.z)
    if batch_size is not None and batch_size > count:
        raise ValueError(f"batch_size must be at most the {count} series of z; got {batch_size}.")
    training, progress = _begin(task, optimizer=optimizer), Progress()
    for end in [steps] if transformed() else [*range(_STRETCH, steps, _STRETCH), steps]:
        training = _train(
            task,
            training,
            key,
            non_negative(end, "max_iter"),
            optimizer=optimizer,
            batch_size=batch_size,
        )
        if not transformed():
            progress.show(f"step {training.steps} of {steps}")
    progress.close()
    return _stand(training, state)


@compiled
def _begin(task: Task, *, optimizer: Any) -> _Training:
    tree = cast(only_parameters(task.spec.start(task.data.z)), task.data.z.dtype)
    return _Training(tree, tree, optimizer.init(tree), jnp.int32(0))


@compiled
def _train(
    task: Task,
    training: _Training,
    key: Array | None,
    end: Array,
    *,
    optimizer: Any,
    batch_size: int | None,
) -> _Training:
    start, data = task.spec.start(task.data.z), task.data
    key = jax.random.key(0) if key is None else key
    wrapper = lambda node: node is None or isinstance(node, paramax.AbstractUnwrappable)  # noqa: E731

    def step(now: _Training) -> _Training:
        part, share = task, 1.0
        if batch_size is not None:
            rows = jax.random.choice(
                jax.random.fold_in(key, now.steps), len(data.z), (batch_size,), False
            )
            part = dataclasses.replace(task, data=jax.tree.map(lambda a: a[rows], data))
            share = batch_size / len(data.z)

        def loss(tree: Any) -> Array:
            whole = eqx.combine(tree, start, is_leaf=wrapper)
            count = share * jnp.isfinite(data.z).sum(dtype=data.z.dtype)
            return -part.log_likelihood(paramax.unwrap(whole))[0] / count

        value, gradient = jax.value_and_grad(loss)(now.tree)
        updates, memory = optax.with_extra_args_support(optimizer).update(
            gradient, now.memory, now.tree, value=value, grad=gradient, value_fn=loss
        )
        onward = _Training(optax.apply_updates(now.tree, updates), now.tree, memory, now.steps + 1)
        halfway = jax.tree.map(
            lambda a, b: jnp.where(jnp.isfinite(a), (a + b) / 2, b), now.tree, now.valid
        )
        return select(
            jnp.isfinite(value), onward, _Training(halfway, now.valid, now.memory, now.steps + 1)
        )

    return lax.while_loop(lambda now: now.steps < end, step, training)


@compiled
def _stand(training: _Training, state: Search) -> Search:
    moved = state.at(flatten(training.valid)).failed(state.status)
    # With no stride, the search leaves the variances as the optimizer made them.
    sizing = moved.sizing._replace(stride=0 * moved.sizing.stride)
    return dataclasses.replace(moved, sizing=sizing, iterations=training.steps)
