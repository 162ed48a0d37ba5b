"""Two rules that JAX's transformations lack."""

from typing import Any, TypeVar

import jax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

T = TypeVar("T")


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
