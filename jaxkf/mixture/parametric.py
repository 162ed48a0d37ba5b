"""The parametric GMM, whose means are affine in the features of a situation: equations 76 to 80.

Its statistics are those of the residuals under the old map, and beside them of the features. The
samples' own statistics would cancel in (79) wherever the features explain most of them.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import checks
from jaxkf.core.precision import compiled, eps
from jaxkf.core.status import Status, first_failure, nan_unless, value_or_raise
from jaxkf.data.arrays import as_array
from jaxkf.mixture import full
from jaxkf.mixture.base import Mixture
from jaxkf.mixture.full import Factored, as_diagonal, variances_of
from jaxkf.mixture.gmm import GMM
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Samples
from jaxkf.mixture.scaling import Ridge
from jaxkf.mixture.statistics import Statistics, full_statistics, mixing_weights, outer
from jaxkf.mixture.validation import as_weights, check_single, with_shape


class PGMM(Mixture):
    """A mixture whose means follow the q features of a situation.

    Args:
        weights: the probability of each component, (K,).
        maps: (K, D, q + 1). A component's mean is its map times [features, 1].
        covs: (K, D, D).

    >>> import jaxkf as kf
    >>> kf.PGMM([1.0], [[[2.0, 1.0]]], [[[0.1]]]).adapt([3.0]).means
    array([[7.]])
    """

    maps: Any
    """The affine map from the features to each component's mean, (K, D, q + 1)."""
    covs: Any
    """The covariance of each component, (K, D, D)."""

    _init_argument = "features"

    def __init__(self, weights: Any, maps: Any, covs: Any) -> None:
        self.weights = as_weights(weights)
        self.maps = with_shape(maps, "maps", (*self.weights.shape, "D", "q + 1"), "weights")
        if self.maps.shape[-1] < 2:
            raise ValueError("A PGMM needs at least one feature. With none, use a GMM.")
        self.covs = with_shape(covs, "covs", (*self.maps.shape[:-1], self.maps.shape[-2]), "maps")

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one sample, (D,)."""
        return self.maps.shape[-2:-1]

    @property
    def n_features(self) -> int:
        """The number q of features."""
        return self.maps.shape[-1] - 1

    def adapt(self, features: Any, *, throw: bool = True) -> GMM:
        """Place the mixture in a situation.

        Args:
            features: those of one situation, (q,), or of T situations, (T, q).
            throw: raise `NumericalError` on failure; otherwise the result is NaN.

        Returns:
            A `GMM`, or a stack of T of them.
        """
        return value_or_raise(_adapt(self, as_array(features, "features")), throw)

    def _means(self, features: Float[Array, "*T q"]) -> Float[Array, "*T K D"]:
        """Equation 80."""
        return jnp.einsum("kdq,...q->...kd", self.maps[..., :-1], features) + self.maps[..., -1]

    def _residuals(self, x: Float[Array, "1 columns c"]) -> Float[Array, "K 1 D c"]:
        """The samples less each component's mean at their features."""
        (D,) = self.sample_shape
        return (x[0, :D] - self.maps[..., :-1] @ x[0, D:] - self.maps[..., -1:])[:, None]

    def _shifted(self, offset: Float[Array, "1 columns"]) -> Self:
        (D,) = self.sample_shape
        constant = self._means(-offset[0, D:]) + offset[0, :D]
        return type(self)(self.weights, self.maps.at[..., -1].set(constant), self.covs)

    def _precompute(self) -> tuple[Factored, Array]:
        factored = Factored.of(self.covs[:, None])
        return factored, factored.singular

    def _log_densities(self, cache: Factored, x: Array) -> Array:
        return cache.log_densities(self._residuals(x))

    def _statistics(self, cache: Any, h: Array, x: Array) -> Statistics:
        features = x[:, -self.n_features :]
        features = jnp.broadcast_to(features, (len(h), *features.shape))
        return full_statistics(h, jnp.concatenate([self._residuals(x), features], 2))

    def _regress(self, statistics: Statistics, ridge: Ridge) -> tuple[Array, Array, Array]:
        """The maps (78), the covariances (79), and a diagonal bound on the rounding in those."""
        (D,), mean, S = self.sample_shape, statistics.mean[:, 0], statistics.cov[:, 0]
        old_slope, shares = self.maps[..., :-1], mixing_weights(statistics.mass)
        # The features' covariance within each component, and over all the samples.
        within, gaps = S[:, D:, D:], mean[:, D:] - shares @ mean[:, D:]
        total = jnp.tensordot(shares, within + outer(gaps, gaps), 1)
        inverses = _pseudo_inverse(jnp.concatenate([within, total[None]]), ridge.variances[0, D:])
        # The slope is dropped in directions where no sample's features vary. Projecting twice
        # removes the rounding error of the first projection.
        dropped = old_slope - old_slope @ total @ inverses[-1]
        dropped -= dropped @ total @ inverses[-1]
        # Where only one component's features do not vary, it keeps its old slope. Dropping that
        # too could lower the likelihood.
        slope = old_slope - dropped + S[:, :D, D:] @ inverses[:-1]
        # This matrix takes [old residual, features] to the new residual.
        change = jnp.concatenate([as_diagonal(jnp.ones_like(mean[:, :D])), old_slope - slope], -1)
        constant = self.maps[..., -1] + jnp.matvec(change, mean)
        std = jnp.sqrt(jnp.maximum(lax.stop_gradient(variances_of(S)), 0))
        rounding = 2 * D * eps(S) * jnp.matvec(jnp.abs(lax.stop_gradient(change)), std) ** 2
        maps = jnp.concatenate([slope, constant[..., None]], -1)
        return maps, (change @ S @ change.mT)[:, None], as_diagonal(rounding[:, None])

    def _without_features(self, ridge: Ridge) -> Ridge:
        return ridge._replace(floor=ridge.floor[:, : -self.n_features])

    def _maximize(self, statistics: Statistics, ridge: Ridge) -> tuple[Array, ...]:
        maps, covs, rounding = self._regress(statistics, ridge)
        return maps, full.regularized(covs + rounding, self._without_features(ridge))

    def _has_full_rank(self, statistics: Statistics, ridge: Ridge) -> Array:
        _, covs, rounding = self._regress(statistics, ridge)
        return full.has_full_rank(covs - rounding, self._without_features(ridge))

    @classmethod
    def _initial(cls, partition: Partition, samples: Samples, ridge: Ridge, n_factors: int) -> Self:
        K, D, columns = partition.K, samples.data.X.shape[-1], samples.centre.size
        maps = jnp.zeros((K, D, columns - D + 1), samples.centre.dtype)
        covs = jnp.broadcast_to(as_diagonal(ridge.variances[:, :D]), (K, D, D))
        start = cls(jnp.ones(K, maps.dtype), maps, covs)
        # The second round starts from small residuals, so its covariances are accurate.
        return lax.fori_loop(0, 2, lambda _, model: model._refit(partition, samples, ridge), start)

    def _draw(self, key: Array, components: Array, features: Any) -> Array:
        means = self._means(features)[jnp.arange(len(components)), components]
        return means + full.draw_noise(key, self.covs, components)

    def _component_parameters(self, D: int) -> int:
        return D * (self.n_features + 1) + D * (D + 1) // 2


def _pseudo_inverse(covs: Float[Array, "K q q"], variances: Float[Array, " q"]) -> Array:
    """The pseudo-inverse on standardized features. It ignores variation that is only rounding."""
    units = outer(lax.rsqrt(variances), lax.rsqrt(variances))
    scaled, tolerance = covs * units, eps(covs) ** 0.75 * len(variances) ** 0.5
    varies = tolerance * variances_of(scaled).sum(-1) > 10 * eps(covs) ** 2
    scaled = jnp.where(varies[:, None, None], scaled, 0)
    return jnp.linalg.pinv(scaled, rtol=tolerance, hermitian=True) * units


@compiled
def _adapt(model: PGMM, features: Array) -> tuple[GMM, Status]:
    check_single(model, "adapt")
    if features.shape[-1:] != (q := model.n_features,):
        raise ValueError(f"features must have shape ({q},) or (T, {q}); got {features.shape}.")
    model, status = model._checked(definite=False)
    features, features_status = checks.finite(features, "features", rows=features.ndim > 1)
    status, stack = first_failure(status, features_status), features.shape[:-1]
    weights, covs = (jnp.broadcast_to(a, stack + a.shape) for a in (model.weights, model.covs))
    return nan_unless(status.ok, GMM(weights, model._means(features), covs)), status
