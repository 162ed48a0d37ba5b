"""The plain scan: the reference for every other solver, and the one that JAX differentiates."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from jaxkf.core import tuning
from jaxkf.kalman.matrices import varies
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.solvers.interface import History, Keep, Means, Recursion, assess
from jaxkf.kalman.step import Affine, Moments, Update, predict, update


def advance(predicted: Moments, now: Steps) -> tuple[Moments, Update]:
    """The next predicted state, and the update that led to it."""
    A, c, Q, H, R, y, observed = now
    updated = update(predicted, Affine(H, jnp.zeros_like(y), R), y, observed)
    return predict(updated.moments, Affine(A, c, Q)), updated


@dataclasses.dataclass(frozen=True)
class Sequential(Recursion):
    """One update and one prediction for each step, in order."""

    def forward(self, steps: Steps, start: Moments, keep: Keep) -> History:
        varying, constant = eqx.partition(steps, varies)

        def step(predicted: Moments, row: Steps) -> tuple[Moments, tuple[Moments, Update]]:
            following, updated = advance(predicted, eqx.combine(row, constant))
            return following, (predicted, updated)

        _, (predicted, updated) = self.loop(step, start, varying)
        accuracy, _ = assess(steps, predicted.P, updated.gain)
        means = Means(predicted.x, updated.moments.x, updated.e)
        return History(accuracy, keep(predicted.P, updated.gain), means)

    def loop(self, step: Any, carry: Any, rows: Any, reverse: bool = False) -> Any:
        """The last carry and the stacked outputs of a step that is applied to each row."""
        return lax.scan(step, carry, rows, reverse=reverse, unroll=tuning.unrolled_steps())
