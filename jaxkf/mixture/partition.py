"""A first division of the samples among the components: by phase, or by k-means++."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure
from jaxkf.mixture.moments import occupied, reciprocal
from jaxkf.mixture.samples import Chunk, Samples, Survey, fold

# Gives each sample of a chunk's weight to one component, as responsibilities (K, c).
Partition = Callable[[Chunk], Array]

_LLOYD_STEPS = 10


def _one_hot(labels: Array, K: int, chunk: Chunk) -> Float[Array, "K c"]:
    return jnp.where(labels == jnp.arange(K)[:, None], chunk.weights, 0)


def by_phase(phase: Array, samples: Samples, K: int) -> tuple[Partition, Status]:
    """K equal spans of time."""
    N = len(samples.X)
    if phase.shape != (N,):
        raise ValueError(f"phase must have shape {(N,)}, one for each row of X; got {phase.shape}.")
    used = jnp.full(N, True) if samples.weights is None else samples.weights > 0
    first, last = phase.min(where=used, initial=jnp.inf), phase.max(where=used, initial=-jnp.inf)
    position = (phase - first) / jnp.where(last > first, last - first, 1)
    # Evenly spaced samples fall on the edges, and must take the same side in any units.
    labels = jnp.minimum(jnp.floor(K * (position + eps(phase) ** 0.67)), K - 1)
    status = failure(Cause.NOT_FINITE, used & ~jnp.isfinite(phase), "phase")
    return lambda chunk: _one_hot(labels[chunk.rows], K, chunk), status


def by_distance(key: Array, samples: Samples, survey: Survey, K: int) -> Partition:
    """k-means from a greedy k-means++ start, with each column in its own standard deviations."""
    samples = lax.stop_gradient(samples)
    _, P, D = samples.X.shape
    precision = 1 / survey.variances[..., None]

    def distances(centres: Float[Array, "k P D"], x: Float[Array, "P D c"]) -> Float[Array, "k c"]:
        return ((x - centres[..., None]) ** 2 * precision).sum((1, 2))

    def nearest(centres: Array, chunk: Chunk) -> Array:
        return _one_hot(distances(centres, chunk.x).argmin(0), K, chunk)

    def lloyd(_: Array, centres: Array) -> Array:
        def add(carry: tuple[Array, Array], chunk: Chunk) -> tuple[Array, Array]:
            h = nearest(centres, chunk)
            return carry[0] + h.sum(-1), carry[1] + jnp.einsum("kc,pdc->kpd", h, chunk.x)

        zeros = (jnp.zeros(K, centres.dtype), jnp.zeros_like(centres))
        mass, sums = fold(add, zeros, samples, K * P * D)
        mass = mass[:, None, None]
        return jnp.where(occupied(mass), sums * reciprocal(mass), centres)

    centres = lax.fori_loop(0, _LLOYD_STEPS, lloyd, _spread_out(key, samples, K, distances))
    return lambda chunk: nearest(centres, lax.stop_gradient(chunk))


def _spread_out(
    key: Array, samples: Samples, K: int, distances: Callable[[Array, Array], Array]
) -> Float[Array, "K P D"]:
    """Draw each centre in proportion to its squared distance from the others; keep the best try."""
    X = samples.X
    weights = jnp.ones(len(X), X.dtype) if samples.weights is None else samples.weights
    x = jnp.where(weights > 0, jnp.moveaxis(X - samples.centre, 0, -1), 0)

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
