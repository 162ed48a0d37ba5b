"""A path's covariance, from the errors made on demonstrations that were left out."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from jaxkf.core.linalg import stacked_mm
from jaxkf.mixture.full import Factored, as_diagonal, variances_of
from jaxkf.mixture.statistics import normalize, outer
from jaxkf.motion.blend import VARIANCE_FLOOR
from jaxkf.motion.demonstrations import Grid
from jaxkf.motion.layout import Layout

# The covariance is kept at this many evenly spaced phases.
_KNOTS = 16
_LEVEL = 0.95
# An estimate is shrunk towards an isotropic covariance, and gains some of the whole path's mean
# variance. These are the weights of the two, counted in demonstrations.
_ISOTROPIC_WEIGHT, _PATH_WEIGHT = 3, 0.05


def kernels(phase: Float[Array, " S"], count: Array | int, rows: int) -> Float[Array, "rows S"]:
    """Smooth shares of each phase among `count` evenly spaced knots; any further rows are zero."""
    knots = jnp.arange(rows, dtype=phase.dtype)[:, None]
    return normalize(jnp.where(knots < count, -2 * (phase * (count - 1) - knots) ** 2, -jnp.inf))[0]


def in_world(
    spread: Float[Array, "knots P n n"], phase: Array, A: Array, relevance: Array, layout: Layout
) -> Float[Array, "S n n"]:
    """The covariance at each step: that of each frame, weighted by the frame's relevance."""
    to_world = layout._step_matrix(A)
    local = jnp.einsum("ks,kpab->spab", kernels(phase, len(spread), len(spread)), spread)
    cov = jnp.einsum("sp,spab->sab", relevance, stacked_mm(to_world, local, to_world.mT))
    return (cov + cov.mT) / 2


def _at_knots(values: Float[Array, "G ..."]) -> Float[Array, "knots ..."]:
    """Local averages of values at evenly spaced phases, one about each knot."""
    shares = kernels(jnp.linspace(0, 1, len(values)), _KNOTS, _KNOTS)
    return jnp.tensordot(shares / shares.sum(1, keepdims=True), values, 1)


def from_errors(
    errors: Float[Array, "demos G n"], grid: Grid, relevance: Array, units: Array, layout: Layout
) -> Float[Array, "knots P n n"]:
    """The errors' second moments in each frame, widened until 95% of them lie in the 95% region.

    The errors of the grid's padding are zero.
    """
    (demos, G, n), A, count = errors.shape, grid.frames.A, grid.n_real
    phase = jnp.linspace(0, 1, G)
    local = jnp.linalg.solve(layout._step_matrix(A), errors[:, :, None, :, None])[..., 0]
    per_demo = jax.vmap(_at_knots)(outer(local, local))

    def estimate(moments: Array, demos: Array) -> Array:
        # A few errors span few directions, and may all be small at some phase by chance.
        variances = layout._pooled(variances_of(moments))
        share = _ISOTROPIC_WEIGHT / (_ISOTROPIC_WEIGHT + demos)
        added = share * variances + _PATH_WEIGHT / demos * variances.mean(0)
        return (1 - share) * moments + as_diagonal(added + VARIANCE_FLOOR * units**2)

    def mahalanobis(error: Array, own: Array, A: Array, relevance: Array) -> Array:
        """The squared distances of one demonstration's errors, under the others' covariance."""
        others = estimate((per_demo.sum(0) - own) / (count - 1), count - 1)
        whitening = Factored.of(in_world(others, phase, A, relevance, layout)).whitening
        return (jnp.matvec(whitening, error) ** 2).sum(-1)

    squares = jax.vmap(mahalanobis)(errors, per_demo, A, relevance)
    # Even normal errors need a wider region when their variance is estimated from so few.
    least = n * scipy.special.fdtri(n, np.arange(demos + 1) * n, _LEVEL)
    quantile = jnp.nanquantile(jnp.where(grid.real[:, None], squares, jnp.nan), _LEVEL)
    widest = jnp.maximum(quantile, jnp.asarray(least)[count.astype(int)])
    return widest / scipy.special.chdtri(n, 1 - _LEVEL) * estimate(per_demo.sum(0) / count, count)


def from_one(position: Float[Array, "G P d"], units: Array) -> Float[Array, "knots P n n"]:
    """A guess for a single demonstration, which leaves no errors to measure.

    The standard deviation is a tenth of the distance from a frame, or of the path's extent if less.
    """
    squares = _at_knots(jnp.minimum((position**2).sum(-1), 1))
    return as_diagonal((0.01 * squares[..., None] + VARIANCE_FLOOR) * units**2)
