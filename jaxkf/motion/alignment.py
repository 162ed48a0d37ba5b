"""Dynamic time warping, for demonstrations that pause or rush."""

import numpy as np
import scipy

from jaxkf.motion.demonstrations import Recording, on_grid
from jaxkf.motion.layout import Layout

_ROUNDS = 3
# A demonstration is searched at this many times as many phases as the common grid has.
_OVERSAMPLING = 4


def aligned_phases(recordings: list[Recording], G: int, layout: Layout, padded: int) -> np.ndarray:
    """For each demonstration, its own phase at each of G common ones.

    The common pace is the median of theirs, so a pause stays only if most of them make it.
    `padded` is as n for `on_grid`.
    """
    n, fine = len(recordings), np.linspace(0, 1, _OVERSAMPLING * G)
    grid = on_grid(recordings, np.tile(fine, (n, 1)), layout, padded)
    local, d = np.asarray(grid.local)[:n], grid.frames.b.shape[-1]
    # The first template is the demonstration that is nearest to the mean of them all.
    typical = np.argmin(((local - local.mean(0)) ** 2).sum((1, 2, 3)))
    warped, phases = local[typical, None, ::_OVERSAMPLING], np.empty((n, G))
    for _ in range(_ROUNDS):
        phases, warped = _align_once(local, warped, d)
    return phases


def _align_once(local: np.ndarray, warped: np.ndarray, d: int) -> tuple[np.ndarray, np.ndarray]:
    """The phases that match each demonstration to the mean of `warped`, and its rows there."""
    (n, rows), G, mean = local.shape[:2], warped.shape[1], warped.mean(0)
    # A frame weighs most where the demonstrations agree in it, and where they are near it.
    variances = warped.var(0).sum(-1) + 0.1 * (mean[..., :d] ** 2).sum(-1) + 1e-3
    weights = 1 / variances / (1 / variances).sum(-1, keepdims=True)
    warps = np.linspace(0, 1, rows)[[_warp(x, mean, weights) for x in local]]
    # The warps are read again at even steps of their median pace.
    pace = np.median(scipy.ndimage.uniform_filter1d(np.diff(warps), max(G // 32, 1)), axis=0)
    common = np.append(0, np.cumsum(pace + 1e-3 / G))
    even = np.linspace(0, 1, G) * common[-1]
    phases = np.array([np.interp(even, common, warp) for warp in warps])
    return phases, local[np.arange(n)[:, None], np.rint(phases * (rows - 1)).astype(int)]


def _warp(x: np.ndarray, mean: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The rows of x, in order and from first to last, that best match the rows of the mean."""
    totals = np.full((len(mean), len(x)), np.inf)
    totals[0, 0] = 0
    for k in range(1, len(mean)):
        # Where the path stands still, a slight penalty on an uneven pace breaks the tie.
        penalty = 1e-6 * (np.linspace(0, 1, len(x)) - k / (len(mean) - 1)) ** 2
        cost = ((x - mean[k]) ** 2).sum(-1) @ weights[k] + penalty
        totals[k] = cost + np.minimum.accumulate(totals[k - 1])
    rows = [len(x) - 1]
    for total in totals[-2::-1]:
        rows.append(int(total[: rows[-1] + 1].argmin()))
    return np.array(rows[::-1])
