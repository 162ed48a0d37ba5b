"""Dynamic time warping, for demonstrations that pause or rush."""

import numpy as np
import scipy

from jaxkf.motion.demonstrations import Recording, on_grid
from jaxkf.motion.layout import Layout

_ROUNDS = 3
# How much finer than the common grid a demonstration is searched.
_FINER = 4


def aligned_phases(found: list[Recording], G: int, layout: Layout) -> np.ndarray:
    """For each demonstration, its own phase at each of G common ones.

    The common pace is the median of theirs, so a pause stays only if most of them make it.
    """
    n, even, fine = len(found), np.linspace(0, 1, G), np.linspace(0, 1, _FINER * G)
    grid = on_grid(found, np.tile(fine, (n, 1)), layout)
    local, d = np.asarray(grid.local), grid.frames.b.shape[-1]
    typical = np.argmin(((local - local.mean(0)) ** 2).sum((1, 2, 3)))
    seen, phases = local[typical, None, ::_FINER], np.empty((n, G))
    for _ in range(_ROUNDS):
        mean = seen.mean(0)
        # A frame counts where the demonstrations agree in it, and where they are near it.
        spread = seen.var(0).sum(-1) + 0.1 * (mean[..., :d] ** 2).sum(-1) + 1e-3
        weights = 1 / spread / (1 / spread).sum(-1, keepdims=True)
        warps = np.array([fine[_warp(x, mean, weights)] for x in local])
        pace = np.median(scipy.ndimage.uniform_filter1d(np.diff(warps), max(G // 32, 1)), axis=0)
        common = np.append(0, np.cumsum(pace + 1e-3 / G))
        phases = np.array([np.interp(even * common[-1], common, warp) for warp in warps])
        nearest = np.rint(phases * (len(fine) - 1)).astype(int)
        seen = local[np.arange(n)[:, None], nearest]
    return phases


def _warp(x: np.ndarray, mean: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The rows of x, in order and from first to last, that best match the rows of the mean."""
    totals = np.full((len(mean), len(x)), np.inf)
    totals[0, 0] = 0
    for k in range(1, len(mean)):
        # Where the path is still, the slight pull towards an even pace decides.
        pull = 1e-6 * (np.linspace(0, 1, len(x)) - k / (len(mean) - 1)) ** 2
        cost = ((x - mean[k]) ** 2).sum(-1) @ weights[k] + pull
        totals[k] = cost + np.minimum.accumulate(totals[k - 1])
    rows = [len(x) - 1]
    for total in totals[-2::-1]:
        rows.append(int(total[: rows[-1] + 1].argmin()))
    return np.array(rows[::-1])
