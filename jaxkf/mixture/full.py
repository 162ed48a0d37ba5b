"""Components with full covariances, with frames or without: equations 49 to 52."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.linalg import square_root, whiten
from jaxkf.mixture import quadratic
from jaxkf.mixture.loop import Expectation
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Samples
from jaxkf.mixture.scaling import Ridge
from jaxkf.mixture.statistics import Statistics, log_weights
from jaxkf.mixture.validation import as_weights, with_shape


class Factored(NamedTuple):
    """The Cholesky factorization of covariances Σ. Its methods need the axes (K, P, D, D)."""

    whitening: Float[Array, "K P D D"]
    """The inverse of the Cholesky factor: whitening Σ whitening' = I."""
    pivots: Float[Array, "K P D"]
    """The conditional variances, whose product is det Σ."""

    @staticmethod
    def of(covs: Float[Array, "*stack D D"]) -> "Factored":
        """Factor a stack of covariances."""
        lanes = jnp.moveaxis(covs.reshape(-1, *covs.shape[-2:]), 0, -1)
        whitening, pivots = (jnp.moveaxis(a, -1, 0) for a in whiten(lanes))
        return Factored(whitening.reshape(covs.shape), pivots.reshape(covs.shape[:-1]))

    @property
    def singular(self) -> Bool[Array, " K"]:
        """Which components are not positive definite in some frame."""
        return ~(self.pivots > 0).all((1, 2))

    @property
    def log_peaks(self) -> Float[Array, " K"]:
        """The log-density of each component at its mean, −½ ln det 2πΣ."""
        return -0.5 * (jnp.log(jnp.where(self.pivots > 0, self.pivots, 1)) + LOG_2PI).sum((1, 2))

    def log_densities(self, residuals: Float[Array, "K P D c"]) -> Float[Array, "K c"]:
        """The log-density of each component, given the samples less its mean."""
        return self.log_peaks[:, None] - 0.5 * ((self.whitening @ residuals) ** 2).sum((1, 2))


class FullMixture(quadratic.FusedMixture):
    """What `GMM` and `TPGMM` share."""

    means: Any
    """The mean of each component: (K, D), or (K, P, D) with frames."""
    covs: Any
    """The covariance of each component: (K, D, D), or (K, P, D, D) with frames."""

    def __init__(self, weights: Any, means: Any, covs: Any) -> None:
        self.weights = as_weights(weights)
        axes = (*self.weights.shape, *self._sample_axes)
        self.means = with_shape(means, "means", axes, "weights")
        self.covs = with_shape(covs, "covs", (*self.means.shape, self.means.shape[-1]), "means")

    def _per_frame(self, array: Array) -> Array:
        """The means or the covariances with an axis for frames, which a `GMM` lacks."""
        return array if "P" in self._sample_axes else array[:, None]

    def _precompute(self) -> tuple[Factored, Array]:
        factored = Factored.of(self._per_frame(self.covs))
        return factored, factored.singular

    def _log_densities(self, cache: Factored, x: Array) -> Array:
        return cache.log_densities(x - self._per_frame(self.means)[..., None])

    def _maximize(self, statistics: Statistics, ridge: Ridge) -> tuple[Array, ...]:
        """Equations 51 and 52."""
        return statistics.mean, regularized(statistics.cov, ridge)

    def _has_full_rank(self, statistics: Statistics, ridge: Ridge) -> Array:
        return has_full_rank(statistics.cov, ridge)

    @classmethod
    def _initial(cls, partition: Partition, samples: Samples, ridge: Ridge, n_factors: int) -> Self:
        # A component that gets no samples keeps the centre and the variances of the whole data.
        shape = partition.K, *samples.data.X.shape[1:]
        variances = jnp.broadcast_to(ridge.variances, shape)
        weights = jnp.ones(partition.K, variances.dtype)
        whole = cls(weights, jnp.zeros_like(variances), as_diagonal(variances))
        return whole._refit(partition, samples, ridge)

    def _draw(self, key: Array, components: Array, features: Array | None) -> Array:
        return self.means[components] + draw_noise(key, self.covs, components)

    def _component_parameters(self, D: int) -> int:
        return D + D * (D + 1) // 2

    def _fused_e_step(self, cache: Factored, samples: Samples) -> Expectation:
        log_peaks = log_weights(self.weights) + cache.log_peaks
        return quadratic.e_step(log_peaks, self._per_frame(self.means), cache.whitening, samples)

    def _diagonals(self, cache: Factored | None) -> tuple[Array, Array, Array]:
        whitening, pivots = cache or Factored.of(self._per_frame(self.covs))
        precisions = jnp.where(pivots > 0, (whitening**2).sum(-2), jnp.inf)
        return self._per_frame(self.means), variances_of(self._per_frame(self.covs)), precisions


def variances_of(covs: Array) -> Array:
    """The diagonals of a stack of matrices."""
    return covs.diagonal(axis1=-2, axis2=-1)


def as_diagonal(variances: Any) -> Any:
    """A stack of matrices with these diagonals."""
    return variances[..., None] * np.eye(variances.shape[-1], dtype=variances.dtype)


def regularized(covs: Float[Array, "K P D D"], ridge: Ridge) -> Float[Array, "K P D D"]:
    """The covariances, made exactly symmetric, with the ridge applied to their diagonals."""
    variances = ridge.apply(variances_of(covs))[..., None]
    return jnp.where(np.eye(covs.shape[-1], dtype=bool), variances, (covs + covs.mT) / 2)


def has_full_rank(covs: Float[Array, "K P D D"], ridge: Ridge) -> Bool[Array, " K"]:
    """Whether each component spans every dimension in every frame."""
    return (Factored.of(covs).pivots > ridge.negligible(variances_of(covs))).all((1, 2))


def draw_noise(key: Array, covs: Float[Array, "K *P D D"], components: Array) -> Array:
    """Normal noise with the covariance of each of the listed components."""
    roots = square_root(covs[..., None])[..., 0]
    noise = jax.random.normal(key, (len(components), *covs.shape[1:-1]), covs.dtype)
    return (roots[components] * noise[..., None, :]).sum(-1)
