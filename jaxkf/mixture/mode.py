"""The highest peak of a Gaussian mixture's density."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.precision import eps
from jaxkf.mixture.full import Factored
from jaxkf.mixture.statistics import log_weights, normalize, outer

_MAX_STEPS = 200


def _solve(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """Solve a symmetric system, and tell whether its matrix is positive definite."""
    whitening, pivots = Factored.of(matrix)
    return jnp.matvec(whitening.mT, jnp.matvec(whitening, vector)), (pivots > 0).all(-1)


class _LogDensity:
    """A mixture's log-density, and steps that climb it from points x, (..., D)."""

    def __init__(self, weights: Array, means: Array, covs: Array) -> None:
        factored = Factored.of(covs[:, None])
        self.means, self.whitening = means, factored.whitening[:, 0]
        self.log_peaks = log_weights(weights) + factored.log_peaks
        self.precisions = self.whitening.mT @ self.whitening

    def at(self, x: Array) -> tuple[Array, Array, Array]:
        """The log-density, the responsibilities, and the gradient of each component's own."""
        whitened = jnp.einsum("kab,...kb->...ka", self.whitening, self.means - x[..., None, :])
        h, height = normalize(jnp.moveaxis(self.log_peaks - 0.5 * (whitened**2).sum(-1), -1, 0))
        gradients = jnp.einsum("kab,...ka->...kb", self.whitening, whitened)
        return height, jnp.moveaxis(h, 0, -1), gradients

    def steps(self, x: Array) -> tuple[Array, Array]:
        """A step that never descends (Carreira-Perpiñán, 2000), and Newton's where concave."""
        _, h, gradients = self.at(x)
        gradient = jnp.vecmat(h, gradients)
        bound = jnp.einsum("...k,kab->...ab", h, self.precisions)
        gaps = gradients - gradient[..., None, :]
        curvature = bound - (h[..., None, None] * outer(gaps, gaps)).sum(-3)
        (safe, newton), (_, concave) = _solve(jnp.stack([bound, curvature]), gradient)
        return safe, jnp.where(concave[..., None], newton, safe)

    def crossings(self) -> Float[Array, "K D"]:
        """For each component, the likeliest of the means of its products with the others."""
        towards = jnp.matvec(self.precisions, self.means - self.means[:, None])
        offsets, _ = _solve(self.precisions + self.precisions[:, None], towards)
        points = self.means[:, None] + offsets
        own = jnp.eye(len(points), dtype=bool)
        best = jnp.where(own, -jnp.inf, self.at(points)[0]).argmax(1)
        return points[jnp.arange(len(points)), best]


def highest_peak(weights: Array, means: Array, covs: Array) -> Float[Array, " D"]:
    """Climb from every mean and from where components cross, and return the highest peak."""
    fixed = _LogDensity(*lax.stop_gradient((weights, means, covs)))

    def climb(state: tuple[Array, ...]) -> tuple[Array, ...]:
        i, x, height, _ = state
        candidates = x + jnp.stack(fixed.steps(x))
        heights = fixed.at(candidates)[0]
        new = heights.max(0)
        x = jnp.where((heights[1] >= heights[0])[:, None], candidates[1], candidates[0])
        return i + 1, x, new, (new - height > 4 * eps(x) * (1 + jnp.abs(new))).any()

    starts = jnp.concatenate([fixed.means, fixed.crossings()])
    start = jnp.array(0), starts, fixed.at(starts)[0], jnp.array(True)
    _, x, heights, _ = lax.while_loop(lambda s: s[3] & (s[0] < _MAX_STEPS), climb, start)
    peak = x[heights.argmax()]

    # The search has no derivative. Two Newton steps from the peak give its first three.
    differentiable = _LogDensity(weights, means, covs)
    polished = lax.fori_loop(0, 2, lambda _, x: x + differentiable.steps(x)[1], peak)
    # If those steps went downhill, the result keeps the peak's value and their derivatives.
    fell = fixed.at(lax.stop_gradient(polished))[0] < heights.max() - eps(x) ** 0.5
    return polished + lax.stop_gradient(jnp.where(fell, peak - polished, 0))
