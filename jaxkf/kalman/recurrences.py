"""Loops over time: a scan that takes constant arrays too, and the two linear recurrences."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core.linalg import Matrix, mm, tr
from jaxkf.core.platform import on_cpu

Carry = TypeVar("Carry")
T = TypeVar("T")

# On an accelerator, so that kernels fuse across steps and the counter needs fewer of its own.
_UNROLLED_STEPS = 4


def lanes_of(*trees: Any) -> int:
    """The number of lanes that arrays have together."""
    return max(leaf.shape[-1] for leaf in jax.tree.leaves(trees))


def widen(tree: T, lanes: int) -> T:
    """Give every array this many lanes."""
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], lanes)), tree)


def scan(
    step: Callable[[Carry, T], tuple[Carry, Any]], carry: Carry, arrays: T, reverse: bool = False
) -> tuple[Carry, Any]:
    """`lax.scan` over the arrays that have a time axis; the others are the same at each step."""
    varying, constant = eqx.partition(arrays, lambda a: a.ndim > 3)
    return lax.scan(
        lambda carry, now: step(carry, eqx.combine(now, constant)),
        widen(carry, lanes_of(carry, arrays)),
        varying,
        reverse=reverse,
        unroll=1 if on_cpu() else _UNROLLED_STEPS,
    )


def recur(
    F: Matrix, u: Matrix, x: Matrix, *, parallel: bool, reverse: bool = False, both: bool = False
) -> tuple[Matrix, Matrix]:
    """Run x ← F x + u, or with `both` x ← F x F' + u. Returns the last x and x before each step.

    In reverse it runs the adjoint recurrence, with F' for F.
    """

    def move(x: Matrix, step: tuple[Matrix, Matrix]) -> Matrix:
        F, u = tr(step[0]) if reverse else step[0], step[1]
        return mm(F, mm(x, tr(F)) if both else x) + u

    if not parallel:
        return scan(lambda x, step: (move(x, step), x), x, (F, u), reverse)

    def compose(first: tuple[Matrix, Matrix], then: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        return mm(first[0], then[0]) if reverse else mm(then[0], first[0]), move(first[1], then)

    steps = (F, widen(u, lanes_of(F, u)))
    after = move(x, lax.associative_scan(compose, steps, reverse=reverse))
    return after[0 if reverse else -1], shift(after, x, reverse)


def shift(series: Matrix, first: Matrix, reverse: bool = False) -> Matrix:
    """The series one step late, led by `first`; or, reversed, one step early and ended by it."""
    lanes = lanes_of(series, first)
    series, first = widen((series, first[None]), lanes)
    return jnp.concatenate([series[1:], first] if reverse else [first, series[:-1]])
