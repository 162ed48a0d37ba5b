"""Loops over time: a scan that takes constant arrays too, and the linear recurrence on it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core import tuning
from jaxkf.core.linalg import Matrix, mm, tr
from jaxkf.kalman.matrices import varies

Ends = tuple[Matrix, Matrix]
"""The result of a recurrence: the value after all the steps, and that before each step."""


def lanes_of(*trees: Any) -> int:
    """The number of lanes that arrays have together."""
    return max(leaf.shape[-1] for leaf in jax.tree.leaves(trees))


def widen[T](tree: T, lanes: int) -> T:
    """Give every array this many lanes."""
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], lanes)), tree)


def scan[Carry, T](
    step: Callable[[Carry, T], tuple[Carry, Any]], carry: Carry, arrays: T, reverse: bool = False
) -> tuple[Carry, Any]:
    """`lax.scan` over the arrays that have a time axis; the others are the same at each step."""
    varying, constant = eqx.partition(arrays, varies)
    return lax.scan(
        lambda carry, now: step(carry, eqx.combine(now, constant)),
        widen(carry, lanes_of(carry, arrays)),
        varying,
        reverse=reverse,
        unroll=tuning.unrolled_steps(),
    )


def recur_once(x: Matrix, F: Matrix, u: Matrix, reverse: bool, both: bool) -> Matrix:
    """F x + u, or with `both` F x F' + u. In reverse, F' takes the place of F."""
    F = tr(F) if reverse else F
    return mm(F, mm(x, tr(F)) if both else x) + u


def recur(
    F: Matrix, u: Matrix, x: Matrix, reverse: bool = False, both: bool = False, scan: Any = scan
) -> Ends:
    """Apply `recur_once` at every step."""
    step = lambda x, now: (recur_once(x, now[0], now[1], reverse, both), x)  # noqa: E731
    return scan(step, widen(x, lanes_of(F, u, x)), (F, u), reverse)


def shift(series: Matrix, first: Matrix, reverse: bool = False) -> Matrix:
    """The series one step late, led by `first`; or, reversed, one step early and ended by it."""
    series, first = widen((series, first[None]), lanes_of(series, first))
    return jnp.concatenate([series[1:], first] if reverse else [first, series[:-1]])
