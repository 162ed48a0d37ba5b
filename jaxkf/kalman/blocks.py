"""Time in blocks: what bounds memory, and lets a recursion that has converged stop.

Each pass has a covariance half and a mean half. If the covariance half ended a block as it
began it, and the next block has the same matrices and gaps, its results are used again.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxkf.core.linalg import Matrix, diagonal, tr
from jaxkf.core.precision import eps
from jaxkf.core.transforms import only_if
from jaxkf.kalman.step import Covariance

T = TypeVar("T")

_LENGTHS = range(40, 81)


def block_length(steps: int) -> int:
    """A length that needs little padding; all the steps, if they are too few to gain."""
    if steps <= 4 * _LENGTHS[-1]:
        return steps
    return min(_LENGTHS, key=lambda length: (-steps % length, abs(length - 64)))


def split(tree: T, length: int) -> T:
    """Cut each time axis into (blocks, length), padded with zeros."""

    def cut(a: Matrix) -> Matrix:
        if a.ndim < 4:
            return a
        return jnp.pad(a, [(0, -len(a) % length), *[(0, 0)] * 3]).reshape(-1, length, *a.shape[1:])

    return jax.tree.map(cut, tree)


def merge(tree: T, steps: int) -> T:
    """Undo `split`."""
    return jax.tree.map(
        lambda a: a.reshape(math.prod(a.shape[:2]), *a.shape[2:])[:steps] if a.ndim > 4 else a, tree
    )


def _unchanged(before: Covariance, after: Covariance) -> Bool[Array, ""]:
    """Whether each entry moved by no more than rounding, relative to its own row and column."""
    size = jnp.sqrt(jnp.abs(diagonal(before.cov)))
    tolerance = 8 * before.cov.shape[0] * eps(size)
    same = jnp.abs(after.cov - before.cov) <= tolerance * size * tr(size)
    if before.root is not None and after.root is not None:
        # A root resolves thin directions that its square does not.
        pivots = diagonal(before.root)
        same &= jnp.abs(diagonal(after.root) - pivots) <= tolerance * pivots
    return same.all()


class Sweep(NamedTuple):
    """The ends of both halves, each block's output, and which blocks were used again."""

    spread: Covariance
    mean: Any
    outputs: Any
    reused: Bool[Array, " blocks"]


def sweep(
    covariances: Callable[[Covariance, Any], tuple[Covariance, Any]],
    means: Callable[[Any, Any, Any], tuple[Any, Any]],
    spread: Covariance,
    mean: Any,
    blocks: Any,
    repeats: Bool[Array, " blocks"] | None,
    reverse: bool = False,
    merged: int | None = None,
) -> Sweep:
    """Run both halves over the arrays that `split` has cut; the others are constant.

    `covariances(spread, block)` gives the next spread and a table, and `means(mean, block,
    table)` the next mean and an output. `repeats` says which blocks give the covariance half
    the same input as the block before; None says that none does. Given the number of steps as
    `merged`, outputs over time come as `merge` would leave them, which saves a copy.
    """
    varying, constant = eqx.partition(blocks, lambda a: a.ndim > 4)
    first = eqx.combine(jax.tree.map(lambda a: a[0], varying), constant)
    if (count := len(jax.tree.leaves(varying)[0])) == 1:
        spread, table = covariances(spread, first)
        mean, output = means(mean, first, table)
        outputs = jax.tree.map(lambda a: a if merged and a.ndim > 3 else a[None], output)
        return Sweep(spread, mean, outputs, jnp.zeros(1, bool))
    covariances, means = jax.jit(covariances), jax.jit(means)

    def room(output: Any) -> Matrix:
        over_time = merged and output.ndim > 3
        shape = (merged, *output.shape[1:]) if over_time else (count, *output.shape)
        return jnp.zeros(shape, output.dtype)

    def write(outputs: Matrix, output: Matrix, index: Array) -> Matrix:
        if outputs.ndim > output.ndim:
            return lax.dynamic_update_index_in_dim(outputs, output, index, 0)
        return _write_steps(outputs, output, index * len(output))

    def step(carry: Any, now: Any) -> tuple[Any, Any]:
        (state, mean, outputs), (index, block, repeat) = carry, now
        block, reuse = eqx.combine(block, constant), jnp.array(False)

        def compute(state: Any) -> Any:
            after, table = covariances(state[0], block)
            return after, table, _unchanged(state[0], after)

        if repeat is None:
            state = compute(state)
        else:
            reuse = state[2] & repeat
            state = only_if(~reuse, compute, state)
        mean, output = means(mean, block, state[1])
        return (state, mean, jax.tree.map(lambda a, b: write(a, b, index), outputs, output)), reuse

    table = jax.tree.map(jnp.zeros_like, covariances.eval_shape(spread, first)[1])
    outputs = jax.tree.map(room, means.eval_shape(mean, first, table)[1])
    start = (spread, table, jnp.array(False)), mean, outputs
    each = jnp.arange(count), varying, repeats
    (state, mean, outputs), reused = lax.scan(step, start, each, reverse=reverse)
    return Sweep(state[0], mean, outputs, reused)


def _write_steps(series: Matrix, block: Matrix, first: Array) -> Matrix:
    """The series with a block written in from step `first`, less its padding."""
    length = len(block)
    if len(series) % length == 0:
        return lax.dynamic_update_slice_in_dim(series, block, first, 0)
    return series.at[first + jnp.arange(length)].set(block, mode="drop", unique_indices=True)
