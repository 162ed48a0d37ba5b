"""Demonstrations as users record them: checked, and resampled at common phases."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkf.core import quaternions
from jaxkf.core.precision import compiled
from jaxkf.core.status import raise_failure
from jaxkf.data.arrays import as_array
from jaxkf.data.labels import Labels, is_labelled, match_rows, refuse_other_order
from jaxkf.data.series import read_members
from jaxkf.data.time_axis import as_clock, is_time, seconds
from jaxkf.mixture.frames import Frames
from jaxkf.motion.layout import Layout, Pose
from jaxkf.motion.orientation import frame_quaternions, frames_status
from jaxkf.motion.resampling import distinct_times, interpolated, smoothed

_frames_status = compiled(frames_status)


class Recording(NamedTuple):
    """One demonstration in float64, with the phase of each row."""

    rows: np.ndarray
    frames: Frames
    phase: np.ndarray
    duration: float | None
    """The duration is None if the recording's times have no unit."""

    def at(self, phase: np.ndarray) -> tuple[np.ndarray, Frames]:
        """The rows and the frames at other phases. Fixed frames are repeated for each phase."""

        def read(a: np.ndarray, rank: int) -> np.ndarray:
            if a.ndim == rank:
                return np.broadcast_to(a, (len(phase), *a.shape))
            return interpolated(phase, self.phase, a)

        return read(self.rows, 1), Frames(read(self.frames.A, 3), read(self.frames.b, 2))

    def without_aliasing(self, steps: int) -> "Recording":
        """The recording without the detail that is too fine for this many evenly spaced phases."""
        if len(self.phase) <= steps:
            return self
        phase, rows = smoothed(self.phase, self.rows, steps)
        frames = _map_moving(lambda a: smoothed(self.phase, a, steps)[1], self.frames)
        return Recording(rows, frames, phase, self.duration)


def _map_moving(change: Callable[[np.ndarray], np.ndarray], frames: Frames) -> Frames:
    """The frames, with `change` applied to whichever of A and b has a time axis."""
    A, b = frames.A, frames.b
    return Frames(change(A) if A.ndim == 4 else A, change(b) if b.ndim == 3 else b)


def read_recordings(demos: Any, frames: Any, times: Any, layout: Layout) -> list[Recording]:
    """Check and convert each demonstration. An error names the one that is at fault."""
    if len(getattr(demos, "shape", "list")) == 2 or len(demos) == 0:
        raise ValueError("demos must be a list of at least one (T, d) array.")
    frames, times = _one_each(demos, frames, "frames"), _one_each(demos, times, "times")
    if not all(isinstance(f, Frames) for f in frames):
        raise ValueError("frames must be a list with one kf.Frames for each demonstration.")
    arrays, labels = read_members(demos, "Demonstration")
    recordings = []
    for i, rows in enumerate(arrays):
        try:
            refuse_other_order(labels.columns, frames[i].columns, "frames.b")
            recordings.append(_recording(rows, labels.index_of(i), frames[i], times[i], layout))
            if (shape := frames[i].b.shape[-2:]) != (first := frames[0].b.shape[-2:]):
                raise ValueError(
                    f"It has {shape[0]} frames of {shape[1]} dimensions, but demonstration 0 has "
                    f"{first[0]} of {first[1]}."
                )
        except ValueError as error:
            name = i if labels.listed or labels.series is None else labels.series[i]
            raise type(error)(f"Demonstration {name!r}: {error}") from None
    return recordings


def _one_each(demos: Any, given: Any, name: str) -> list[Any]:
    """Frames or times in the order of the demonstrations: by key, if they come in dicts."""
    if given is None:
        return [None] * len(demos)
    if isinstance(given, Frames):
        raise ValueError("frames must be a list with one kf.Frames for each demonstration.")
    if isinstance(demos, Mapping) != isinstance(given, Mapping):
        raise ValueError(f"demos and {name} must both be lists, or dicts with the same keys.")
    if len(given) != len(demos):
        raise ValueError(f"There are {len(demos)} demonstrations but {len(given)} {name}.")
    if not isinstance(given, Mapping):
        return list(given)
    if missing := [key for key in demos if key not in given]:
        raise ValueError(f"{name} has nothing for the demonstration {missing[0]!r}.")
    return [given[key] for key in demos]


def _recording(demo: Any, index: Any, frames: Frames, times: Any, layout: Layout) -> Recording:
    rows, d = np.array(demo, float), frames.b.shape[-1]
    if isinstance(layout, Pose) and d != 3:
        raise ValueError(f"Poses need frames of 3 dimensions, as from_poses gives; got {d}.")
    columns = 7 + layout.extra if isinstance(layout, Pose) else d
    frames = Frames(np.asarray(frames.A, float), np.asarray(frames.b, float))
    if rows.ndim != 2 or rows.shape[1] != columns or len(rows) < 2:
        raise ValueError(
            f"It must have shape (T, {columns}) with T of 2 or more; got {rows.shape}. Time stamps "
            "go in times=, and quaternions and other channels are declared by layout=kf.Pose(...)."
        )
    missing = ~np.isfinite(rows).all(1)
    _refuse(missing, "It holds NaN or infinity at row {}. Drop or fill such rows.")
    if frames.steps not in ((), (len(rows),)):
        raise ValueError(f"It has {len(rows)} rows, but its frames move over {frames.steps[0]}.")
    # The time axis is padded to a power of two, so that many lengths share one program.
    steps = np.arange(2 ** (max(frames.steps, default=1) - 1).bit_length())
    padded = _map_moving(lambda a: a.take(steps, 0, mode="clip"), frames)
    raise_failure(_frames_status(padded, layout))
    if isinstance(layout, Pose):
        q = rows[:, 3:7]
        off = np.abs(np.linalg.norm(q, axis=1) - 1) > quaternions.LENGTH_TOLERANCE
        _refuse(off, "Its quaternion at row {} is far from unit length. It takes columns 3 to 6.")
        # q and −q are the same rotation. Each takes the sign that is nearer to the one before.
        q[1:] *= np.cumprod(np.where(np.vecdot(q[1:], q[:-1]) < 0, -1, 1))[:, None]
    if times is None and not (is_time(index) and is_labelled(index)):
        return Recording(rows, frames, np.linspace(0, 1, len(rows)), None)
    t, kept = distinct_times(_elapsed(times, index, len(rows)), rows)
    t, frames = t - t[0], _map_moving(lambda a: a[kept], frames)
    # An index of whole numbers counts rows, some of which may have been dropped.
    counts_rows = times is None and index.dtype.kind in "iu"
    return Recording(rows[kept], frames, t / t[-1], None if counts_rows else t[-1])


def _elapsed(times: Any, index: Any, length: int) -> np.ndarray:
    """The time of each row since the first: from the given times, or else from the index."""
    t = np.asarray(as_clock(index if times is None else times))
    t = t if t.dtype.kind in "mM" else as_array(t, "times")
    if is_labelled(index) and is_labelled(own := Labels.of(times).index):
        t = t[match_rows(index, own, "times")]
    if t.shape != (length,):
        raise ValueError(f"Its times must have shape {(length,)}; got {t.shape}.")
    _refuse(~np.isfinite(t), "Its time is NaN or infinite at row {}.")
    _refuse(np.append(False, t[1:] < t[:-1]), "Its time runs backwards at row {}.")
    _refuse(t[-1:] == t[:1], "Its times are all the same.")
    return np.asarray(seconds(t - t[0]), float)


def _refuse(bad: Any, message: str) -> None:
    """Raise the message, with the number of the first bad row, if there is one."""
    if bad.any():
        raise ValueError(message.format(bad.argmax()))


class Grid(NamedTuple):
    """n demonstrations at G evenly spaced phases. The last may be padding."""

    rows: Float[Array, "n G columns"]
    """The rows in the world's coordinates."""
    frames: Frames
    """The frames at each row, with leading axes (n, G)."""
    local: Float[Array, "n G P columns"]
    """The rows in each frame's coordinates, divided by `scale`."""
    scale: Float[Array, " columns"]
    """The extent of the positions, 1 for a quaternion, and the extent of each extra channel."""
    n_real: Float[Array, ""]
    """The number of demonstrations before the padding."""

    @property
    def real(self) -> Bool[Array, " n"]:
        return jnp.arange(len(self.rows)) < self.n_real


def on_grid(recordings: list[Recording], phases: np.ndarray, layout: Layout, n: int) -> Grid:
    """Read each demonstration at its own row of `phases`. Copies of the first pad them to n."""
    each = [recording.at(phase) for recording, phase in zip(recordings, phases, strict=True)]
    rows, frames = jax.tree.map(lambda *a: np.stack(a), *each, *each[:1] * (n - len(each)))
    return _localize(rows, frames, np.array(len(each)), layout)


@compiled
def _localize(rows: Array, frames: Frames, count: Any, layout: Layout) -> Grid:
    d, real = frames.b.shape[-1], (jnp.arange(len(rows)) < count)[:, None, None]
    local = jax.vmap(Frames.to_local)(frames, rows[..., :d])
    size = _std(local, real[..., None])
    scale = jnp.broadcast_to(_or_one(jnp.sqrt((size**2).sum(-1).mean())), d)
    if isinstance(layout, Pose):
        _, q, extras = layout.split(rows)
        turns = quaternions.inverse(jax.vmap(frame_quaternions)(frames.A))
        q = quaternions.multiply(turns, quaternions.normalized(q)[:, :, None])
        q *= _common_signs(q * real[..., None], local / scale, real)
        scale = jnp.concatenate([scale, jnp.ones(4), _or_one(_std(extras, real))])
        local = layout.join(local, q, extras[:, :, None].repeat(q.shape[2], 2))
    return Grid(rows, frames, local / scale, scale, count)


def _std(a: Array, real: Array) -> Array:
    """The standard deviation over demonstrations and phases; 0 where it is only rounding."""
    std = (a - a[0, 0]).std((0, 1), where=real)
    return jnp.where(std > 1e-13 * jnp.abs(a[0, 0]), std, 0)


def _or_one(scale: Array) -> Array:
    return jnp.where(scale > 0, scale, 1)


def _common_signs(q: Float[Array, "n G P 4"], position: Array, real: Array) -> Array:
    """The signs (n, 1, P, 1) under which the quaternions agree in each frame, mostly near it."""
    nearness = 1 / ((position**2).sum(-1).mean(0, where=real) + 0.01)
    # The cube lets the phases where two demonstrations match outvote those where they differ.
    agreement = jax.lax.map(lambda own: (jnp.vecdot(q, own) ** 3 * nearness).sum(1), q)
    # The leading eigenvector's signs approximately maximize the total agreement.
    leading = jnp.linalg.eigh(jnp.moveaxis(agreement, -1, 0))[1][..., -1]
    return jnp.where(leading.T < 0, -1, 1).astype(q.dtype)[:, None, :, None]
