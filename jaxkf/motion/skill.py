"""A learned movement, and the path that it gives in a situation."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkf.core import checks, limits
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.limits import check_count, check_size
from jaxkf.core.precision import compiled
from jaxkf.core.printing import Record
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure
from jaxkf.data.arrays import as_array
from jaxkf.data.labels import refuse_other_order
from jaxkf.mixture.frames import Frames, checked
from jaxkf.motion.layout import Layout, Pose
from jaxkf.motion.orientation import check_rotations
from jaxkf.motion.selection import mean_path
from jaxkf.motion.spread import in_world
from jaxkf.motion.via import Via, bend


class Path(Gaussian):
    """A movement in one situation: `mean` (steps, d) and `cov` (steps, d, d).

    For poses, `mean` has 7 + extra columns and `cov` 6 + extra: see `Pose`.
    """

    mean: Float[Array, "*stack steps columns"]
    cov: Float[Array, "*stack steps n n"]
    times: Float[Array, "*stack steps"]
    relevance: Float[Array, "*stack steps P"]
    """Each frame's share in each step's position. A row sums to 1."""
    layout: Layout
    status: Status
    columns: tuple[str, ...] | None = eqx.field(static=True, default=None)
    """The names of the demonstrations' columns, if they had any."""

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        if isinstance(self.layout, Pose):
            raise ValueError("A quaternion has no interval. Read std, which has rotation vectors.")
        return super().interval(level)


class Skill(Record):
    """A movement that `learn` found, with the settings that it chose."""

    model: Any
    """The mixture over [phase, local rows / scale]."""
    scale: Float[Array, " columns"]
    shrinkage: Float[Array, ""]
    slack: Float[Array, ""]
    reg: Float[Array, ""] | None
    """None unless the mixture was fitted by EM."""
    spread: Float[Array, "knots P n n"]
    """The covariance of its errors in each frame, at evenly spaced phases."""
    duration: Float[Array, ""]
    """The mean of the demonstrations'."""
    held_out: Float[Array, "demos blocks"] | None
    """The RMS error on each demonstration when it was left out; None if there was only one. The
    columns are position, and for poses orientation (in radians) and each extra channel."""
    layout: Layout
    columns: tuple[str, ...] | None = eqx.field(static=True, default=None)
    """The names of the demonstrations' columns, if they had any."""

    def _shown(self) -> dict[str, Any]:
        names = "n_components", "shrinkage", "slack", "reg", "duration", "held_out_error"
        return {name: getattr(self, name) for name in names}

    @property
    def n_components(self) -> int:
        return self.model.weights.shape[-1]

    @property
    def held_out_error(self) -> Float[Array, ""] | None:
        """The error in position, averaged over the demonstrations."""
        return None if self.held_out is None else self.held_out[..., 0].mean(-1)

    def reproduce(
        self,
        frames: Frames,
        steps: int | None = None,
        *,
        via: Via | None = None,
        duration: Any = None,
        throw: bool = True,
    ) -> Path:
        """The path in a new situation.

        Args:
            frames: as many as each demonstration had, fixed or with a row for each step.
            steps: how many, evenly spaced in time; 100, or those of moving frames, by default.
            via: points to pass through.
            duration: of the path; the skill's own by default.
            throw: raise `NumericalError` on failure; otherwise the path is NaN.
        """
        if not isinstance(frames, Frames) or not isinstance(via, Via | None):
            raise ValueError(
                "frames must be a kf.Frames, and via one kf.Via, which can hold many points; got "
                f"{type(frames).__name__} and {type(via).__name__}."
            )
        refuse_other_order(self.columns, frames.columns, "frames.b")
        refuse_other_order(self.columns, via and via.columns, "via.value")
        steps = max(frames.steps, default=100) if steps is None else steps
        steps = check_count(steps, "steps", 2, limits.STEPS)
        check_size(steps * math.prod(self.spread.shape[-3:]), f"steps={steps}")
        duration = self.duration if duration is None else as_array(duration, "duration")
        path = _reproduce(self, frames, via, duration, steps=steps)
        raise_failure(path.status, throw)
        return path


@compiled
def _reproduce(
    skill: Skill, frames: Frames, via: Via | None, duration: Array, *, steps: int
) -> Path:
    layout, (_, P, n, _) = skill.layout, skill.spread.shape
    pose = isinstance(layout, Pose)
    if (given := frames.b.shape[-2:]) != (P, d := 3 if pose else n):
        raise ValueError(
            f"frames must hold {P} frames of {d} dimensions; got {given[0]} of {given[1]}."
        )
    if frames.steps not in ((), (steps,)):
        raise ValueError(
            f"Moving frames need a row for each of {steps} steps; got {frames.steps[0]}."
        )
    if duration.shape != ():
        raise ValueError(f"duration must be one number; got shape {duration.shape}.")
    duration, duration_status = checks.positive(duration, "duration")
    status = first_failure(
        checked(frames).status, check_rotations(frames.A, layout), duration_status
    )
    # Harmless frames keep NaN out of the gradient of what a batch shares.
    identity = jnp.eye(d, dtype=duration.dtype)
    frames = Frames(jnp.where(status.ok, frames.A, identity), jnp.where(status.ok, frames.b, 0))
    phase = jnp.linspace(0, 1, steps, dtype=duration.dtype)
    textbook = skill.reg is not None and not pose
    path = mean_path(skill.model, frames, skill.scale, phase, layout, textbook)
    mean, relevance = path(skill.shrinkage, skill.slack)
    cov = in_world(skill.spread, phase, frames.A, relevance, layout)
    if via is not None:
        (mean, cov), via_status = bend(Gaussian(mean, cov), via, layout)
        status = first_failure(status, via_status)
    path = Path(mean, cov, phase * duration, relevance, layout, status, skill.columns)
    return nan_unless(status.ok, path)
