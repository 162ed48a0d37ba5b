"""Responsibilities, and the moments of the samples that they weight."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

# Two vectors' product in the form of `Moments.cov`, such as `outer`.
Product = Callable[[Array, Array], Array]


class Moments(NamedTuple):
    """For each component, Σ h, and the mean (51) and covariance S (52) in each frame."""

    mass: Float[Array, " K"]
    mean: Float[Array, "K P D"]
    cov: Float[Array, "K P D columns"]
    """S, or as much of it as a covariance structure needs."""


class Expectation(NamedTuple):
    """What an E-step finds, with the largest sample weight as the unit."""

    log_likelihood: Float[Array, ""]
    moments: Moments


def log_weights(weights: Array) -> Array:
    """The logarithm, with a finite derivative at a weight of zero."""
    return jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), -jnp.inf)


def normalize(logits: Float[Array, "K *c"]) -> tuple[Float[Array, "K *c"], Float[Array, "*c"]]:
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


def centred(h: Float[Array, "K c"], x: Float[Array, "*K P D c"]) -> tuple[Array, ...]:
    """The mass, the mean, the samples less that mean, and the same times their shares of h."""
    mass = h.sum(-1)
    share = h * reciprocal(mass)[:, None]
    average = lambda x: jnp.einsum(f"kc,{'kpdc'[-x.ndim :]}->kpd", share, x)  # noqa: E731
    rough = average(x)
    rest = average(x - rough[..., None])
    d = x - rough[..., None] - rest[..., None]
    return mass, rough + rest, d, d * share[:, None, None]


def weighted(h: Float[Array, "K c"], x: Float[Array, "*K P D c"]) -> Moments:
    """The moments of a chunk, each about the component's own mean so that nothing cancels."""
    mass, mean, d, shared = centred(h, x)
    return Moments(mass, mean, shared @ d.mT)


def merge(a: Moments, b: Moments, product: Product = outer) -> Moments:
    """The moments of two sets of samples together (Chan, Golub and LeVeque)."""
    mass = a.mass + b.mass
    p, q = (jnp.expand_dims(part.mass * reciprocal(mass), (1, 2)) for part in (a, b))
    gap = b.mean - a.mean
    # Stepping from the heavier side keeps its digits.
    mean = jnp.where(p > q, a.mean + q * gap, b.mean - p * gap)
    cov = p[..., None] * a.cov + q[..., None] * b.cov + product(p * gap, q * gap)
    return Moments(mass, mean, cov)


def combine(a: Expectation, b: Expectation, product: Product = outer) -> Expectation:
    """The E-step on two sets of samples together."""
    return Expectation(a.log_likelihood + b.log_likelihood, merge(a.moments, b.moments, product))


def mixing_weights(mass: Float[Array, " K"]) -> Float[Array, " K"]:
    """Eqs. 50, 58 and 77."""
    total = mass.sum()
    return mass / jnp.where(total > 0, total, 1)


def unless_empty(mass: Float[Array, " K"], new: Array, old: Array) -> Array:
    """A component that has lost all its samples stays where it was."""
    return jnp.where(jnp.expand_dims(occupied(mass), range(1, new.ndim)), new, old)
