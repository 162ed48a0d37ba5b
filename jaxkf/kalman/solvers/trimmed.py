"""The plain scan, stopped at the last step that measures anything.

A series is padded with missing rows so that many lengths share one program. Such rows add nothing
to the log-likelihood or its gradient, and here they cost no time either.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxkf.core.linalg import Matrix
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import Ends, recur
from jaxkf.kalman.solvers.interface import Answer, Query, Solver
from jaxkf.kalman.solvers.sequential import Sequential
from jaxkf.kalman.step import Moments


@dataclasses.dataclass(frozen=True)
class Trimmed(Solver):
    """Skips the missing rows at the end of all the series, if the query has no use for them."""

    def solve(self, query: Query, steps: Steps, start: Moments) -> Answer:
        if query.needs_every_step:
            return Sequential().solve(query, steps, start)
        counts = jnp.arange(1, len(steps.y) + 1)[:, None, None, None]
        return _Until(jnp.where(steps.observed > 0, counts, 0).max()).solve(query, steps, start)


@dataclasses.dataclass(frozen=True, eq=False)
class _Until(Sequential):
    """Runs the first `end` steps, and leaves zeros as the outputs of the others."""

    end: Int[Array, ""]

    def loop(self, step: Any, carry: Any, rows: Any, reverse: bool = False) -> Any:
        # `jit` lets the shapes and the loop share one trace.
        at = jax.jit(lambda t, carry: step(carry, jax.tree.map(lambda a: _row(a, t), rows)))

        def turn(i: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            t = self.end - 1 - i if reverse else i
            carry, row = at(t, state[0])
            return carry, jax.tree.map(lambda a, b: _with_row(a, b, t, 0), state[1], row)

        T, row = len(jax.tree.leaves(rows)[0]), at.eval_shape(self.end, carry)[1]
        outputs = jax.tree.map(lambda a: jnp.zeros((T, *a.shape), a.dtype), row)
        return lax.fori_loop(0, self.end, turn, (carry, outputs))

    def recur(
        self, F: Matrix, u: Matrix, x: Matrix, reverse: bool = False, both: bool = False
    ) -> Ends:
        return recur(F, u, x, reverse, both, self.loop)


_row = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_with_row = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)
