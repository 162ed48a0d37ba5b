"""A recording's time stamps and rows, made fit to be read at a few evenly spaced phases."""

import numpy as np
import scipy
from jaxtyping import Bool, Float

# The standard deviation of the smoothing kernel, in steps of the grid. It leaves a thousandth of
# a ripple at the grid's own frequency, which would otherwise be read as a constant offset.
_WIDTH = 0.6
# The rows that are kept for each step of the grid.
_DENSEST = 12


def distinct_times(
    t: Float[np.ndarray, " T"], rows: Float[np.ndarray, "T columns"]
) -> tuple[Float[np.ndarray, " kept"], Bool[np.ndarray, " T"]]:
    """Rising times for sorted stamps that may repeat, and which rows they belong to.

    Rows that share a stamp and differ come from a clock that ticks more slowly than the sensor,
    and are spread over that tick. Rows that share a stamp and are all alike count once.
    """
    first = np.append(True, np.diff(t) > 0)
    if first.all():
        return t, first
    starts, run = np.flatnonzero(first), np.cumsum(first) - 1
    moves = np.logical_or.reduceat((rows != rows[starts][run]).any(1), starts)
    counts, place = np.bincount(run), np.arange(len(t)) - starts[run]
    gaps = np.diff(t[starts])
    tick = np.median(gaps)
    # The first and the last tick may be cut short, so their rows are as far apart as is usual.
    usual = tick / np.median(counts[1:-1] if len(counts) > 2 else counts.max())
    spacing = np.append(np.minimum(gaps, tick) / counts[:-1], usual)
    spacing[0] = min(spacing[0], usual)
    late = np.where(run == 0, min(gaps[0], tick) - counts[0] * spacing[0], 0)
    kept = first | moves[run] | (np.median(counts) > 2)
    return (t + late + place * spacing[run])[kept], kept


def interpolated(phase: np.ndarray, known: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Rows at some phases, on straight lines between the rows at the known ones."""
    return np.apply_along_axis(lambda column: np.interp(phase, known, column), 0, values)


def smoothed(phase: np.ndarray, values: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced phases, and the rows there, less the detail that `steps` phases would alias."""
    count = int(np.clip(1 / np.median(np.diff(phase)), len(phase) - 1, 8 * len(phase)).round()) + 1
    even = np.linspace(0, 1, count)
    rows = interpolated(even, phase, values).reshape(count, -1)
    if (block := count // (_DENSEST * steps)) > 1:
        # Thinned first, as the time that the kernel takes grows with the square of the rows.
        rows = scipy.ndimage.uniform_filter1d(rows, 2 * block + 1, 0, mode="nearest")
        dense, even = even, np.linspace(0, 1, count := count // block)
        rows = interpolated(even, dense, rows)
    # The kernel narrows to nothing as the rows become as few as the steps.
    width = _WIDTH * np.sqrt(((count - 1) / (steps - 1)) ** 2 - 1)
    from_end = np.minimum(np.arange(count), np.arange(count)[::-1])[:, None] + 1
    # Half a kernel cannot tell a ripple from a slope, so the ends take a wider one.
    near_end = np.exp(-((from_end / (5 * width)) ** 4))
    narrow, wide = (_local_lines(rows - rows[0], from_end, k * width) for k in (1, 3))
    return even, (rows[0] + narrow + near_end * (wide - narrow)).reshape(count, *values.shape[1:])


def _local_lines(rows: np.ndarray, from_end: np.ndarray, width: float) -> np.ndarray:
    """Each row on a line fitted to its neighbours. An average would pull the ends inwards."""
    offsets = np.arange(-(reach := int(4 * width) + 2), reach + 1)
    kernel = np.maximum(np.exp(-0.5 * (offsets / width) ** 2), 1e-12)
    # The rows fade in and out, since a kernel that is cut off sharply lets a ripple through.
    weights = -np.expm1(-0.5 * (from_end / width) ** 2)

    def moment(a: np.ndarray, power: int) -> np.ndarray:
        return scipy.ndimage.correlate1d(weights * a, kernel * offsets**power, 0, mode="constant")

    s0, s1, s2 = (moment(np.ones(1), power) for power in range(3))
    return (s2 * moment(rows, 0) - s1 * moment(rows, 1)) / (s0 * s2 - s1**2)
