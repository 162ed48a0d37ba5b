"""Preparing a recording to be read at evenly spaced phases: time stamps and anti-aliasing."""

import numpy as np
import scipy
from jaxtyping import Bool, Float

# The standard deviation of the smoothing kernel, in steps of the grid. It leaves a thousandth of
# a ripple at the grid's own frequency, which would otherwise be read as a constant offset.
_KERNEL_WIDTH = 0.6
# A denser recording is thinned to about this many rows for each step of the grid.
_ROWS_PER_STEP = 12


def distinct_times(
    t: Float[np.ndarray, " T"], rows: Float[np.ndarray, "T columns"]
) -> tuple[Float[np.ndarray, " kept"], Bool[np.ndarray, " T"]]:
    """Strictly increasing times for sorted stamps that may repeat, and a mask of the rows kept.

    Rows that share a stamp and differ come from a clock that ticks more slowly than the sensor,
    and are spread over that tick. Rows that share a stamp and are all alike count once.
    """
    first = np.append(True, np.diff(t) > 0)
    if first.all():
        return t, first
    # A run is a sequence of rows with one stamp.
    starts, run = np.flatnonzero(first), np.cumsum(first) - 1
    moves = np.logical_or.reduceat((rows != rows[starts][run]).any(1), starts)
    counts, place = np.bincount(run), np.arange(len(t)) - starts[run]
    gaps = np.diff(t[starts])
    tick = np.median(gaps)
    # The first and the last tick may be cut short, so their rows take the usual spacing.
    usual = tick / np.median(counts[1:-1] if len(counts) > 2 else counts.max())
    spacing = np.append(np.minimum(gaps, tick) / counts[:-1], usual)
    spacing[0] = min(spacing[0], usual)
    delay = np.where(run == 0, min(gaps[0], tick) - counts[0] * spacing[0], 0)
    # If most ticks hold several rows, a run of equal rows is a pause and not a duplicate.
    kept = first | moves[run] | (np.median(counts) > 2)
    return (t + delay + place * spacing[run])[kept], kept


def interpolated(phase: np.ndarray, known: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The rows at `phase`, by linear interpolation between the `values` at the `known` phases."""
    return np.apply_along_axis(lambda column: np.interp(phase, known, column), 0, values)


def smoothed(phase: np.ndarray, values: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced phases, and the rows there without the detail that `steps` would alias."""
    count = int(np.clip(1 / np.median(np.diff(phase)), len(phase) - 1, 8 * len(phase)).round()) + 1
    even = np.linspace(0, 1, count)
    rows = interpolated(even, phase, values).reshape(count, -1)
    if (block := count // (_ROWS_PER_STEP * steps)) > 1:
        # The rows are thinned first, as the kernel's cost grows with the square of their number.
        rows = scipy.ndimage.uniform_filter1d(rows, 2 * block + 1, 0, mode="nearest")
        dense, even = even, np.linspace(0, 1, count := count // block)
        rows = interpolated(even, dense, rows)
    # The kernel narrows to nothing as the rows become as few as the steps.
    width = _KERNEL_WIDTH * np.sqrt(((count - 1) / (steps - 1)) ** 2 - 1)
    from_end = np.minimum(np.arange(count), np.arange(count)[::-1])[:, None] + 1
    # Half a kernel cannot tell a ripple from a slope, so the ends take a wider one.
    near_end = np.exp(-((from_end / (5 * width)) ** 4))
    narrow, wide = (_local_linear_fit(rows - rows[0], from_end, k * width) for k in (1, 3))
    return even, (rows[0] + narrow + near_end * (wide - narrow)).reshape(count, *values.shape[1:])


def _local_linear_fit(rows: np.ndarray, from_end: np.ndarray, width: float) -> np.ndarray:
    """Smooth by local linear regression. A local average would pull the ends inwards."""
    offsets = np.arange(-(reach := int(4 * width) + 2), reach + 1)
    kernel = np.maximum(np.exp(-0.5 * (offsets / width) ** 2), 1e-12)
    # The weights fade at both ends, since a kernel that is cut off sharply lets a ripple through.
    weights = -np.expm1(-0.5 * (from_end / width) ** 2)

    def moment(a: np.ndarray, power: int) -> np.ndarray:
        return scipy.ndimage.correlate1d(weights * a, kernel * offsets**power, 0, mode="constant")

    s0, s1, s2 = (moment(np.ones(1), power) for power in range(3))
    return (s2 * moment(rows, 0) - s1 * moment(rows, 1)) / (s0 * s2 - s1**2)
