"""The highest peak of a Gaussian mixture's density."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.precision import eps
from jaxkf.mixture.full import Factored
from jaxkf.mixture.moments import normalize, outer

_MOST_STEPS = 200


def _solve(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """The solution, and whether the matrix is positive definite."""
    W, pivots = Factored.of(matrix)
    return jnp.matvec(W.mT, jnp.matvec(W, vector)), (pivots > 0).all(-1)


class _Landscape:
    """The logarithm of the density, and steps up it from points (..., D)."""

    def __init__(self, weights: Array, means: Array, covs: Array) -> None:
        factored = Factored.of(covs[:, None])
        self.means, self.W = means, factored.W[:, 0]
        self.log_scale, self.precisions = factored.log_scale(weights), self.W.mT @ self.W

    def at(self, x: Array) -> tuple[Array, Array, Array]:
        """The height, the responsibilities and each component's pull."""
        white = jnp.einsum("kab,...kb->...ka", self.W, self.means - x[..., None, :])
        h, height = normalize(jnp.moveaxis(self.log_scale - 0.5 * (white**2).sum(-1), -1, 0))
        return height, jnp.moveaxis(h, 0, -1), jnp.einsum("kab,...ka->...kb", self.W, white)

    def steps(self, x: Array) -> tuple[Array, Array]:
        """A step that never goes down (Carreira-Perpiñán, 2000), and Newton's if there is one."""
        _, h, pulls = self.at(x)
        slope = jnp.vecmat(h, pulls)
        bound = jnp.einsum("...k,kab->...ab", h, self.precisions)
        apart = pulls - slope[..., None, :]
        curvature = bound - (h[..., None, None] * outer(apart, apart)).sum(-3)
        (safe, newton), (_, concave) = _solve(jnp.stack([bound, curvature]), slope)
        return safe, jnp.where(concave[..., None], newton, safe)

    def crossings(self) -> Float[Array, "K D"]:
        """For each component, the highest of the points where it crosses another."""
        towards = jnp.matvec(self.precisions, self.means - self.means[:, None])
        points = (
            self.means[:, None] + _solve(self.precisions + self.precisions[:, None], towards)[0]
        )
        own = jnp.eye(len(points), dtype=bool)
        best = jnp.where(own, -jnp.inf, self.at(points)[0]).argmax(1)
        return points[jnp.arange(len(points)), best]


def highest_peak(weights: Array, means: Array, covs: Array) -> Float[Array, " D"]:
    """Climb from every mean and from where components cross, and take the highest end."""
    still = _Landscape(*lax.stop_gradient((weights, means, covs)))

    def climb(state: tuple[Array, ...]) -> tuple[Array, ...]:
        i, x, height, _ = state
        tries = x + jnp.stack(still.steps(x))
        heights = still.at(tries)[0]
        new = heights.max(0)
        x = jnp.where((heights[1] >= heights[0])[:, None], tries[1], tries[0])
        return i + 1, x, new, (new - height > 4 * eps(x) * (1 + jnp.abs(new))).any()

    starts = jnp.concatenate([still.means, still.crossings()])
    start = jnp.array(0), starts, still.at(starts)[0], jnp.array(True)
    _, x, heights, _ = lax.while_loop(lambda s: s[3] & (s[0] < _MOST_STEPS), climb, start)
    peak = x[heights.argmax()]

    # From the peak, two of Newton's steps have its derivatives up to the third.
    moving = _Landscape(weights, means, covs)
    polished = lax.fori_loop(0, 2, lambda _, x: x + moving.steps(x)[1], peak)
    fell = still.at(lax.stop_gradient(polished))[0] < heights.max() - eps(x) ** 0.5
    return polished + lax.stop_gradient(jnp.where(fell, peak - polished, 0))
