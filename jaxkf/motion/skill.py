"""A learned movement, and the path that it gives in a situation."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkf.core import checks, limits
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.precision import compiled
from jaxkf.core.printing import Record
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure
from jaxkf.data.arrays import as_array
from jaxkf.data.labels import refuse_other_order
from jaxkf.mixture.frames import Frames, check_frame_count
from jaxkf.motion.blend import mean_path
from jaxkf.motion.layout import Layout, Pose
from jaxkf.motion.orientation import frames_status
from jaxkf.motion.spread import in_world
from jaxkf.motion.via import Via, bend


class Path(Gaussian):
    """What `Skill.reproduce` returns: a movement in one situation, as a Gaussian at each step.

    >>> import jaxkf as kf
    >>> demos, frames = kf.datasets.simulated_reaches(count=5)
    >>> skill = kf.learn(demos[:4], frames[:4])
    >>> path = skill.reproduce(frames[4], steps=100)
    >>> path.cov.shape, path.relevance[[0, -1]].argmax(1)
    ((100, 2, 2), array([0, 1]))
    """

    mean: Float[Array, "*stack steps columns"]
    """The row at each step, with the columns of a demonstration."""
    cov: Float[Array, "*stack steps n n"]
    """The covariance at each step. For poses, n is one less than the columns: see `Pose`."""
    times: Float[Array, "*stack steps"]
    """The time of each step, from 0 to the duration."""
    relevance: Float[Array, "*stack steps P"]
    """Each frame's share in each step's position. A row sums to 1."""
    layout: Layout
    """What the columns mean: a `Pose`, or plain positions."""
    status: Status
    """Whether the path could be computed and, if not, why."""
    columns: tuple[str, ...] | None = eqx.field(static=True, default=None)
    """The names of the demonstrations' columns, if they had any."""

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Compute a central interval for each entry of each step. Poses have none.

        Args:
            level: the probability that the interval holds, between 0 and 1.

        Returns:
            The lower and the upper ends, each with the shape of `mean`.
        """
        if isinstance(self.layout, Pose):
            raise ValueError("A quaternion has no interval. Read std, which has rotation vectors.")
        return super().interval(level)


class Skill(Record):
    """What `learn` returns: a movement that can be reproduced, and the settings chosen for it.

    >>> import jaxkf as kf
    >>> demos, frames = kf.datasets.simulated_reaches(count=5)
    >>> skill = kf.learn(demos[:4], frames[:4])
    >>> skill.held_out.shape  # one error for each demonstration
    (4, 1)
    """

    model: Any
    """The mixture over [phase, local rows / scale], where local rows are those seen in a frame."""
    scale: Float[Array, " columns"]
    """The extent of the demonstrations in each column. The columns of a position share one."""
    shrinkage: Float[Array, ""]
    """How far each frame's covariance is made isotropic, from 0 to 1."""
    slack: Float[Array, ""]
    """The standard deviation added in a frame, as a share of the distance from it."""
    reg: Float[Array, ""] | None
    """The `reg` that EM used, or None if the mixture was not fitted by EM."""
    spread: Float[Array, "knots P n n"]
    """The covariance of the skill's errors in each frame, at evenly spaced phases."""
    duration: Float[Array, ""]
    """The mean duration of the demonstrations, or 1 if they have no times."""
    held_out: Float[Array, "demos blocks"] | None
    """The RMS error on each demonstration when it was left out; None if there was only one. The
    columns are position, and for poses orientation (in radians) and each extra channel."""
    layout: Layout
    """What the columns mean: a `Pose`, or plain positions."""
    columns: tuple[str, ...] | None = eqx.field(static=True, default=None)
    """The names of the demonstrations' columns, if they had any."""

    def _shown(self) -> dict[str, Any]:
        names = "n_components", "shrinkage", "slack", "reg", "duration", "held_out_error"
        return {name: getattr(self, name) for name in names}

    @property
    def n_components(self) -> int:
        """The number of components that was chosen."""
        return self.model.weights.shape[-1]

    @property
    def held_out_error(self) -> Float[Array, ""] | None:
        """The held-out error in position, averaged over the demonstrations."""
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
        """Compute the path in a new situation.

        Args:
            frames: as many frames as each demonstration had, fixed or with a row for each step.
            steps: the number of evenly spaced steps; by default 100, or that of moving frames.
            via: a `Via` with the points to pass through.
            duration: the path's duration; by default the skill's own.
            throw: raise `NumericalError` on failure; otherwise the path is NaN.

        Returns:
            A `Path`, with `mean` (steps, columns) and `cov` (steps, n, n).
        """
        if not isinstance(frames, Frames) or not isinstance(via, Via | None):
            raise ValueError(
                "frames must be a kf.Frames, and via one kf.Via, which can hold many points; got "
                f"{type(frames).__name__} and {type(via).__name__}."
            )
        refuse_other_order(self.columns, frames.columns, "frames.b")
        refuse_other_order(self.columns, via and via.columns, "via.value")
        steps = max(frames.steps, default=100) if steps is None else steps
        steps = limits.check_count(steps, "steps", 2, limits.STEPS)
        limits.check_size(steps * math.prod(self.spread.shape[-3:]), f"steps={steps}")
        duration = self.duration if duration is None else as_array(duration, "duration")
        path = _reproduce(replace(self, held_out=None), frames, via, duration, steps=steps)
        raise_failure(path.status, throw)
        return path


@compiled
def _reproduce(
    skill: Skill, frames: Frames, via: Via | None, duration: Array, *, steps: int
) -> Path:
    layout, (_, P, n, _) = skill.layout, skill.spread.shape
    pose = isinstance(layout, Pose)
    d = 3 if pose else n
    check_frame_count(frames, P, d)
    if frames.steps not in ((), (steps,)):
        raise ValueError(
            f"Moving frames need a row for each of {steps} steps; got {frames.steps[0]}."
        )
    if duration.shape != ():
        raise ValueError(f"duration must be one number; got shape {duration.shape}.")
    duration, duration_status = checks.positive(duration, "duration")
    status = first_failure(frames_status(frames, layout), duration_status)
    # Invalid frames are replaced, so that no NaN reaches the gradient of what a batch shares.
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
