"""Time in blocks, which bounds memory and lets a covariance recursion that has converged stop.

Each pass has a covariance half and a mean half. If the covariance half ended a block as it began
it, and the next block has the same matrices and gaps, its results are used again.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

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
    History,
    Keep,
    Query,
    Recursion,
    assess,
    prepared,
)
from jaxkf.kalman.step import Cov, Gain, Moments, predict_covariance, update_covariance


@dataclasses.dataclass(frozen=True)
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
        keeping, recomputing = (
            lambda solver=solver: query.answer(solver, steps, start)
            for solver in (self, dataclasses.replace(self, checkpoints=True))
        )
        if size <= tuning.SMALL_HISTORY or self.length >= T:
            return keeping()
        if size > tuning.LARGE_HISTORY or not self.reuse:
            return recomputing() if size > tuning.LARGE_HISTORY else keeping()
        return lax.cond(self._same_gaps(steps).mean() > 0.5, recomputing, keeping)

    def forward(self, steps: Steps, start: Moments, keep: Keep) -> History:
        def covariances(P: Cov, block: Steps) -> tuple[Cov, Any]:
            after, (predicted, gain) = _covariances(P, block)
            kept = jax.tree.map(lambda a: a[None], P) if self.checkpoints else keep(predicted, gain)
            return after, (*assess(block, predicted, gain), kept)

        def means(x: Matrix, block: Steps, table: Any) -> tuple[Matrix, Any]:
            accuracy, factors, kept = table
            after, means = self.means(x, block, factors)
            return after, (accuracy, kept, means)

        _, outputs, reused = self._sweep(covariances, means, start, steps, self._same_gaps(steps))
        return History(*outputs, reused)

    def backward(
        self,
        covariances: Any,
        means: Any,
        ends: Moments,
        steps: Steps,
        history: History,
        keep: Keep,
    ) -> tuple[Moments, Any]:
        def recomputed(N: Cov, block: Any) -> tuple[Cov, Any]:
            now, first, means = block
            kept = keep(*_covariances(jax.tree.map(lambda a: a[0], first), now)[1])
            return covariances(N, (now, kept, means))

        # A block has the gains of the next one if the next one used them again.
        repeats, arrays = jnp.roll(history.private, -1), (steps, history.kept, history.means)
        half = recomputed if self.checkpoints else covariances
        return self._sweep(half, means, ends, arrays, repeats, reverse=True)[:2]

    def _same_gaps(self, steps: Steps) -> Bool[Array, " blocks"]:
        """Which blocks have the gaps of the block before."""
        observed = jnp.pad(steps.observed, [(0, -len(steps.y) % self.length), *[(0, 0)] * 3])
        blocks = observed.reshape(len(observed) // self.length, -1)
        return (blocks == jnp.roll(blocks, 1, axis=0)).all(1)

    def _sweep(
        self,
        covariances: Callable[[Cov, Any], tuple[Cov, Any]],
        means: Callable[[Matrix, Any, Any], tuple[Matrix, Any]],
        start: Moments,
        arrays: Any,
        repeats: Bool[Array, " blocks"],
        reverse: bool = False,
    ) -> tuple[Moments, Any, Bool[Array, " blocks"]]:
        """Run both halves over the blocks; gives their ends, the outputs and the blocks reused.

        `covariances(P, block)` gives the next P and a table, and `means(x, block, table)` the next
        x and some outputs. Each array has a row for each step, or one for each block. `repeats`
        says which blocks give the covariance half the same input as the last one visited.
        """
        count, steps = len(repeats), max(len(a) for a in jax.tree.leaves(arrays) if varies(a))
        if count == 1:
            P, table = covariances(start.P, arrays)
            x, outputs = means(start.x, arrays, table)
            return Moments(x, P), outputs, jnp.zeros(1, bool)
        covariances, means = jax.jit(covariances), jax.jit(means)

        def block(index: Any) -> Any:
            rows = lambda a: _read(a, index, self.length if len(a) == steps else 1)  # noqa: E731
            return jax.tree.map(lambda a: rows(a) if varies(a) else a, arrays)

        def visit(carry: Any, now: tuple[Array, Array]) -> tuple[Any, Array]:
            (state, x, outputs), (index, repeat) = carry, now

            def compute(state: Any) -> Any:
                after, table = covariances(state[0], block(index))
                return after, table, _unchanged(state[0], after)

            reused = state[2] & repeat & self.reuse
            state = only_if(~reused, compute, state) if self.reuse else compute(state)
            x, output = means(x, block(index), state[1])
            return (
                state,
                x,
                jax.tree.map(lambda a, b: _write(a, b, index), outputs, output),
            ), reused

        def room(output: Any) -> Matrix:
            return jnp.zeros(
                (count if len(output) == 1 else steps, *output.shape[1:]), output.dtype
            )

        first = jax.eval_shape(block, 0)
        table = jax.tree.map(jnp.zeros_like, covariances.eval_shape(start.P, first)[1])
        outputs = jax.tree.map(room, means.eval_shape(start.x, first, table)[1])
        carry = (start.P, table, jnp.array(False)), start.x, outputs
        (state, x, outputs), reused = lax.scan(
            visit, carry, (jnp.arange(count), repeats), None, reverse
        )
        return Moments(x, state[0]), outputs, reused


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


def _read(series: Matrix, index: Any, length: int) -> Matrix:
    """One block of a series, with zeros past its end."""
    if len(series) % length == 0:
        return lax.dynamic_slice_in_dim(series, index * length, length)
    return series.at[index * length + jnp.arange(length)].get(mode="fill", fill_value=0)


def _write(series: Matrix, block: Matrix, index: Array) -> Matrix:
    """The series with one block written in, less any rows past its end."""
    if len(series) % (length := len(block)) == 0:
        return lax.dynamic_update_slice_in_dim(series, block, index * length, 0)
    rows = index * length + jnp.arange(length)
    return series.at[rows].set(block, mode="drop", unique_indices=True)
