"""Components with full covariances, with frames or without: eqs. 49 to 52."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkf.core import checks
from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.linalg import square_root, whiten
from jaxkf.core.status import Status, together
from jaxkf.mixture import quadratic
from jaxkf.mixture.base import Mixture
from jaxkf.mixture.moments import (
    Expectation,
    Moments,
    combine,
    log_weights,
    merge,
    mixing_weights,
    normalize,
    unless_empty,
    weighted,
)
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Chunk, Samples, fold
from jaxkf.mixture.shapes import as_weights, checked_weights, shaped
from jaxkf.mixture.survey import Ridge


class Factored(NamedTuple):
    """Covariances as W with W Σ W' = I, and the pivots whose product is det Σ."""

    W: Float[Array, "K P D D"]
    pivots: Float[Array, "K P D"]

    @staticmethod
    def of(covs: Float[Array, "*stack D D"]) -> "Factored":
        lanes = jnp.moveaxis(covs.reshape(-1, *covs.shape[-2:]), 0, -1)
        W, pivots = (jnp.moveaxis(a, -1, 0) for a in whiten(lanes))
        return Factored(W.reshape(covs.shape), pivots.reshape(covs.shape[:-1]))

    @property
    def singular(self) -> Bool[Array, " K"]:
        return ~(self.pivots > 0).all((1, 2))

    def log_scale(self, weights: Float[Array, " K"]) -> Float[Array, " K"]:
        """The logarithm of each weighted density at its mean."""
        pivots = jnp.where(self.pivots > 0, self.pivots, 1)
        return log_weights(weights) - 0.5 * (jnp.log(pivots) + LOG_2PI).sum((1, 2))

    def logits(self, weights: Array, residuals: Float[Array, "K P D c"]) -> Float[Array, "K c"]:
        white = self.W @ residuals
        return self.log_scale(weights)[:, None] - 0.5 * (white**2).sum((1, 2))

    def resolved(self, model: Moments) -> Array:
        """Whether the quadratic features can be trusted with these components."""
        precisions = jnp.where(self.pivots > 0, (self.W**2).sum(-2), jnp.inf)
        arrays = model.mass, model.mean, variances_of(model.cov), precisions
        return quadratic.reliable(*lax.stop_gradient(arrays))


class FullMixture(Mixture):
    """What `GMM` and `TPGMM` share."""

    means: Any
    covs: Any

    def __init__(self, weights: Any, means: Any, covs: Any) -> None:
        self.weights = as_weights(weights)
        self.means = shaped(means, "means", (*self.weights.shape, *self._axes), "weights")
        self.covs = shaped(covs, "covs", (*self.means.shape, self.means.shape[-1]), "means")

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.means.shape[-len(self._axes) :]

    def _count(self, D: int) -> int:
        return D + D * (D + 1) // 2

    def _as_moments(self) -> Moments:
        means = self.means.reshape(len(self.weights), -1, self.means.shape[-1])
        return Moments(self.weights, means, self.covs.reshape(*means.shape, -1))

    @classmethod
    def _of(cls, model: Moments) -> Self:
        weights, means, covs = model
        return cls(*model) if "P" in cls._axes else cls(weights, means[:, 0], covs[:, 0])

    def _checked(self, definite: bool = True) -> tuple[Self, Status]:
        arrays, status = together(
            checked_weights(self.weights),
            checks.finite(self.means, "means", rows=True),
            checks.covariance(self.covs, "covs", definite=definite),
        )
        return type(self)(*arrays), status

    def _shifted(self, offset: Float[Array, "P D"]) -> Self:
        return eqx.tree_at(lambda m: m.means, self, self.means + offset.reshape(self.sample_shape))

    def _logits(self) -> Callable[[Array], Array]:
        weights, means, covs = self._as_moments()
        factored = Factored.of(covs)
        return lambda x: factored.logits(weights, x - means[..., None])

    def _draw(self, key: Array, chosen: Array, features: Array | None) -> Array:
        return self.means[chosen] + scatter(key, self.covs, chosen)

    @classmethod
    def _first(cls, divide: Partition, samples: Samples, ridge: Ridge, n_factors: int) -> Self:
        width = 2 * divide.K * samples.centre.size
        moments = fold(lambda chunk: weighted(divide(chunk), chunk.x), samples, width, merge)
        whole = Moments(moments.mass, jnp.zeros_like(moments.mean), as_diagonal(ridge.variances))
        return cls._of(_updated(moments, whole, ridge))

    def _expect(self, samples: Samples, ridge: Ridge) -> tuple[Expectation, Array]:
        old = self._as_moments()
        factored = Factored.of(old.cov)

        def measure(chunk: Chunk) -> Expectation:
            h, log_density = normalize(factored.logits(old.mass, chunk.x - old.mean[..., None]))
            return Expectation(log_density @ chunk.weights, weighted(h * chunk.weights, chunk.x))

        def holds(moments: Moments) -> Array:
            new = _updated(moments, *lax.stop_gradient((old, ridge)))
            return Factored.of(new.cov).resolved(new)

        log_scale = factored.log_scale(old.mass)
        found = quadratic.attempt(
            functools.partial(quadratic.expect, log_scale, old.mean, factored.W, samples),
            functools.partial(fold, measure, samples, 2 * old.mean.size, combine),
            jax.tree.map(jnp.zeros_like, Expectation(log_scale[0], old)),
            factored.resolved(old),
            holds,
        )
        return found, factored.singular

    def _maximize(self, moments: Moments, ridge: Ridge) -> Self:
        return self._of(_updated(moments, self._as_moments(), ridge))

    def _spread(self, moments: Moments, ridge: Ridge) -> Array:
        return full_rank(moments.cov, ridge)


def variances_of(covs: Array) -> Array:
    """The diagonals."""
    return covs.diagonal(axis1=-2, axis2=-1)


def as_diagonal(variances: Any) -> Any:
    """Matrices with these diagonals."""
    return variances[..., None] * np.eye(variances.shape[-1], dtype=variances.dtype)


def ridged(covs: Float[Array, "K P D D"], ridge: Ridge) -> Float[Array, "K P D D"]:
    """The covariances, made exactly symmetric, with the ridge on their diagonals."""
    variances = ridge.apply(variances_of(covs))[..., None]
    return jnp.where(np.eye(covs.shape[-1], dtype=bool), variances, (covs + covs.mT) / 2)


def full_rank(covs: Float[Array, "K P D D"], ridge: Ridge) -> Bool[Array, " K"]:
    """Whether each component spans every dimension in every frame."""
    return (Factored.of(covs).pivots > ridge.least(variances_of(covs))).all((1, 2))


def scatter(key: Array, covs: Float[Array, "K *P D D"], chosen: Array) -> Array:
    """Noise with the covariance of each chosen component."""
    roots = square_root(covs[..., None])[..., 0]
    noise = jax.random.normal(key, (len(chosen), *covs.shape[1:-1]), covs.dtype)
    return (roots[chosen] * noise[..., None, :]).sum(-1)


def _updated(moments: Moments, old: Moments, ridge: Ridge) -> Moments:
    """Eqs. 50 to 52."""
    mass, mean, cov = moments
    return Moments(
        mixing_weights(mass),
        unless_empty(mass, mean, old.mean),
        unless_empty(mass, ridged(cov, ridge), old.cov),
    )
