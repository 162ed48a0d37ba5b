"""The three phases of the search. Each proposes a point, and is updated with its evaluation.

The objective is a negative log-likelihood, so a rise of 1/2 means one standard error whatever
the units of the parameters. An invalid point has the value NaN. `noise` is the rounding error of
the objective. Each `update` returns the best point, the phase's new state, and whether it is over.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxkf.core.precision import eps
from jaxkf.core.transforms import select
from jaxkf.estimation.coordinates import CoordinateInfo

_LBFGS = optax.scale_by_lbfgs(memory_size=12)


class Point(NamedTuple):
    """Coordinates x, with the objective f and its gradient g there."""

    x: Float[Array, " p"]
    f: Float[Array, ""]
    g: Float[Array, " p"]


class Sizing(NamedTuple):
    """Finds each variance's order of magnitude from the signs of its slopes, as Rprop does."""

    x: Float[Array, " p"]
    move: Float[Array, " p"]
    """The logarithm of the factor by which to multiply x next: 0, or ± `step_size`."""
    step_size: Float[Array, " p"]
    """It doubles until the slope first changes sign, and halves at each change."""
    overshot: Bool[Array, " p"]
    """Whether the slope has changed sign."""
    trials: Int[Array, ""]

    @staticmethod
    def begin(x: Array) -> "Sizing":
        return Sizing(x, 0 * x, jnp.full_like(x, 0.7), jnp.zeros(x.shape, bool), jnp.int32(0))

    def propose(self) -> Array:
        return self.x * jnp.exp(self.move)

    def update(self, best: Point, trial: Point, groups: Any) -> tuple[Point, "Sizing", Array]:
        """`slope` is the derivative by the logarithm of each group's standard deviation."""
        longest = 3.0
        slope = jax.ops.segment_sum(trial.g * trial.x, groups, len(groups))[groups]
        slope = jnp.where(groups < 0, 0, slope)
        reverses = slope * self.move > 0
        overshot = self.overshot | reverses
        growth = jnp.where(reverses, 0.5, jnp.where(overshot | (self.move == 0), 1, 2))
        size = jnp.minimum(growth * self.step_size, longest)
        # A small variance has a small slope even when it should be far larger.
        moving = (size > 0.2) & ((jnp.abs(slope) > 1) | (slope < 0) & (self.move > 0))
        onward = Sizing(trial.x, -jnp.sign(slope) * size * moving, size, overshot, self.trials)
        halved = self.move / 2 * (self.step_size > 0.4)
        back = self._replace(move=halved, step_size=self.step_size / 2)
        # If no point has been valid yet, the variances are most likely far too small for the data.
        upward = self._replace(x=trial.x, move=jnp.asarray(longest * (groups >= 0), slope.dtype))
        after = select(jnp.isfinite(trial.f), onward, select(jnp.isfinite(best.f), back, upward))
        finished = ~after.move.any() | (self.trials >= 60)
        best = select(trial.f < best.f, trial, best)
        return best, after._replace(trials=self.trials + 1), finished


class Probing(NamedTuple):
    """Measures each coordinate's scale: the distance over which its curvature adds 1/2 to f.

    It takes one axis at a time. Its measure of curvature is the change of the slope times the
    step, which is f'' step², and it adjusts the step until that is neither tiny nor large.
    """

    scale: Float[Array, " p"]
    """The result. It is 0 for a coordinate that has no effect on the objective."""
    axis: Int[Array, ""]
    step: Float[Array, ""]
    trials: Int[Array, ""]
    """The steps that have been tried along this axis."""
    previous: Float[Array, " 2"]
    """The length of the last step along this axis, and the curvature that it measured."""

    @staticmethod
    def begin(best: Point, scale: Array, info: CoordinateInfo, axis: Any = 0) -> "Probing":
        axis = info.next_used(axis)
        guess = jnp.where(scale > 0, 0.2 * scale, 0.03 * jnp.where(best.x == 0, 1, jnp.abs(best.x)))
        lengths = jnp.minimum(guess, info.max_step.astype(guess.dtype))
        downhill = (lengths * jnp.where(best.g > 0, -1, 1))[axis]
        return Probing(scale, jnp.int32(axis), downhill, jnp.int32(0), jnp.zeros(2, guess.dtype))

    def propose(self, best: Point) -> Array:
        return best.x + jnp.where(np.arange(len(best.x)) == self.axis, self.step, 0)

    def _is_rounding(self, best: Point, trial: Point, curvature: Array, noise: Array) -> Array:
        """Whether the measured curvature is only rounding error in the gradient of a flat axis.

        A long enough step measures some curvature on any flat axis. It is spurious if f does not
        change to match, or if it grows in proportion to the step and not to the step's square.
        """
        slope, change = jnp.abs(best.g[self.axis] * self.step), jnp.abs(trial.f - best.f)
        unmatched = jnp.maximum(slope, change) < eps(curvature) ** 0.25 * curvature
        unmatched &= noise < 0.2 * curvature
        growth, before = jnp.abs(self.step) / self.previous[0], self.previous[1]
        linear = (growth > 30) & (curvature < before * growth**1.4) & (slope < 30 * curvature)
        linear &= (before > eps(curvature) ** 1.2) & (jnp.maximum(curvature, change) < 1e-2)
        return jnp.isfinite(trial.f) & (unmatched | linear)

    def update(
        self, best: Point, trial: Point, info: CoordinateInfo, noise: Array
    ) -> tuple[Point, "Probing", Array]:
        valid, slope, length = jnp.isfinite(trial.f), best.g[self.axis], jnp.abs(self.step)
        max_step = jnp.asarray(info.max_step, trial.f.dtype)[self.axis]
        curvature = jnp.abs((trial.g - best.g)[self.axis] * self.step)
        unconstrained = (max_step == jnp.inf) & jnp.asarray(info.groups < 0)[self.axis]
        flat = unconstrained & self._is_rounding(best, trial, curvature, noise)
        # A step across a narrow valley can end on the slope that it began on, so consult f too.
        rise = jnp.abs(trial.f - best.f - slope * self.step)
        curvature = jnp.where(rise > 10, jnp.maximum(curvature, rise), curvature)
        curvature = jnp.where(valid, curvature, 1e3)
        usable = (curvature < 20) & ((curvature > 1e-3) | (length >= max_step))
        settled = usable | (self.trials >= 10) | flat
        # An axis with a slope but no curvature needs a scale above 0, or it would seem converged.
        size = jnp.maximum(jnp.abs(best.x[self.axis]), length)
        fallback = jnp.where(jnp.abs(slope) * size > 1e-10, size, 0)
        measured = jnp.where(valid & (curvature > 1e-20), length * curvature**-0.5, fallback)
        measured = jnp.where(flat, 0, jnp.minimum(measured, 2 * max_step))
        scale = jnp.where(np.arange(len(best.x)) == self.axis, measured, self.scale)
        best = select(settled & ~flat & (trial.f < best.f), trial, best)
        factor = jnp.clip((0.05 / curvature) ** 0.5, 1e-3, 1e3)
        step = jnp.sign(self.step) * jnp.minimum(length * factor, max_step)
        previous = jnp.stack([length, jnp.where(valid, curvature, 0)])
        retry = Probing(self.scale, self.axis, step, self.trials + 1, previous)
        after = select(settled, Probing.begin(best, scale, info, self.axis + 1), retry)
        return best, after, after.axis == len(best.x)


class Descent(NamedTuple):
    """L-BFGS in units of the measured scales, with a bracketing line search (Wolfe conditions)."""

    scale: Float[Array, " p"]
    position: Float[Array, " p"]
    """The displacement since the descent began, in units of `scale`."""
    memory: Any
    """The state of optax's L-BFGS."""
    direction: Float[Array, " p"]
    t: Float[Array, ""]
    """The step length to try next. An acceptable one lies between `low` and `high`."""
    low: Float[Array, ""]
    high: Float[Array, ""]
    trials: Int[Array, ""]
    """The points tried along this direction; 0 just after a step was accepted."""

    @staticmethod
    def begin(scale: Array) -> "Descent":
        zero = jnp.zeros((), scale.dtype)
        memory = _LBFGS.init(scale)
        memory = memory._replace(weights_memory=memory.weights_memory.astype(scale.dtype))  # pyright: ignore[reportAttributeAccessIssue]
        return Descent(scale, 0 * scale, memory, scale, zero, zero, zero, jnp.int32(0))

    def with_direction(self, best: Point, info: CoordinateInfo) -> "Descent":
        """Start a line search in a new direction, unless one is still going on."""
        uphill, memory = _LBFGS.update(best.g * self.scale, self.memory, self.position)
        uphill = jnp.asarray(uphill)
        excess = jnp.abs(uphill * self.scale / info.max_step.astype(uphill.dtype)).max()
        t = 1 / jnp.maximum(excess, 1)
        line = self._replace(memory=memory, direction=-uphill, t=t, low=0 * t, high=jnp.inf * t)
        return select(self.trials == 0, line, self)

    def propose(self, best: Point) -> Array:
        return best.x + self.t * self.direction * self.scale

    def update(self, best: Point, trial: Point, noise: Array) -> tuple[Point, "Descent", Array]:
        """`first` and `last` are the slopes along the line at the best point and at the trial."""
        t, change = self.t, trial.f - best.f
        first, last = ((point.g * self.scale * self.direction).sum() for point in (best, trial))
        # Near the optimum the change of f is lost in rounding, so the slopes decide instead.
        lower = (change <= 1e-4 * t * first - noise) | (change <= noise) & (last <= -0.9 * first)
        curved = last >= 0.9 * first
        accepted = lower & (curved | (self.trials >= 12))
        low, high = jnp.where(lower, t, self.low), jnp.where(lower, self.high, t)
        parabola = jnp.clip(jnp.nan_to_num(-0.5 * t * first / (change - t * first)), 0.1, 0.5)
        next_t = jnp.minimum(4 * t, low + jnp.where(low > 0, 0.5, parabola) * (high - low))
        onward = self._replace(position=self.position + t * self.direction, trials=jnp.int32(0))
        retry = self._replace(t=next_t, low=low, high=high, trials=self.trials + 1)
        stuck = ~(first < 0) | jnp.where(accepted, ~curved, self.trials >= 20)
        return select(accepted, trial, best), select(accepted, onward, retry), stuck
