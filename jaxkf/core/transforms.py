"""Rules that JAX's transformations lack."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool

from jaxkf.core.sharding import shard_count


def select[T](condition: Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` for trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def map_chunks[T](function: Callable[[Any], T], rows: Any, length: int) -> T:
    """Apply a function of many rows to about `length` of them at a time."""
    N = len(jax.tree.leaves(rows)[0])
    if length >= N:
        return function(rows)
    if (groups := shard_count(N)) > 1:
        chunks = jax.vmap(lambda rows: _map_chunks(function, rows, length))(in_groups(rows, groups))
        return jax.tree.map(lambda a: lax.collapse(a, 0, 2), chunks)
    return _map_chunks(function, rows, length)


def map_first[T](function: Callable[[Any], T], rows: Any, count: Array) -> T:
    """`lax.map` over the first `count` rows, with zeros for the others. It has no gradient."""
    N = len(jax.tree.leaves(rows)[0])

    def row(i: Any) -> Any:
        return jax.tree.map(lambda a: jnp.asarray(a)[i], rows)

    # The shapes come from the one trace that the loop then uses.
    apply = jax.jit(function, inline=True)
    zeros = jax.tree.map(lambda a: jnp.zeros((N, *a.shape), a.dtype), apply.eval_shape(row(0)))

    def fill(i: Array, results: T) -> T:
        return jax.tree.map(lambda a, new: a.at[i].set(new), results, apply(row(i)))

    return lax.fori_loop(0, count, fill, zeros)


def in_groups[T](rows: T, groups: int) -> T:
    """Equal runs of rows, on a new first axis."""
    return jax.tree.map(lambda a: a.reshape(groups, len(a) // groups, *a.shape[1:]), rows)


def _map_chunks[T](function: Callable[[Any], T], rows: Any, length: int) -> T:
    N = len(jax.tree.leaves(rows)[0])
    length = min(length, N)
    # Padding copies the rows and the results, so a length that needs none is worth looking for.
    # Best of all is one that fills the vector registers.
    divisors = [n for n in range(length, length // 2, -1) if N % n == 0]
    length = min(divisors, key=lambda n: n % 8 > 0, default=length)

    def cut(a: Array) -> Array:
        padded = jnp.concatenate([a, a[: -N % length]]) if N % length else a
        return padded.reshape(-1, length, *a.shape[1:])

    # Recomputing a chunk in cache is quicker than fetching what it kept for its derivative.
    chunks = lax.map(jax.checkpoint(function, prevent_cse=False), jax.tree.map(cut, rows))
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:N], chunks)


@custom_vmap
def any_member(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether the flag is set for any member of the enclosing `vmap`s.

    A `cond` on this runs one branch, where a `cond` on a batched flag would run both.
    """
    return flag


@any_member.def_vmap
def _any_member(size: int, batched: Any, flag: Array) -> tuple[Array, bool]:
    return any_member(flag.any()), False


def refuse_derivative[T](tree: T, message: str) -> T:
    """The tree unchanged; differentiating through it raises a `TypeError` with the message."""

    def rule(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(rule)
    return identity(tree)


def only_if[T](needed: Bool[Array, ""], change: Callable[[T], T], values: T) -> T:
    """The values, changed if needed. They have no derivative."""
    # Unlike a `cond`, a loop copies nothing when it is skipped, and is skipped under `vmap` too.
    start = lax.stop_gradient((needed, values))
    return lax.while_loop(lambda s: s[0], lambda s: (jnp.array(False), change(s[1])), start)[1]


def repair[T](values: T, needed: Bool[Array, ""], function: Callable[[], T]) -> T:
    """The values, or if needed `function()`, which gives the same ones more accurately."""
    return lax.cond(any_member(needed), lambda: select(needed, function(), values), lambda: values)


def define_primitive(name: str, run: Any, shapes: Any, jvp: Any, batch: Any, many: bool) -> Any:
    """A JAX primitive with these rules, and one result or `many`. Lowering traces `run`."""
    primitive = Primitive(f"jaxkf_{name}")
    primitive.multiple_results = many
    primitive.def_impl(run)
    primitive.def_abstract_eval(shapes)
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=many))
    ad.primitive_jvps[primitive], batching.primitive_batchers[primitive] = jvp, batch
    return primitive


@jax.custom_jvp
def with_derivative[T](values: T, like: T) -> T:
    """The values, with the derivatives of `like`, which is not computed unless they are taken."""
    return values


with_derivative.defjvp(lambda primals, tangents: (with_derivative(*primals), tangents[1]))
