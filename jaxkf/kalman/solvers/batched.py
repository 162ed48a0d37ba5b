"""Solvers for a batch of series, which lies in the lanes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core.transforms import map_chunks
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of, widen
from jaxkf.kalman.solvers.interface import Answer, Query, Solver
from jaxkf.kalman.step import Moments


@dataclasses.dataclass(frozen=True)
class SharedCovariances(Solver):
    """Series of one model have the same covariances too, if their gaps turn out to be the same."""

    shared: Solver
    otherwise: Solver

    def solve(self, query: Query, steps: Steps, start: Moments) -> Answer:
        common, lanes = steps.observed.min(-1, keepdims=True), lanes_of(steps)
        return lax.cond(
            (steps.observed == common).all(),
            lambda: widen(self.shared.solve(query, steps._replace(observed=common), start), lanes),
            lambda: widen(self.otherwise.solve(query, steps, start), lanes),
        )


@dataclasses.dataclass(frozen=True)
class InGroups(Solver):
    """Takes some of the series at a time, so that a step stays in cache."""

    inner: Solver
    size: int

    def solve(self, query: Query, steps: Steps, start: Moments) -> Answer:
        if lanes_of(steps, start) <= self.size:
            return self.inner.solve(query, steps, start)
        given, shared = (steps, start), []
        rows = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0) if a.shape[-1] > 1 else None, given)

        def solve_group(rows: Any) -> Answer:
            pick = lambda a, row: a if row is None else jnp.moveaxis(row, 0, -1)  # noqa: E731
            group = jax.tree.map(pick, given, rows)
            answer = self.inner.solve(query, *group)
            shared.append(jax.tree.map(lambda a: a.shape[-1] == 1, answer))
            return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), widen(answer, lanes_of(group)))

        answer = map_chunks(solve_group, rows, self.size)
        # What all the series share goes back to one lane.
        in_lanes = lambda a, shared: jnp.moveaxis(a[:1] if shared else a, 0, -1)  # noqa: E731
        return jax.tree.map(in_lanes, answer, shared[0])
