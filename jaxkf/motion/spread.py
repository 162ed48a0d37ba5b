"""A path's covariance, from the errors made on demonstrations that were left out."""

import jax
import jax.numpy as jnp
import scipy
from jaxtyping import Array, Float

from jaxkf.core.linalg import stacked_mm
from jaxkf.mixture.full import Factored, as_diagonal, variances_of
from jaxkf.mixture.moments import normalize, outer
from jaxkf.motion.blend import FLOOR
from jaxkf.motion.layout import Layout

KNOTS = 16
_LEVEL = 0.95
# In demonstrations: the weight of the isotropic covariance, and of the whole path's mean variance.
_ROUND, _WHOLE = 3, 0.05


def kernels(phase: Float[Array, " S"], count: Array | int, most: int) -> Float[Array, "most S"]:
    """Smooth shares of each phase among `count` evenly spaced knots; any further rows are zero."""
    knots = jnp.arange(most, dtype=phase.dtype)[:, None]
    return normalize(jnp.where(knots < count, -2 * (phase * (count - 1) - knots) ** 2, -jnp.inf))[0]


def in_world(
    spread: Float[Array, "knots P n n"], phase: Array, A: Array, relevance: Array, layout: Layout
) -> Float[Array, "S n n"]:
    """The covariance at each step: that of each frame, weighted by the frame's relevance."""
    carry = layout.carry(A)
    local = jnp.einsum("ks,kpab->spab", kernels(phase, len(spread), len(spread)), spread)
    cov = jnp.einsum("sp,spab->sab", relevance, stacked_mm(carry, local, carry.mT))
    return (cov + cov.mT) / 2


def _at_knots(values: Float[Array, "G ..."]) -> Float[Array, "knots ..."]:
    shares = kernels(jnp.linspace(0, 1, len(values)), KNOTS, KNOTS)
    return jnp.tensordot(shares / shares.sum(1, keepdims=True), values, 1)


def from_errors(
    errors: Float[Array, "demos G n"], A: Array, relevance: Array, units: Array, layout: Layout
) -> Float[Array, "knots P n n"]:
    """The errors' second moments in each frame, widened until 95% of them lie in the 95% region."""
    count, G, n = errors.shape
    phase = jnp.linspace(0, 1, G)
    local = jnp.linalg.solve(layout.carry(A), errors[:, :, None, :, None])[..., 0]
    each = jax.vmap(_at_knots)(outer(local, local))

    def estimate(moments: Array, seen: int) -> Array:
        # A few errors span few directions, and may all be small at some phase by chance.
        variances = layout.pooled(variances_of(moments))
        share = _ROUND / (_ROUND + seen)
        added = share * variances + _WHOLE / seen * variances.mean(0) + FLOOR * units**2
        return (1 - share) * moments + as_diagonal(added)

    def distances(error: Array, own: Array, A: Array, relevance: Array) -> Array:
        others = estimate((each.sum(0) - own) / (count - 1), count - 1)
        W = Factored.of(in_world(others, phase, A, relevance, layout)).W
        return (jnp.matvec(W, error) ** 2).sum(-1)

    squares = jax.vmap(distances)(errors, each, A, relevance)
    # Even normal errors need a wider region when their variance is estimated from so few.
    least = n * scipy.special.fdtri(n, count * n, _LEVEL)
    widest = jnp.maximum(jnp.quantile(squares, _LEVEL), least)
    return widest / scipy.special.chdtri(n, 1 - _LEVEL) * estimate(each.mean(0), count)


def from_one(position: Float[Array, "G P d"], units: Array) -> Float[Array, "knots P n n"]:
    """With nothing to leave out: a tenth of the distance from a frame, up to the path's extent."""
    squares = _at_knots(jnp.minimum((position**2).sum(-1), 1))
    return as_diagonal((0.01 * squares[..., None] + FLOOR) * units**2)
