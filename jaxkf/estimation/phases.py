"""The three ways in which the search moves. Each proposes a point, then learns from its value.

The objective is a negative log-likelihood, so a change of 1/2 means one standard error whatever
the units of the parameters. An invalid point has the value NaN.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxkf.core.precision import eps
from jaxkf.core.transforms import select
from jaxkf.estimation.coordinates import Layout

_LBFGS = optax.scale_by_lbfgs(memory_size=12)


class Point(NamedTuple):
    """Coordinates, with the objective and its gradient there."""

    x: Float[Array, " p"]
    f: Float[Array, ""]
    g: Float[Array, " p"]


class Sizing(NamedTuple):
    """Finds each variance's order of magnitude, by the signs of the slopes alone, like Rprop."""

    x: Float[Array, " p"]
    move: Float[Array, " p"]
    """The logarithm of the factor to try next."""
    stride: Float[Array, " p"]
    turned: Bool[Array, " p"]
    trials: Int[Array, ""]

    @staticmethod
    def begin(x: Array) -> "Sizing":
        return Sizing(x, 0 * x, jnp.full_like(x, 0.7), jnp.zeros(x.shape, bool), jnp.int32(0))

    def propose(self) -> Array:
        return self.x * jnp.exp(self.move)

    def learn(self, best: Point, trial: Point, layout: Layout) -> tuple[Point, "Sizing", Array]:
        groups, longest = layout.groups, 3.0
        slope = jax.ops.segment_sum(trial.g * trial.x, groups, len(groups))[groups]
        slope = jnp.where(groups < 0, 0, slope)
        reverses = slope * self.move > 0
        turned = self.turned | reverses
        growth = jnp.where(reverses, 0.5, jnp.where(turned | (self.move == 0), 1, 2))
        stride = jnp.minimum(growth * self.stride, longest)
        # A small variance has a small slope even when it should be far larger.
        wanted = (stride > 0.2) & ((jnp.abs(slope) > 1) | (slope < 0) & (self.move > 0))
        onward = self._replace(
            x=trial.x, move=-jnp.sign(slope) * stride * wanted, stride=stride, turned=turned
        )
        back = self._replace(move=self.move / 2 * (self.stride > 0.4), stride=self.stride / 2)
        # A start that fails is most often one whose variances vanish beside the data.
        upward = self._replace(x=trial.x, move=jnp.asarray(longest * (groups >= 0), slope.dtype))
        after = select(jnp.isfinite(trial.f), onward, select(jnp.isfinite(best.f), back, upward))
        finished = ~after.move.any() | (self.trials >= 60)
        return (
            select(trial.f < best.f, trial, best),
            after._replace(trials=self.trials + 1),
            finished,
        )


class Probing(NamedTuple):
    """Measures each coordinate's scale: the distance over which its curvature adds 1/2."""

    scale: Float[Array, " p"]
    """0 for a coordinate that changes nothing."""
    axis: Int[Array, ""]
    step: Float[Array, ""]
    trials: Int[Array, ""]
    earlier: Float[Array, " 2"]
    """The length of the last step along this axis, and the bend that it met."""

    @staticmethod
    def begin(best: Point, scale: Array, layout: Layout, axis: Any = 0) -> "Probing":
        guess = jnp.where(scale > 0, 0.2 * scale, 0.03 * jnp.where(best.x == 0, 1, jnp.abs(best.x)))
        steps = jnp.minimum(guess, layout.reach.astype(guess.dtype)) * jnp.where(best.g > 0, -1, 1)
        return Probing(scale, jnp.int32(axis), steps[axis], jnp.int32(0), jnp.zeros(2, guess.dtype))

    def propose(self, best: Point) -> Array:
        return best.x + jnp.where(np.arange(len(best.x)) == self.axis, self.step, 0)

    def _only_rounding(self, best: Point, trial: Point, bend: Array, noise: Array) -> Array:
        """Whether a bend is rounding in the gradient, along an axis that changes nothing.

        A long enough step finds such a bend on any flat axis. It differs from curvature in that the
        value does not follow it, or in that it grows no faster than the step.
        """
        slope, change = jnp.abs(best.g[self.axis] * self.step), jnp.abs(trial.f - best.f)
        unfelt = (jnp.maximum(slope, change) < eps(bend) ** 0.25 * bend) & (noise < 0.2 * bend)
        growth = jnp.abs(self.step) / self.earlier[0]
        linear = (growth > 30) & (bend < self.earlier[1] * growth**1.4) & (slope < 30 * bend)
        linear &= (self.earlier[1] > eps(bend) ** 1.2) & (jnp.maximum(bend, change) < 1e-2)
        return jnp.isfinite(trial.f) & (unfelt | linear)

    def learn(
        self, best: Point, trial: Point, layout: Layout, noise: Array
    ) -> tuple[Point, "Probing", Array]:
        here = np.arange(len(best.x)) == self.axis
        length, reach = jnp.abs(self.step), jnp.asarray(layout.reach, trial.f.dtype)[self.axis]
        bend = jnp.abs((trial.g - best.g)[self.axis] * self.step)
        rise = jnp.abs(trial.f - best.f - best.g[self.axis] * self.step)
        unbounded = (reach == jnp.inf) & jnp.asarray(layout.groups < 0)[self.axis]
        flat = unbounded & self._only_rounding(best, trial, bend, noise)
        # A step across a narrow valley can end on a slope like the one it began on.
        bend = jnp.where(
            jnp.isfinite(trial.f), jnp.where(rise > 10, jnp.maximum(bend, rise), bend), 1e3
        )
        settled = (bend < 20) & ((bend > 1e-3) | (length >= reach)) | (self.trials >= 10) | flat
        # With no curvature to go by, a slope must not pass for convergence.
        size = jnp.maximum(jnp.abs(best.x[self.axis]), length)
        unmeasured = jnp.where(jnp.abs(best.g[self.axis]) * size > 1e-10, size, 0)
        measured = jnp.where(
            jnp.isfinite(trial.f) & (bend > 1e-20), length * bend**-0.5, unmeasured
        )
        scale = jnp.where(here, jnp.where(flat, 0, jnp.minimum(measured, 2 * reach)), self.scale)
        best = select(settled & ~flat & (trial.f < best.f), trial, best)
        step = jnp.minimum(length * jnp.clip((0.05 / bend) ** 0.5, 1e-3, 1e3), reach)
        again = self._replace(
            step=jnp.sign(self.step) * step,
            trials=self.trials + 1,
            earlier=jnp.stack([length, jnp.where(jnp.isfinite(trial.f), bend, 0)]),
        )
        after = select(settled, Probing.begin(best, scale, layout, self.axis + 1), again)
        return best, after, after.axis == len(best.x)


class Descent(NamedTuple):
    """L-BFGS in units of the measured scales, with a bracketing search for Wolfe's conditions."""

    scale: Float[Array, " p"]
    travelled: Float[Array, " p"]
    memory: Any
    direction: Float[Array, " p"]
    t: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]
    trials: Int[Array, ""]
    """The points tried along this direction; 0 just after a step."""

    @staticmethod
    def empty(scale: Array) -> "Descent":
        zero = jnp.zeros((), scale.dtype)
        memory = _LBFGS.init(scale)
        memory = memory._replace(weights_memory=memory.weights_memory.astype(scale.dtype))  # pyright: ignore[reportAttributeAccessIssue]
        return Descent(scale, 0 * scale, memory, scale, zero, zero, zero, jnp.int32(0))

    def aimed(self, best: Point, layout: Layout) -> "Descent":
        """With a new direction, if it has just taken a step."""
        uphill, memory = _LBFGS.update(best.g * self.scale, self.memory, self.travelled)
        uphill = jnp.asarray(uphill)
        t = 1 / jnp.maximum(
            jnp.abs(uphill * self.scale / layout.reach.astype(uphill.dtype)).max(), 1
        )
        line = self._replace(memory=memory, direction=-uphill, t=t, low=0 * t, high=jnp.inf * t)
        return select(self.trials == 0, line, self)

    def propose(self, best: Point) -> Array:
        return best.x + self.t * self.direction * self.scale

    def learn(self, best: Point, trial: Point, noise: Array) -> tuple[Point, "Descent", Array]:
        t, change = self.t, trial.f - best.f
        first, last = ((point.g * self.scale * self.direction).sum() for point in (best, trial))
        # Near the optimum the values are lost in rounding, and only the slopes can judge.
        lower = (change <= 1e-4 * t * first - noise) | (change <= noise) & (last <= -0.9 * first)
        curved = last >= 0.9 * first
        accepted = lower & (curved | (self.trials >= 12))
        low, high = jnp.where(lower, t, self.low), jnp.where(lower, self.high, t)
        share = jnp.clip(jnp.nan_to_num(-0.5 * t * first / (change - t * first)), 0.1, 0.5)
        inside = low + jnp.where(low > 0, 0.5, share) * (high - low)
        onward = self._replace(travelled=self.travelled + t * self.direction, trials=jnp.int32(0))
        again = self._replace(
            t=jnp.minimum(4 * t, inside), low=low, high=high, trials=self.trials + 1
        )
        stuck = ~(first < 0) | jnp.where(accepted, ~curved, self.trials >= 20)
        return select(accepted, trial, best), select(accepted, onward, again), stuck
