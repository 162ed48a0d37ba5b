"""Rules that JAX's transformations lack."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

T = TypeVar("T")


def select(condition: Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` for trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


@custom_vmap
def any_member(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether the flag is set for any member of the enclosing `vmap`s.

    A `cond` on this runs one branch, where a `cond` on a batched flag would run both.
    """
    return flag


@any_member.def_vmap
def _any_member(size: int, batched: Any, flag: Array) -> tuple[Array, bool]:
    return any_member(flag.any()), False


def refuse_derivative(tree: T, message: str) -> T:
    """The tree unchanged; differentiating through it raises a `TypeError` with the message."""

    def rule(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(rule)
    return identity(tree)


def repair(values: T, needed: Bool[Array, ""], function: Callable[..., T], *args: Any) -> T:
    """The values, or if needed `function(*args)`, which gives the same ones more accurately.

    The derivative is always that of `values`.
    """
    still, needed, args = lax.stop_gradient((values, needed, args))
    # Unlike a `cond`, a loop copies nothing when it is skipped, and is skipped under `vmap` too.
    _, better = lax.while_loop(
        lambda state: state[0], lambda _: (jnp.array(False), function(*args)), (needed, still)
    )
    return _with_derivative(better, values)


@jax.custom_jvp
def _with_derivative(values: T, like: T) -> T:
    return values


@_with_derivative.defjvp
def _with_derivative_jvp(primals: Any, tangents: Any) -> Any:
    return jax.tree.map(lambda a, b: a + (b - lax.stop_gradient(b)), *primals), tangents[1]
