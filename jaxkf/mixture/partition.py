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
from jaxkf.mixture.samples import Chunk, Dataset, reduce_chunks, stack_columns
from jaxkf.mixture.scaling import Scaling
from jaxkf.mixture.statistics import reciprocal, unless_empty

_LLOYD_STEPS = 10


class Partition(NamedTuple):
    """A division of the samples among K components, which stands in for responsibilities."""

    K: int
    shares: Callable[[Chunk], Float[Array, "K c"]]
    """Gives each component's share of each sample in a chunk."""

    @staticmethod
    def hard(K: int, label: Callable[[Chunk], Array]) -> "Partition":
        """The partition that gives each sample wholly to the component that `label` names."""
        return Partition(K, lambda chunk: label(chunk) == jnp.arange(K)[:, None])

    def __call__(self, chunk: Chunk) -> Float[Array, "K c"]:
        """The shares, times the samples' weights."""
        return self.shares(chunk) * chunk.weights


def by_phase(data: Dataset, K: int) -> tuple[Partition, Status]:
    """Divide the samples into K equal spans of their phase."""
    phase, weights = data.phase, data.sample_weights
    used = jnp.full(len(phase), True) if weights is None else weights > 0
    first, last = phase.min(where=used, initial=jnp.inf), phase.max(where=used, initial=-jnp.inf)

    def label(chunk: Chunk) -> Array:
        position = (chunk.phase - first) / jnp.where(last > first, last - first, 1)
        # Evenly spaced samples fall on the edges. The margin puts them on one side in any units.
        return jnp.minimum(jnp.floor(K * (position + eps(phase) ** 0.67)), K - 1)

    return Partition.hard(K, label), failure(Cause.NOT_FINITE, used & ~jnp.isfinite(phase), "phase")


def by_k_means(key: Array, data: Dataset, scaling: Scaling, K: int) -> Partition:
    """k-means from a greedy k-means++ start, on standardized columns and without features."""
    data, scaling = lax.stop_gradient((data, scaling))
    P, D = len(scaling.centre), data.X.shape[-1]
    precision = 1 / scaling.ridge.variances[:, :D, None]

    def distances(centres: Float[Array, "k P D"], x: Float[Array, "P _ c"]) -> Float[Array, "k c"]:
        return ((x[:, :D] - centres[..., None]) ** 2 * precision).sum((1, 2))

    def nearest(centres: Array) -> Partition:
        return Partition.hard(K, lambda chunk: distances(centres, chunk.x).argmin(0))

    def lloyd(_: Array, centres: Array) -> Array:
        def measure(chunk: Chunk) -> tuple[Array, Array]:
            h = nearest(centres)(chunk)
            return h.sum(-1), jnp.einsum("kc,pdc->kpd", h, chunk.x[:, :D])

        mass, sums = reduce_chunks(measure, scaling.samples(data), K * P * D)
        return unless_empty(mass, sums * reciprocal(mass)[:, None, None], centres)

    X = stack_columns(data.X, None) - scaling.centre[:, :D]
    start = _k_means_plus_plus(key, X, data.sample_weights, K, distances)
    return nearest(lax.fori_loop(0, _LLOYD_STEPS, lloyd, start))


def _k_means_plus_plus(
    key: Array, X: Array, weights: Array | None, K: int, distances: Callable[[Array, Array], Array]
) -> Float[Array, "K P D"]:
    """Draw candidates by their squared distance from the centres so far, and keep the best."""
    weights = jnp.ones(len(X), X.dtype) if weights is None else weights
    x = jnp.where(weights > 0, jnp.moveaxis(X, 0, -1), 0)

    def add_centre(closest: Array, draws: Array) -> tuple[Array, Array]:
        odds = weights * closest
        odds = jnp.cumsum(jnp.where(jnp.isfinite(odds).all() & odds.any(), odds, weights))
        candidates = jnp.moveaxis(x[..., jnp.searchsorted(odds, (1 - draws) * odds[-1])], -1, 0)
        after = jnp.minimum(closest, distances(candidates, x))
        best = jnp.argmin(after @ weights)
        return after[best], candidates[best]

    # Drawn in float32, so that both precisions take the same samples.
    draws = jax.random.uniform(key, (K, 2 + int(math.log(K))), jnp.float32).astype(X.dtype)
    return lax.scan(add_centre, jnp.full_like(weights, jnp.inf), draws)[1]
