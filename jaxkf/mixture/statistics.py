"""Responsibilities, and the sufficient statistics of the samples that they weight."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


class Statistics(NamedTuple):
    """What an M-step needs to know about each component's share of the samples."""

    mass: Float[Array, " K"]
    """Σ h, the sum of the component's responsibilities."""
    mean: Float[Array, "K P D"]
    """The weighted mean in each frame (51)."""
    cov: Float[Array, "K P D columns"]
    """The weighted covariance S (52), or as much of it as the covariance structure needs."""


def log_weights(weights: Array) -> Array:
    """The logarithm of the weights, with a finite derivative at a weight of zero."""
    return jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), -jnp.inf)


def normalize(logits: Float[Array, "K *c"]) -> tuple[Float[Array, "K *c"], Float[Array, "*c"]]:
    """The responsibilities h (49), and the logarithm of their denominator, the log-density."""
    top = lax.stop_gradient(logits).max(0)
    terms = jnp.exp(logits - top)
    total = terms.sum(0)
    return terms * (1 / total), top + jnp.log(total)


def occupied(mass: Array) -> Array:
    """Whether a component's mass is large enough to divide by."""
    return mass > jnp.finfo(mass.dtype).tiny ** 0.25


def reciprocal(mass: Array) -> Array:
    """1 / mass, and 0 for an empty component."""
    return 1 / jnp.where(occupied(mass), mass, jnp.inf)


def outer(a: Array, b: Array) -> Array:
    """The outer product over the last axis."""
    return a[..., :, None] * b[..., None, :]


def centre_samples(h: Float[Array, "K c"], x: Float[Array, "*K P D c"]) -> tuple[Array, ...]:
    """Each component's mass and mean, the samples' deviations from it, and those times h / Σ h."""
    mass = h.sum(-1)
    share = h * reciprocal(mass)[:, None]
    average = lambda x: jnp.einsum(f"kc,{'kpdc'[-x.ndim :]}->kpd", share, x)  # noqa: E731
    rough = average(x)
    # A second pass removes the rounding error of the first.
    correction = average(x - rough[..., None])
    deviations = x - rough[..., None] - correction[..., None]
    return mass, rough + correction, deviations, deviations * share[:, None, None]


def full_statistics(h: Float[Array, "K c"], x: Float[Array, "*K P D c"]) -> Statistics:
    """The statistics of a chunk, taken about each component's own mean so that nothing cancels."""
    mass, mean, deviations, weighted = centre_samples(h, x)
    return Statistics(mass, mean, weighted @ deviations.mT)


def merge(a: Statistics, b: Statistics, outer: Callable[[Array, Array], Array]) -> Statistics:
    """The statistics of two sets of samples together (Chan, Golub and LeVeque).

    `outer` gives the outer product of two vectors in the form in which `cov` is kept.
    """
    mass = a.mass + b.mass
    p, q = (jnp.expand_dims(part.mass * reciprocal(mass), (1, 2)) for part in (a, b))
    gap = b.mean - a.mean
    # Correcting the mean of the heavier set loses the fewest digits.
    mean = jnp.where(p > q, a.mean + q * gap, b.mean - p * gap)
    cov = p[..., None] * a.cov + q[..., None] * b.cov + outer(p * gap, q * gap)
    return Statistics(mass, mean, cov)


def mixing_weights(mass: Float[Array, " K"]) -> Float[Array, " K"]:
    """The components' probabilities: (50), (58) and (77)."""
    total = mass.sum()
    return mass / jnp.where(total > 0, total, 1)


def unless_empty(mass: Float[Array, " K"], new: Array, old: Array) -> Array:
    """The new values, but the old ones for each component that has no samples."""
    return jnp.where(jnp.expand_dims(occupied(mass), range(1, new.ndim)), new, old)
