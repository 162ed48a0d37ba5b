"""A first division of the samples among the components: by phase, or by k-means++."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure
from jaxkf.mixture.moments import reciprocal, unless_empty
from jaxkf.mixture.samples import Chunk, Data, columns, fold
from jaxkf.mixture.survey import Survey

_LLOYD_STEPS = 10


class Partition(NamedTuple):
    """Divides the weight of each sample of a chunk among K components."""

    K: int
    shares: Callable[[Chunk], Float[Array, "K c"]]

    @staticmethod
    def hard(K: int, label: Callable[[Chunk], Array]) -> "Partition":
        return Partition(K, lambda chunk: label(chunk) == jnp.arange(K)[:, None])

    def __call__(self, chunk: Chunk) -> Float[Array, "K c"]:
        return self.shares(chunk) * chunk.weights


def by_phase(data: Data, K: int) -> tuple[Partition, Status]:
    """K equal spans of time."""
    phase, weights = data.phase, data.sample_weights
    used = jnp.full(len(phase), True) if weights is None else weights > 0
    first, last = phase.min(where=used, initial=jnp.inf), phase.max(where=used, initial=-jnp.inf)

    def label(chunk: Chunk) -> Array:
        position = (chunk.phase - first) / jnp.where(last > first, last - first, 1)
        # Evenly spaced samples fall on the edges, and must take the same side in any units.
        return jnp.minimum(jnp.floor(K * (position + eps(phase) ** 0.67)), K - 1)

    return Partition.hard(K, label), failure(Cause.NOT_FINITE, used & ~jnp.isfinite(phase), "phase")


def by_distance(key: Array, data: Data, survey: Survey, K: int) -> Partition:
    """k-means from a greedy k-means++ start, in the survey's scales. Features take no part."""
    data, survey = lax.stop_gradient((data, survey))
    P, D = len(survey.centre), data.X.shape[-1]
    precision = 1 / survey.variances[:, :D, None]

    def distances(centres: Float[Array, "k P D"], x: Float[Array, "P _ c"]) -> Float[Array, "k c"]:
        return ((x[:, :D] - centres[..., None]) ** 2 * precision).sum((1, 2))

    def nearest(centres: Array) -> Partition:
        return Partition.hard(K, lambda chunk: distances(centres, chunk.x).argmin(0))

    def lloyd(_: Array, centres: Array) -> Array:
        def measure(chunk: Chunk) -> tuple[Array, Array]:
            h = nearest(centres)(chunk)
            return h.sum(-1), jnp.einsum("kc,pdc->kpd", h, chunk.x[:, :D])

        mass, sums = fold(measure, survey.samples(data), K * P * D)
        return unless_empty(mass, sums * reciprocal(mass)[:, None, None], centres)

    X = columns(data.X, None) - survey.centre[:, :D]
    start = _spread_out(key, X, data.sample_weights, K, distances)
    return nearest(lax.fori_loop(0, _LLOYD_STEPS, lloyd, start))


def _spread_out(
    key: Array, X: Array, weights: Array | None, K: int, distances: Callable[[Array, Array], Array]
) -> Float[Array, "K P D"]:
    """Draw each centre in proportion to its squared distance from the others; keep the best try."""
    weights = jnp.ones(len(X), X.dtype) if weights is None else weights
    x = jnp.where(weights > 0, jnp.moveaxis(X, 0, -1), 0)

    def choose(closest: Array, draws: Array) -> tuple[Array, Array]:
        odds = weights * closest
        odds = jnp.cumsum(jnp.where(jnp.isfinite(odds).all() & odds.any(), odds, weights))
        tries = jnp.moveaxis(x[..., jnp.searchsorted(odds, (1 - draws) * odds[-1])], -1, 0)
        after = jnp.minimum(closest, distances(tries, x))
        best = jnp.argmin(after @ weights)
        return after[best], tries[best]

    # Drawn in float32, so that both precisions take the same samples.
    draws = jax.random.uniform(key, (K, 2 + int(math.log(K))), jnp.float32).astype(X.dtype)
    return lax.scan(choose, jnp.full_like(weights, jnp.inf), draws)[1]
