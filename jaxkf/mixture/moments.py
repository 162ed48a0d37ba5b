"""Responsibilities, and the moments of the samples that they weight."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


class Moments(NamedTuple):
    """For each component, Σ h, and the mean (51) and covariance (52) in each frame."""

    mass: Float[Array, " K"]
    mean: Float[Array, "K P D"]
    cov: Float[Array, "K P D D"]

    @staticmethod
    def empty(K: int, P: int, D: int, like: Array) -> "Moments":
        return Moments(*(jnp.zeros(shape, like.dtype) for shape in (K, (K, P, D), (K, P, D, D))))


def log_weights(weights: Array) -> Array:
    """The logarithm, with a finite derivative at a weight of zero."""
    return jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), -jnp.inf)


def normalize(logits: Float[Array, "K c"]) -> tuple[Float[Array, "K c"], Float[Array, " c"]]:
    """The responsibilities h (49), and the logarithm of their denominator."""
    top = lax.stop_gradient(logits).max(0)
    terms = jnp.exp(logits - top)
    total = terms.sum(0)
    return terms * (1 / total), top + jnp.log(total)


def occupied(mass: Array) -> Array:
    """Whether a component has weight enough to divide by."""
    return mass > jnp.finfo(mass.dtype).tiny ** 0.25


def reciprocal(mass: Array) -> Array:
    """1 / mass, and 0 for an empty component."""
    return 1 / jnp.where(occupied(mass), mass, jnp.inf)


def outer(a: Array, b: Array) -> Array:
    """The outer product over the last axis."""
    return a[..., :, None] * b[..., None, :]


def weighted(h: Float[Array, "K c"], x: Float[Array, "P D c"]) -> Moments:
    """The moments of a chunk, each about the component's own mean so that nothing cancels."""
    mass = h.sum(-1)
    share = h * reciprocal(mass)[:, None]
    rough = jnp.einsum("kc,pdc->kpd", share, x)
    d = x - rough[..., None]
    shared = d * share[:, None, None]
    rest = shared.sum(-1)
    return Moments(mass, rough + rest, shared @ d.mT - outer(rest, rest))


def merge(a: Moments, b: Moments) -> Moments:
    """The moments of two sets of samples together (Chan, Golub and LeVeque)."""
    mass = a.mass + b.mass
    p, q = (jnp.expand_dims(part.mass * reciprocal(mass), (1, 2)) for part in (a, b))
    gap = b.mean - a.mean
    # Stepping from the heavier side keeps its digits.
    mean = jnp.where(p > q, a.mean + q * gap, b.mean - p * gap)
    return Moments(
        mass, mean, p[..., None] * a.cov + q[..., None] * b.cov + outer(p * gap, q * gap)
    )
