"""Fast paths that JAX never differentiates.

A fast path may freeze a recursion, branch on its data, or take a square root of a singular
matrix. Differentiating it would be silently wrong, so it runs inside a primitive whose
derivative is that of the plain computation. (`custom_jvp` would do, but JAX 0.10 forgets such a
rule for second derivatives inside a `scan`.) The primitive also puts the batch of any `vmap` on
the last axis, where `jaxkf.core.linalg` wants it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")

_primitive = Primitive("jaxkf_shortcut")
_primitive.multiple_results = True


def shortcut(function: Callable[..., T]) -> Callable[..., T]:
    """Evaluate `function(*args, fast=True)`, and differentiate `function(*args, fast=False)`.

    The two must agree to rounding. Keywords are static options. Every array, in and out, is
    floating and has lanes as its last axis.
    """

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> T:
        leaves, structure = jax.tree.flatten(args)
        task = (function, structure, tuple(options.items()))
        result = jax.tree.structure(_run.eval_shape(_abstract(leaves), task, True))
        return jax.tree.unflatten(result, _primitive.bind(*leaves, task=task))

    return call


def _abstract(arrays: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _run(leaves: list[Any], task: Any, fast: bool) -> Any:
    function, structure, options = task
    with jax.default_matmul_precision("highest"):
        return function(*jax.tree.unflatten(structure, leaves), fast=fast, **dict(options))


def _evaluate(*leaves: Any, task: Any) -> list[Any]:
    return jax.tree.leaves(_run(list(leaves), task, True))


def _shapes(*arrays: Any, task: Any) -> list[Any]:
    results = jax.tree.leaves(_run.eval_shape(_abstract(arrays), task, True))
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in results]


def _differentiate(primals: Any, tangents: Any, *, task: Any) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def plain(*moved: Any) -> list[Any]:
        replaced = dict(zip(moving, moved, strict=True))
        leaves = [replaced.get(i, primal) for i, primal in enumerate(primals)]
        results = jax.tree.leaves(_run(leaves, task, False))
        shapes = _shapes(*primals, task=task)
        return [jnp.broadcast_to(a, like.shape) for a, like in zip(results, shapes, strict=True)]

    return jax.jvp(plain, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(arrays: Any, axes: Any, *, task: Any) -> tuple[list[Any], list[int | None]]:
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

    singles = [jax.ShapeDtypeStruct(a.shape[:-2] + a.shape[-1:], a.dtype) for a in split]
    results = _primitive.bind(*map(merge, split), task=task)
    results = list(map(unmerge, results, _shapes(*singles, task=task)))
    return [array for array, _ in results], [axis for _, axis in results]


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_shapes)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_primitive] = _differentiate
batching.primitive_batchers[_primitive] = _batch
