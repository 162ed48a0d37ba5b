"""Loops over time: a scan that takes constant arrays too, a parallel one, and two recurrences."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core import tuning
from jaxkf.core.linalg import Matrix, mm, tr
from jaxkf.core.transforms import select
from jaxkf.kalman.matrices import varies

Carry = TypeVar("Carry")
T = TypeVar("T")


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
    varying, constant = eqx.partition(arrays, varies)
    return lax.scan(
        lambda carry, now: step(carry, eqx.combine(now, constant)),
        widen(carry, lanes_of(carry, arrays)),
        varying,
        reverse=reverse,
        unroll=tuning.unrolled_steps(),
    )


def prefixes(combine: Callable[[T, T], T], steps: T, reverse: bool = False) -> T:
    """What `lax.associative_scan` gives, from a program whose size does not grow with the steps.

    Short runs of steps are combined side by side, and then their totals by doubling. `combine`
    must be finite on zeros, which stand in where there is nothing to combine.
    """
    each, count = jax.tree.map, len(jax.tree.leaves(steps)[0])
    run = tuning.PARALLEL_RUN
    runs, order = -(-count // run), -1 if reverse else 1

    def cut(a: Matrix) -> Matrix:
        a = jnp.pad(a[::order], [(0, -count % run)] + [(0, 0)] * (a.ndim - 1))
        return a.reshape(runs, run, *a.shape[1:]).swapaxes(0, 1)

    def led_by(totals: T, distance: Any, partial: T) -> T:
        """Each run's results, after the total of the run that lies `distance` before it."""
        led = (jnp.arange(runs) >= distance)[:, None, None, None]
        earlier = each(lambda a: jnp.where(led, a[jnp.arange(runs) - distance], 0), totals)
        earlier = each(lambda a, like: jnp.broadcast_to(a, like.shape), earlier, partial)
        return select(led, combine(earlier, partial), partial)

    steps = each(cut, steps)
    first, rest = each(lambda a: a[0], steps), each(lambda a: a[1:], steps)
    totals, partial = lax.scan(lambda total, step: (combine(total, step), total), first, rest)
    partial = each(lambda a, last: jnp.concatenate([a, last[None]]), partial, totals)
    doublings = (runs - 1).bit_length()
    totals = lax.fori_loop(0, doublings, lambda i, totals: led_by(totals, 1 << i, totals), totals)
    partial = led_by(totals, 1, partial)
    return each(lambda a: lax.collapse(a.swapaxes(0, 1), 0, 2)[:count][::order], partial)


def recur(
    F: Matrix,
    u: Matrix,
    x: Matrix,
    *,
    parallel: bool = False,
    reverse: bool = False,
    both: bool = False,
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
    after = move(x, prefixes(compose, steps, reverse))
    return after[0 if reverse else -1], shift(after, x, reverse)


def shift(series: Matrix, first: Matrix, reverse: bool = False) -> Matrix:
    """The series one step late, led by `first`; or, reversed, one step early and ended by it."""
    lanes = lanes_of(series, first)
    series, first = widen((series, first[None]), lanes)
    return jnp.concatenate([series[1:], first] if reverse else [first, series[:-1]])
