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
) -> Sweep:
    """Run both halves over the arrays that `split` has cut; the others are constant.

    `covariances(spread, block)` gives the next spread and a table, and `means(mean, block,
    table)` the next mean and an output. `repeats` says which blocks give the covariance half
    the same input as the block before; None says that none does.
    """
    varying, constant = eqx.partition(blocks, lambda a: a.ndim > 4)
    first = eqx.combine(jax.tree.map(lambda a: a[0], varying), constant)
    if len(jax.tree.leaves(varying)[0]) == 1:
        spread, table = covariances(spread, first)
        mean, output = means(mean, first, table)
        return Sweep(spread, mean, jax.tree.map(lambda a: a[None], output), jnp.zeros(1, bool))
    covariances = jax.jit(covariances)

    def step(carry: Any, now: Any) -> tuple[Any, Any]:
        (spread, table, settled), mean = carry
        block, reuse = eqx.combine(now[0], constant), jnp.array(False)

        def compute() -> Any:
            after, table = covariances(spread, block)
            return after, table, _unchanged(spread, after)

        if repeats is None:
            state = compute()
        else:
            reuse = settled & now[1]
            state = lax.cond(reuse, lambda: (spread, table, settled), compute)
        mean, output = means(mean, block, state[1])
        return (state, mean), (output, reuse)

    table = jax.tree.map(jnp.zeros_like, covariances.eval_shape(spread, first)[1])
    start = ((spread, table, jnp.array(False)), mean)
    (state, mean), (outputs, reused) = lax.scan(step, start, (varying, repeats), reverse=reverse)
    return Sweep(state[0], mean, outputs, reused)
