"""Fitting by an optax optimizer of the user's choice, on minibatches of series if asked."""

import dataclasses
from collections.abc import Hashable
from itertools import chain
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import paramax
from jax import lax
from jaxtyping import Array

from jaxkf.core.precision import Exact, cast, compiled, transformed, working_precision
from jaxkf.core.progress import progress
from jaxkf.core.snapshot import Snapshot
from jaxkf.core.transforms import select
from jaxkf.data.arrays import non_negative
from jaxkf.estimation.coordinates import flatten, only_parameters
from jaxkf.estimation.parameters import Parameter
from jaxkf.estimation.search import Search
from jaxkf.estimation.task import Task

_STRETCH = 20


class _Training(eqx.Module, Exact):
    tree: Any
    valid: Any
    """The last parameters whose likelihood could be computed."""
    memory: Any
    steps: Array


@dataclasses.dataclass(frozen=True)
class _Optimizer:
    """An optax transformation that is known by what it computes, such as its learning rate now."""

    fingerprint: Hashable
    transformation: Any = dataclasses.field(compare=False)

    @staticmethod
    def of(transformation: Any, task: Task) -> "_Optimizer":
        transformation = optax.with_extra_args_support(transformation)

        def first_step(tree: Any) -> Any:
            loss = lambda tree: optax.tree.norm(tree, squared=True)  # noqa: E731
            memory = transformation.init(tree)
            extras = {"value": loss(tree), "grad": tree, "value_fn": loss}
            return transformation.update(tree, memory, tree, **extras)

        with working_precision(task) as dtype:
            tree = jax.eval_shape(_starting_tree, task)
            return _Optimizer(Snapshot.of(first_step, (tree,), dtype).fingerprint(), transformation)


@compiled
def _starting_tree(task: Task) -> Any:
    return cast(only_parameters(task.start()), task.data.z.dtype)


def _with_fixed_entries(tree: Any, start: Any) -> Any:
    """The parameters with their fixed entries put back, as weight decay moves those too."""

    def restored(now: Parameter, first: Parameter) -> Parameter:
        return eqx.tree_at(lambda a: a.raw, now, jnp.where(now.movable(), now.raw, first.raw))

    return jax.tree.map(restored, tree, start, is_leaf=lambda node: isinstance(node, Parameter))


def train(
    task: Task, state: Search, key: Array | None, optimizer: Any, batch_size: int | None, steps: int
) -> Search:
    """Take `steps` steps; gives a search that stands at the result, ready to judge it."""
    count = len(task.data.z)
    if batch_size is not None and batch_size > count:
        raise ValueError(f"batch_size must be at most the {count} series of z; got {batch_size}.")
    optimizer = _Optimizer.of(optimizer, task)
    training = _begin(task, optimizer=optimizer)
    with progress() as show:
        for end in chain(() if transformed() else range(_STRETCH, steps, _STRETCH), [steps]):
            training = _train(
                task,
                training,
                key,
                non_negative(end, "max_iter"),
                optimizer=optimizer,
                batch_size=batch_size,
            )
            if not transformed():
                show(f"step {training.steps} of {steps}")
    return _stand(training, state)


@compiled
def _begin(task: Task, *, optimizer: Any) -> _Training:
    tree = _starting_tree(task)
    return _Training(tree, tree, optimizer.transformation.init(tree), jnp.int32(0))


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
    start, data = task.start(), task.data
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
        updates, memory = optimizer.transformation.update(
            gradient, now.memory, now.tree, value=value, grad=gradient, value_fn=loss
        )
        moved = _with_fixed_entries(optax.apply_updates(now.tree, updates), now.tree)
        onward = _Training(moved, now.tree, memory, now.steps + 1)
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
