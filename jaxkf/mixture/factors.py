"""Components with covariances Λ Λ' + Ψ: TP-MFA (equations 53 to 63) and TP-MPPCA (64 to 68).

Only `covs` and `adapt` form a D × D matrix. Of the samples' covariance S, the M-step needs only
S B' and the diagonal, which `Statistics.cov` holds side by side.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkf.core.gaussian import Gaussian
from jaxkf.core.precision import compiled
from jaxkf.mixture import low_rank, quadratic
from jaxkf.mixture.base import for_each_sample
from jaxkf.mixture.full import Factored, as_diagonal
from jaxkf.mixture.gmm import Framed
from jaxkf.mixture.loop import Expectation
from jaxkf.mixture.low_rank import Woodbury
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Samples
from jaxkf.mixture.scaling import Ridge
from jaxkf.mixture.statistics import Statistics, log_weights, mixing_weights, unless_empty
from jaxkf.mixture.validation import as_weights, with_shape


class FactorMixture(quadratic.FusedMixture, Framed):
    """What `TPMFA` and `TPMPPCA` share."""

    means: Any
    """The mean of each component in each frame, (K, P, D)."""
    loadings: Any
    """Λ, which takes the d factors to the D columns, (K, P, D, d)."""
    noise: Any
    """The diagonal of Ψ: (K, P, D) for a `TPMFA`, and (K, P) for a `TPMPPCA`."""

    _init_argument = "n_factors"

    def __init__(self, weights: Any, means: Any, loadings: Any, noise: Any) -> None:
        self.weights = as_weights(weights)
        self.means = with_shape(means, "means", (*self.weights.shape, "P", "D"), "weights")
        shape = self.means.shape
        self.loadings = with_shape(loadings, "loadings", (*shape, "d"), "means")
        self.noise = with_shape(noise, "noise", shape[:-1] if self._isotropic else shape, "means")

    @property
    def n_factors(self) -> int:
        """The number d of factors."""
        return self.loadings.shape[-1]

    @property
    def covs(self) -> Float[Array, "K P D D"]:
        """The covariances in full, Λ Λ' + Ψ (54)."""
        return _covs(self)

    def factors(self, X: Any, *, throw: bool = True) -> Gaussian:
        """Infer the factors behind each sample (56), for every component and frame.

        Args:
            X: the samples, (N, P, D).
            throw: raise `NumericalError` on failure; otherwise the samples that failed give NaN.

        Returns:
            A `Gaussian` with `mean` (N, K, P, d) and `cov` (N, K, P, d, d).
        """
        return for_each_sample(self, _factors_given_samples, X, None, throw)

    @property
    def _psi(self) -> Float[Array, "K P D"]:
        """The diagonal of Ψ, with an entry for each column."""
        noise = self.noise[..., None] if self._isotropic else self.noise
        return jnp.broadcast_to(noise, self.means.shape)

    @classmethod
    def _pooled(cls, variances: Float[Array, "K P D"]) -> Float[Array, "K P D"]:
        """For MPPCA, the mean variance in every column, which turns (60), (61) into (64), (68)."""
        pooled = variances.mean(-1, keepdims=True) if cls._isotropic else variances
        return jnp.broadcast_to(pooled, variances.shape)

    def _precompute(self) -> tuple[Woodbury, Array]:
        return Woodbury.of(self.loadings, self._psi), ~(self._psi > 0).all((1, 2))

    def _log_densities(self, cache: Woodbury, x: Array) -> Array:
        """The densities in (57). The distance is a sum of squares, so nothing cancels."""
        deviations = x - self.means[..., None]
        z = cache.B @ deviations
        rest = jnp.einsum("kpd,kpdc->kc", cache.precisions, (deviations - self.loadings @ z) ** 2)
        return cache.log_peaks[:, None] - 0.5 * (rest + (z**2).sum((1, 2)))

    def _statistics(self, cache: Woodbury, h: Array, x: Array) -> Statistics:
        return low_rank.projected_statistics(cache.B, h, x)

    def _outer(self, cache: Woodbury, a: Array, b: Array) -> Array:
        return low_rank.projected_outer(cache.B, a, b)

    def _regress(self, statistics: Statistics) -> tuple[Array, Array, Array]:
        """The new Λ (60) and Ψ (61) before regularization, and the diagonal of S."""
        woodbury = Woodbury.of(self.loadings, self._psi)
        SB, variances = statistics.cov[..., :-1], statistics.cov[..., -1]
        whitening = Factored.of(woodbury.factor_cov + woodbury.B @ SB).whitening
        explained = SB @ whitening.mT
        psi = self._pooled(variances - (explained**2).sum(-1))
        return explained @ whitening, psi, self._pooled(variances)

    def _maximize(self, statistics: Statistics, ridge: Ridge) -> tuple[Array, ...]:
        loadings, psi, variances = self._regress(statistics)
        psi = jnp.maximum(jnp.maximum(psi, 0) + (ridge.apply(variances) - variances), ridge.floor)
        return statistics.mean, loadings, psi[..., 0] if self._isotropic else psi

    def _has_full_rank(self, statistics: Statistics, ridge: Ridge) -> Array:
        _, psi, variances = self._regress(statistics)
        # Noise that comes from the ridge alone settles at a few times the ridge.
        return (psi > 4 * ridge.negligible(variances)).all((1, 2))

    @classmethod
    def _initial(cls, partition: Partition, samples: Samples, ridge: Ridge, n_factors: int) -> Self:
        if n_factors > (D := samples.centre.shape[-1]):
            raise ValueError(f"n_factors must be at most D = {D}; got {n_factors}.")

        def variances_from(statistics: Statistics) -> Array:
            variances = ridge.apply(cls._pooled(statistics.cov[..., -1]))
            return unless_empty(statistics.mass, variances, ridge.variances)

        parts, loadings = low_rank.principal_loadings(partition, samples, n_factors, variances_from)
        variances = variances_from(parts)
        # The variance that the loadings leave lies in the D − d directions that they do not span.
        rest = (variances - cls._pooled((loadings**2).sum(-1))) * D / max(D - n_factors, 1)
        psi = jnp.maximum(jnp.maximum(rest, 1e-3 * variances), ridge.floor)
        noise = psi[..., 0] if cls._isotropic else psi
        return cls(mixing_weights(parts.mass), parts.mean, loadings, noise)

    def _draw(self, key: Array, components: Array, features: Array | None) -> Array:
        """Equation 53."""
        P, D = self.sample_shape
        noise = jax.random.normal(key, (len(components), P, D + self.n_factors), self.means.dtype)
        explained = (self.loadings[components] * noise[..., None, D:]).sum(-1)
        return self.means[components] + explained + jnp.sqrt(self._psi)[components] * noise[..., :D]

    def _component_parameters(self, D: int) -> int:
        # A rotation of the factors changes nothing, and no covariance has more than a full one.
        d = min(self.n_factors, D)
        count = D * d - d * (d - 1) // 2 + (1 if self._isotropic else D)
        return D + min(count, D * (D + 1) // 2)

    def _fused_e_step(self, cache: Woodbury, samples: Samples) -> Expectation:
        return cache.fused_e_step(log_weights(self.weights), self.means, samples)

    def _diagonals(self, cache: Any) -> tuple[Array, Array, Array]:
        # The fused E-step multiplies by Ψ⁻¹, which bounds the diagonal of Σ⁻¹.
        return self.means, (self.loadings**2).sum(-1) + self._psi, 1 / jnp.maximum(self._psi, 0)


class TPMFA(FactorMixture):
    """A mixture of factor analysers seen from P frames, for many dimensions and few samples.

    Args:
        weights: the probability of each component, (K,).
        means: (K, P, D).
        loadings: Λ, which takes the d factors to the D columns, (K, P, D, d).
        noise: the variance that the factors leave in each column, (K, P, D).

    >>> import jaxkf as kf
    >>> kf.TPMFA([1.0], [[[0.0, 0.0]]], [[[[1.0], [2.0]]]], noise=[[[0.1, 0.5]]]).covs[0, 0]
    array([[1.1, 2. ],
           [2. , 4.5]])
    """


class TPMPPCA(FactorMixture):
    """A `TPMFA` whose noise is the same in every column. The columns must share their units.

    Args:
        weights: the probability of each component, (K,).
        means: (K, P, D).
        loadings: Λ, which takes the d factors to the D columns, (K, P, D, d).
        noise: the one variance that the factors leave in all the columns of a frame, (K, P).

    >>> import jaxkf as kf
    >>> kf.TPMPPCA([1.0], [[[0.0, 0.0]]], [[[[1.0], [2.0]]]], noise=[[0.1]]).covs[0, 0]
    array([[1.1, 2. ],
           [2. , 4.1]])
    """

    _isotropic = True


@compiled
def _covs(model: FactorMixture) -> Array:
    return model.loadings @ model.loadings.mT + as_diagonal(model._psi)


def _factors_given_samples(model: FactorMixture, woodbury: Woodbury, x: Array) -> Gaussian:
    mean, cov = jnp.moveaxis(woodbury.B @ (x - model.means[..., None]), -1, 0), woodbury.factor_cov
    return Gaussian(mean, jnp.broadcast_to(cov, (len(mean), *cov.shape)))
