"""Each pass over time as one GPU kernel, with a thread for each series."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxkf.core.kernel import Use, kernel_scan
from jaxkf.core.linalg import Matrix
from jaxkf.kalman.accuracy import Accuracy
from jaxkf.kalman.matrices import varies
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import Ends, recur, recur_once
from jaxkf.kalman.solvers.interface import Halves, History, Keep, Means, Recursion, assess
from jaxkf.kalman.solvers.sequential import advance
from jaxkf.kalman.step import Moments


@dataclasses.dataclass(frozen=True)
class Fused(Recursion):
    """The sequential recursion, inside kernels. A step is written out entry by entry."""

    use: Use = "always"

    def forward(self, steps: Steps, start: Moments, keep: Keep) -> History:
        def step(carry: tuple[Moments, Matrix], now: Steps) -> tuple[tuple[Moments, Matrix], Any]:
            predicted, floor = carry
            following, (filtered, gain, e) = advance(predicted, now)
            accuracy, _ = assess(now, *jax.tree.map(lambda a: a[None], (predicted.P, gain)))
            outputs = gain.pivots, keep(predicted.P, gain), Means(predicted.x, filtered.x, e)
            return (following, jnp.maximum(floor, accuracy.floor[0])), outputs

        carry = start, jnp.zeros_like(start.x[:, :1])
        (_, floor), (pivots, kept, means) = self._scan(step, carry, steps)
        return History(Accuracy(pivots, floor[None], jnp.zeros_like(pivots[:, :1])), kept, means)

    def backward(self, halves: Halves, steps: Steps, history: History, keep: Keep) -> Any:
        def run(ends: Moments, steps: Steps, history: History, means: Any) -> Any:
            chosen = halves._replace(means=means, start=ends)
            return Recursion.backward(self, chosen, steps, history, keep)

        # An output that has one row for all the steps is summed in the carry.
        given = steps, history._replace(accuracy=None), halves.means
        shapes = jax.eval_shape(run, halves.start, *given)[1]
        timed, summed = jax.tree.map(varies, given), jax.tree.map(lambda a: a.shape[0] == 1, shapes)

        def step(carry: tuple[Moments, Any], now: Any) -> tuple[tuple[Moments, Any], Any]:
            block = jax.tree.map(lambda a, timed: a[None] if timed else a, now, timed)
            ends, outputs = run(carry[0], *block)
            terms, rows = eqx.partition(jax.tree.map(lambda a: a[0], outputs), summed)
            return (ends, jax.tree.map(jnp.add, carry[1], terms)), rows

        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape[1:], a.dtype), eqx.filter(shapes, summed))
        (ends, sums), rows = self._scan(step, (halves.start, zeros), given, reverse=True)
        return ends, eqx.combine(jax.tree.map(lambda a: a[None], sums), rows)

    def recur(
        self, F: Matrix, u: Matrix, x: Matrix, reverse: bool = False, both: bool = False
    ) -> Ends:
        if len(u) > 1:
            return recur(F, u, x, reverse, both, self._scan)
        # This is one step, inside the kernel of `backward`.
        return recur_once(x, F, u, reverse, both)[0], x[None]

    def accumulate(self, combine: Callable[[Any, Any], Any], nothing: Any, steps: Any) -> Any:
        return self._scan(lambda total, now: (combine(total, now),) * 2, nothing, steps)[1]

    def _scan(self, step: Any, carry: Any, arrays: Any, reverse: bool = False) -> Any:
        return kernel_scan(step, carry, arrays, reverse, use=self.use)
