"""Fast paths that JAX never differentiates.

A fast path may freeze a recursion, branch on its data, or take a square root of a singular
matrix. Differentiating it would be silently wrong, so it runs inside a primitive whose
derivative is that of the plain computation. The primitive also puts the batch of any `vmap` on the
last axis, where `jaxkf.core.linalg` wants it. `sequential_vmap` makes that batch a loop.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.interpreters import ad, partial_eval

from jaxkf.core import tuning
from jaxkf.core.programs import get_program
from jaxkf.core.sharding import shard_count
from jaxkf.core.transforms import define_primitive, map_chunks


def fast_primal[T](function: Callable[..., T]) -> Callable[..., T]:
    """Evaluate `function(*args, fast=True)`, and differentiate `function(*args, fast=False)`.

    The two must agree to rounding. Keywords are static options. Every array, in and out, is
    floating and has lanes as its last axis.
    """

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> T:
        return _bind(_in_lanes, function, args, options)

    return call


def sequential_vmap[T](function: Callable[..., T]) -> Callable[..., T]:
    """On a CPU, make `vmap` of this function a loop that takes `batch_size` members at a time.

    Their work then stays in cache, and a member taken alone does not wait for a slower one to
    converge. Other keywords are static options.
    """

    def plain(*args: Any, fast: bool, **options: Any) -> T:
        return function(*args, **options)

    @functools.wraps(function)
    def call(*args: Any, batch_size: int = 1, **options: Any) -> T:
        return _bind(_sequential_vmap, plain, args, options, batch_size=batch_size)

    return call


def _bind(primitive: Any, function: Any, args: Any, options: Any, **params: Any) -> Any:
    """The primitive holds the fast path's `jaxpr`, and the `task` to trace for other shapes."""
    leaves, structure = jax.tree.flatten(args)
    task = (function, structure, tuple(options.items()))
    traced = _trace(task, leaves)
    outputs = primitive.bind(*leaves, task=task, jaxpr=traced.jaxpr, **params)
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), outputs)


def _trace(task: Any, arrays: Any) -> Any:
    abstract = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    return get_program(_run, (task, True), abstract).run.trace(*abstract)


def _run(task: Any, fast: bool, *leaves: Any) -> Any:
    function, structure, options = task
    with jax.default_matmul_precision("highest"):
        return function(*jax.tree.unflatten(structure, leaves), fast=fast, **dict(options))


def _evaluate(*leaves: Any, jaxpr: Any, **_: Any) -> list[Any]:
    # JAX drops the dead code of a program before it lowers it, but cannot see into a primitive.
    live = partial_eval.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals), instantiate=True)[0]
    return jax.core.eval_jaxpr(live, jaxpr.consts, *leaves)


def _differentiate(primals: Any, tangents: Any, *, task: Any, jaxpr: Any, **_: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def plain(*moved: Any) -> list[Any]:
        replaced = dict(zip(moving, moved, strict=True))
        leaves = [replaced.get(i, primal) for i, primal in enumerate(primals)]
        results = jax.tree.leaves(get_program(_run, (task, False), leaves).run(*leaves))
        return [jnp.broadcast_to(a, b.shape) for a, b in zip(results, jaxpr.out_avals, strict=True)]

    return jax.jvp(plain, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch_in_lanes(arrays: Any, axes: Any, *, task: Any, jaxpr: Any) -> tuple[Any, Any]:
    # The members of this vmap and the lanes of any inner one are merged into one axis.
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    split = [a[..., None, :] if axis is None else jnp.moveaxis(a, axis, -2) for a, axis in pairs]
    lanes = max(array.shape[-1] for array in split)

    def merge(array: Any) -> Any:
        head = array.shape[:-2]
        if array.shape[-2:] == (1, 1):
            return array[..., 0]
        return jnp.broadcast_to(array, (*head, size, lanes)).reshape(*head, size * lanes)

    def unmerge(array: Any, single: Any) -> tuple[Any, int | None]:
        if array.shape[-1] == 1:
            return jnp.broadcast_to(array, single.shape), None
        array = array.reshape(*array.shape[:-1], size, lanes)
        return array[..., : single.shape[-1]], array.ndim - 2

    merged = list(map(merge, split))
    results = _in_lanes.bind(*merged, task=task, jaxpr=_trace(task, merged).jaxpr)
    results = list(map(unmerge, results, jaxpr.out_avals))
    return [array for array, _ in results], [axis for _, axis in results]


def _batch_as_loop(arrays: Any, axes: Any, *, batch_size: int, **params: Any) -> tuple[Any, Any]:
    pairs = list(zip(arrays, axes, strict=True))
    stacks = [None if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs]
    size = len(jax.tree.leaves(stacks)[0])

    def member(rows: list[Any], alone: bool = False) -> list[Any]:
        leaves = [array if row is None else row for array, row in zip(arrays, rows, strict=True)]
        run = _sequential_vmap.bind if alone else _evaluate
        return run(*leaves, batch_size=batch_size, **params)

    if not tuning.loops_are_cheap() or size <= batch_size:
        results = jax.vmap(member)(stacks)
    elif batch_size == 1 and shard_count(size) == 1:
        # Bound again, so that an enclosing `vmap` becomes a loop too.
        results = jax.lax.map(functools.partial(member, alone=True), stacks)
    else:
        results = map_chunks(jax.vmap(member), stacks, batch_size)
    return results, [0] * len(results)


_rules = _evaluate, lambda *_, jaxpr, **__: jaxpr.out_avals, _differentiate
_in_lanes = define_primitive("fast_primal", *_rules, _batch_in_lanes, many=True)
_sequential_vmap = define_primitive("sequential_vmap", *_rules, _batch_as_loop, many=True)
