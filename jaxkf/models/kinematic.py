"""Motion whose highest derivative is a Wiener process, measured at any times."""

import math
import sys
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkf.core.limits import check_count
from jaxkf.core.ownership import owned
from jaxkf.data.arrays import as_array, namespace, require
from jaxkf.data.labels import Labels, OpaqueLabels, is_labelled, is_pandas
from jaxkf.data.time_axis import as_clock, as_index, following, is_time, seconds, step_of
from jaxkf.data.timeline import Timeline
from jaxkf.estimation.parameters import Positive
from jaxkf.estimation.spec import Future
from jaxkf.models.component import Block, Component, Term
from jaxkf.models.statistics import step_variance


def _as_times(times: Any) -> Any:
    """Read times as a sorted array (T,) of numbers, dates or durations."""
    clock = as_clock(times)
    clock = clock if clock.dtype.kind in "mM" else as_array(clock, "times")
    if clock.ndim != 1 or clock.size == 0:
        raise ValueError(f"times must have shape (T,); got {clock.shape}.")
    require(namespace(clock).isfinite(clock), "times must be finite and sorted.")
    # The times are compared, since a difference of unsigned integers is never negative.
    require(clock[1:] >= clock[:-1], "times must be finite and sorted.")
    return clock


def _steps(clock: Any) -> Any:
    """The step to each time. It is taken before any cast, so that large times keep their digits."""
    return seconds(namespace(clock).diff(clock, prepend=clock[:1]))


def _is_timed(index: Any) -> bool:
    return index is not None and index.dtype.kind in "iufmM"


def _holds_dates(index: Any) -> bool:
    return index is not None and index.dtype.kind == "M"


class Kinematic(Term):
    name = "motion"
    noise = True
    derivatives: int = eqx.field(static=True)
    """1 for constant velocity, and 2 for constant acceleration."""
    dim: int | None = eqx.field(static=True)
    from_index: bool = eqx.field(static=True)
    """Whether the times come from z's index, since the user gave none."""
    dt: Any = None
    """The time step to each row, (T,); None if the rows are one apart."""
    last: Any = None
    """The time of the last row."""
    labels: Labels = eqx.field(static=True, default=OpaqueLabels())
    """The index by which the given times are matched to the rows of z."""

    def frequencies(self) -> list[float]:
        return [0]

    def at(self, times: Any) -> Self:
        """The component at the given times, in place of those of z's index."""
        if is_pandas(times) and is_time(times.index) and is_labelled(times.index):
            times = times.sort_index(kind="stable")
        clock, index = _as_times(times), Labels.of(times).index
        if not is_labelled(index) and clock.dtype.kind == "M" and "pandas" in sys.modules:
            index = as_index(times)
        dt, last = owned(_steps(clock)), seconds(clock[-1:])[0]
        return replace(self, from_index=False, dt=dt, last=last, labels=OpaqueLabels(index))

    def for_new_data(self, given: dict[str, Any], fitted: Timeline, new: Timeline) -> Self:
        if "times" in given:
            return self.at(given.pop("times"))
        if not self.from_index:
            raise ValueError("This model needs times=, one for each row of z.")
        # Rows without times are one apart, which is wrong unless the fitted rows were too.
        timed = any(dt is not None and (dt[1:] != 1).any() for dt, _ in self._past(fitted))
        if timed and not any(map(is_labelled, new.indexes)):
            raise ValueError("The fit took its times from z's index. Give z one, or pass times=.")
        return self

    def _past(self, timeline: Timeline) -> list[tuple[Any, Any]]:
        """For each series, its steps and its last time; None for both if it has no times."""
        if self.from_index:
            clocks = [_as_times(a) if _is_timed(a) else None for a in timeline.indexes]
            return [(None, None) if a is None else (_steps(a), seconds(a[-1])) for a in clocks]
        index, past = self.labels.index, []
        if _holds_dates(index) and not _holds_dates(timeline.indexes[0]):
            index = None
        for rows in timeline.rows_of(np.arange(len(self.dt)), index, "times"):
            dt, last = self.dt[: len(rows)], self.last - self.dt[rows[-1] + 1 :].sum()
            if not np.array_equal(rows, np.arange(len(rows))):
                dt = _steps(_as_times(self.dt.cumsum()[rows]))
            past.append((dt, last))
        return past

    def rows(self, timeline: Timeline, future: Future | None) -> list[Any] | None:
        past = self._past(timeline)
        times = None if future is None else future.given.pop("times", None)
        if all(dt is None for dt, _ in past):
            if times is not None:
                raise ValueError("times= needs a fit that had times.")
            return None
        pairs = zip(past, timeline.lengths, strict=True)
        rows = [np.minimum(np.arange(length), 1) if dt is None else dt for (dt, _), length in pairs]
        if future is None:
            return rows
        series, steps = zip(rows, past, timeline.indexes, strict=True), future.timeline.rows
        ahead = [self._ahead(dt, last, index, times, steps) for dt, (_, last), index in series]
        return [namespace(a, b).concatenate([a, b]) for a, b in zip(rows, ahead, strict=True)]

    def _ahead(self, dt: Any, last: Any, index: Any, times: Any, steps: int) -> Any:
        """The future time steps of one series: to the given times, or else at its own spacing."""
        if times is None and self.from_index and _is_timed(index) and step_of(index) is not None:
            return _steps(_as_times(index[-1:].append(following(index, steps))))[1:]
        if times is None:
            if not (isinstance(dt, np.ndarray) and np.allclose(dt[1:], dt[-1], 1e-6, 0)):
                raise ValueError(f"This model needs times=, one for each of {steps} rows.")
            return np.full(steps, dt[-1])
        clock = _as_times(times)
        if len(clock) != steps:
            raise ValueError(f"times must have shape {(steps,)}; got {clock.shape}.")
        fitted = index if self.from_index else self.labels.index
        if _holds_dates(fitted) and clock.dtype.kind == "M":
            zones = fitted.tz, as_index(times).tz
            if zones.count(None) == 1:
                raise ValueError(
                    f"The fit's dates have the time zone {zones[0]}, and times has {zones[1]}. "
                    "Give both a zone, or neither."
                )
        first = seconds(clock[:1])
        require(first >= last, "times must follow those of the fit.")
        return namespace(clock, last).concatenate([first - last, _steps(clock)[1:]])

    def with_rows(self, rows: Any) -> Self:
        return replace(self, dt=rows, last=None)

    def parameters(self, z: Array) -> dict[str, Any]:
        if self.dim not in (None, z.shape[2]):
            raise ValueError(f"z must have {self.dim} columns, the positions; got {z.shape[2]}.")
        step = 1 if self.dt is None else self.dt.mean()
        roughness = step_variance(jnp.diff(z, self.derivatives, axis=1))
        density = 0.02 * roughness / step ** (2 * self.derivatives + 1)
        return {"spectral_density": Positive(density)}

    def block(self, p: dict[str, Array]) -> Block:
        """The exact discretization of k integrals of a Wiener process, for each axis."""
        q, k = p["spectral_density"], self.derivatives
        dt = jnp.asarray(1 if self.dt is None else self.dt, q.dtype)[..., None, None]
        (i, j), factorial = np.indices((k + 1, k + 1)), np.vectorize(math.factorial)
        ahead, power = np.maximum(j - i, 0), 2 * k + 1 - i - j
        A = dt**ahead * ((j >= i) / factorial(ahead)).astype(q.dtype)
        Q = dt**power / (power * factorial(k - i) * factorial(k - j)).astype(q.dtype)
        identity = np.eye(len(q), dtype=q.dtype)
        H = np.eye(len(q), (k + 1) * len(q))
        return Block(jnp.kron(A, identity), jnp.kron(Q, jnp.diag(q)), H)


def _kinematic(derivatives: int, dim: int | None, times: Any) -> Component:
    dim = None if dim is None else check_count(dim, "dim")
    component = Kinematic(derivatives, dim, from_index=times is None)
    return component if times is None else component.at(times)


def constant_velocity(dim: int | None = None, times: Any = None) -> Component:
    """Positions measured with noise, whose acceleration is white noise.

    The states are the positions, then the velocities.

    Args:
        dim: the number of columns of z, if you want it checked.
        times: (T,), numbers or dates, which count in seconds. By default they are z's pandas
            index, each series' own, or else one apart.

    Returns:
        A component with the parameters `motion.spectral_density` and `noise.variance`, which have
        one entry for each axis.

    >>> import jaxkf as kf
    >>> values = {"motion.spectral_density": [1.0], "noise.variance": 9.0}
    >>> print(kf.models.constant_velocity(times=[0.0, 0.5]).model(values).A[1])
    [[1.  0.5]
     [0.  1. ]]
    """
    return _kinematic(1, dim, times)


def constant_acceleration(dim: int | None = None, times: Any = None) -> Component:
    """Positions measured with noise, whose jerk is white noise.

    The states are the positions, then the velocities, then the accelerations.

    Args:
        dim: the number of columns of z, if you want it checked.
        times: (T,), numbers or dates, which count in seconds. By default they are z's pandas
            index, each series' own, or else one apart.

    Returns:
        A component with the parameters `motion.spectral_density` and `noise.variance`, which have
        one entry for each axis.

    >>> import jaxkf as kf
    >>> values = {"motion.spectral_density": [1.0], "noise.variance": 9.0}
    >>> print(kf.models.constant_acceleration().model(values).A[0])
    [1.  1.  0.5]
    """
    return _kinematic(2, dim, times)
