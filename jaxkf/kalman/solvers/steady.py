"""Time in blocks, which bounds memory and lets a covariance recursion that has converged stop.

Each pass has a covariance half and a mean half. If the covariance half ended a block as it began
it, and the next block has the same matrices and gaps, its results are used again.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxkf.core import tuning
from jaxkf.core.linalg import Matrix, diagonal, tr
from jaxkf.core.precision import eps
from jaxkf.core.transforms import only_if
from jaxkf.kalman.matrices import varies
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import scan
from jaxkf.kalman.solvers.interface import (
    Answer,
    Halves,
    History,
    Keep,
    Query,
    Recursion,
    assess,
    prepared,
)
from jaxkf.kalman.step import Cov, Gain, Moments, predict_covariance, update_covariance


@dataclass(frozen=True)
class Steady(Recursion):
    """The sequential recursion, a block of steps at a time."""

    length: int
    """The steps in a block."""
    reuse: bool
    """Whether to look for a steady state, which needs constant matrices."""
    checkpoints: bool = False
    """Whether to keep only each block's first covariance, and compute its gains again later."""

    def solve(self, query: Query, steps: Steps, start: Moments) -> Answer:
        steps, start = prepared(steps, start)
        (T, m, _, _), (n, _, lanes) = steps.y.shape, start.P.cov.shape
        size = T * query.history_size(n, m) * lanes * steps.y.dtype.itemsize
        keeping = functools.partial(query.answer, self, steps, start)
        recomputing = functools.partial(query.answer, replace(self, checkpoints=True), steps, start)
        small, large = tuning.history_limits()
        if size > large:
            return recomputing()
        if size > small and self.reuse:
            return lax.cond(_same_gaps(self._split(steps)).mean() > 0.5, recomputing, keeping)
        return keeping()

    def forward(self, steps: Steps, start: Moments, keep: Keep) -> History:
        def covariances(P: Cov, block: Steps) -> tuple[Cov, Any]:
            after, (predicted, gain) = _covariances(P, block)
            kept = jax.tree.map(lambda a: a[None], P) if self.checkpoints else keep(predicted, gain)
            return after, (*assess(block, predicted, gain), kept)

        def means(x: Matrix, block: Steps, table: Any) -> tuple[Matrix, Any]:
            accuracy, factors, kept = table
            after, means = self.means(x, block, factors)
            return after, (accuracy, kept, means)

        blocks, halves = self._split(steps), Halves(covariances, means, start)
        sweep = self._sweep(halves, blocks, _same_gaps(blocks), len(steps.y))
        return History(*sweep.outputs)._replace(private=((blocks, *sweep.blocks[1:]), sweep.reused))

    def backward(self, halves: Halves, steps: Steps, history: History, keep: Keep) -> Any:
        def recomputed(N: Cov, block: Any) -> tuple[Cov, Any]:
            now, first, means = block
            kept = keep(*_covariances(jax.tree.map(lambda a: a[0], first), now)[1])
            return halves.covariances(N, (now, kept, means))

        blocks, reused = history.private
        chosen = halves._replace(covariances=recomputed) if self.checkpoints else halves
        # A block has the gains of the next one if the next one used them again.
        return self._sweep(chosen, blocks, jnp.roll(reused, -1), len(steps.y), reverse=True)[:2]

    def _split(self, steps: Steps) -> Steps:
        """Each time axis as (blocks, length), padded with steps that measure nothing."""

        def split(a: Matrix) -> Matrix:
            padded = jnp.pad(a, [(0, -len(a) % self.length), *[(0, 0)] * 3])
            return padded.reshape(-1, self.length, *a.shape[1:])

        return jax.tree.map(lambda a: split(a) if varies(a) else a, steps)

    def _sweep(
        self, halves: Halves, blocks: Any, repeats: Array, T: int, reverse: bool = False
    ) -> Any:
        """Run both halves over the blocks of T steps, and give a `_Sweep`.

        `repeats` marks the blocks that give the covariance half the same input as the one before.
        """
        count, (varying, constant) = len(repeats), eqx.partition(blocks, varies)
        covariances, means, start = jax.jit(halves.covariances), jax.jit(halves.means), halves.start

        def visit(carry: Any, now: tuple[Array, Any, Array]) -> tuple[Any, Any]:
            (state, x, outputs), (index, block, repeat) = carry, now
            block = eqx.combine(block, constant)

            def compute(state: Any) -> Any:
                after, table = covariances(state[0], block)
                return after, table, _unchanged(state[0], after)

            reused = state[2] & repeat if self.reuse else jnp.array(False)
            state = only_if(~reused, compute, state) if self.reuse else compute(state)
            x, output = means(x, block, state[1])
            outputs = jax.tree.map(lambda a, b: _write(a, b, index), outputs, output)
            return (state, x, outputs), (output, reused)

        def room(output: Any) -> Matrix:
            return jnp.zeros((count if len(output) == 1 else T, *output.shape[1:]), output.dtype)

        first = eqx.combine(jax.tree.map(lambda a: a[0], varying), constant)
        table = jax.tree.map(jnp.zeros_like, covariances.eval_shape(start.P, first)[1])
        outputs = jax.tree.map(room, means.eval_shape(start.x, first, table)[1])
        carry = (start.P, table, jnp.array(False)), start.x, outputs
        each = jnp.arange(count), varying, repeats
        (state, x, outputs), stacked = lax.scan(visit, carry, each, reverse=reverse)
        return _Sweep(Moments(x, state[0]), outputs, *stacked)


class _Sweep(NamedTuple):
    """The outputs come in two layouts, so that neither is a copy. An unused one is not computed."""

    ends: Moments
    outputs: Any
    """With a row for each step, or for each block where a block gave one row."""
    blocks: Any
    """The same, still in blocks."""
    reused: Bool[Array, " blocks"]


def _same_gaps(blocks: Steps) -> Bool[Array, " blocks"]:
    """Which blocks have the gaps of the block before."""
    return (blocks.observed == jnp.roll(blocks.observed, 1, axis=0)).all((1, 2, 3, 4))


def _covariances(P: Cov, steps: Steps) -> tuple[Cov, tuple[Cov, Gain]]:
    """The covariance after some steps; and the predicted covariance and the gain of each."""

    def step(P: Cov, now: tuple[Any, ...]) -> tuple[Cov, tuple[Cov, Gain]]:
        A, Q, H, R, observed = now
        gain = update_covariance(P, H, R, observed)
        return predict_covariance(gain.P, A, Q), (P, gain)

    return scan(step, P, steps.covariance_inputs)


def _unchanged(before: Cov, after: Cov) -> Bool[Array, ""]:
    """Whether each entry moved by no more than rounding, relative to its own row and column."""
    size = jnp.sqrt(jnp.abs(diagonal(before.cov)))
    tolerance = 8 * before.cov.shape[0] * eps(size)
    same = jnp.abs(after.cov - before.cov) <= tolerance * size * tr(size)
    if before.root is not None:
        # A root resolves thin directions that its square does not.
        pivots = diagonal(before.root)
        same &= jnp.abs(diagonal(after.root) - pivots) <= tolerance * pivots
    return same.all()


def _write(series: Matrix, block: Matrix, index: Array) -> Matrix:
    """The series with one block written in, less any rows past its end."""
    if len(series) % (length := len(block)) == 0:
        return lax.dynamic_update_slice_in_dim(series, block, index * length, 0)
    rows = index * length + jnp.arange(length)
    return series.at[rows].set(block, mode="drop", unique_indices=True)
