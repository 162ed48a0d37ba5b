"""The parametric GMM, whose means are affine in the features of a situation: eqs. 76 to 80.

The moments are those of the features and of the residuals under the old map, side by side. The
samples' own would cancel in (79) wherever the features explain most of them.
"""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import checks
from jaxkf.core.precision import compiled, eps
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure, together
from jaxkf.data.arrays import as_array
from jaxkf.mixture.base import Mixture
from jaxkf.mixture.full import Factored, as_diagonal, full_rank, ridged, scatter, variances_of
from jaxkf.mixture.gmm import GMM
from jaxkf.mixture.moments import (
    Expectation,
    Moments,
    combine,
    merge,
    mixing_weights,
    normalize,
    outer,
    unless_empty,
    weighted,
)
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Chunk, Samples, fold
from jaxkf.mixture.shapes import as_weights, check_single, checked_weights, shaped
from jaxkf.mixture.survey import Ridge


class PGMM(Mixture):
    """A mixture whose means follow the q features of a situation.

    `weights` is (K,), `maps` (K, D, q + 1) and `covs` (K, D, D). A component's mean is its map
    times [features, 1].

    >>> import jaxkf as kf
    >>> kf.PGMM([1.0], [[[2.0, 1.0]]], [[[0.1]]]).adapt([3.0]).means
    array([[7.]])
    """

    maps: Any
    covs: Any

    _axes = ("D",)
    _needs = "features"

    def __init__(self, weights: Any, maps: Any, covs: Any) -> None:
        self.weights = as_weights(weights)
        self.maps = shaped(maps, "maps", (*self.weights.shape, "D", "q + 1"), "weights")
        if self.maps.shape[-1] < 2:
            raise ValueError("A PGMM needs at least one feature. With none, use a GMM.")
        self.covs = shaped(covs, "covs", (*self.maps.shape[:-1], self.maps.shape[-2]), "maps")

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.maps.shape[-2:-1]

    @property
    def n_features(self) -> int:
        return self.maps.shape[-1] - 1

    def adapt(self, features: Any, *, throw: bool = True) -> GMM:
        """The mixture in the situation (q,). Features (T, q) give a stack of T mixtures."""
        gmm, status = _adapt(self, as_array(features, "features"))
        raise_failure(status, throw)
        return gmm

    def _count(self, D: int) -> int:
        return D * (self.n_features + 1) + D * (D + 1) // 2

    def _means(self, features: Float[Array, "*T q"]) -> Float[Array, "*T K D"]:
        """Eq. 80."""
        return jnp.einsum("kdq,...q->...kd", self.maps[..., :-1], features) + self.maps[..., -1]

    def _checked(self, definite: bool = True) -> tuple[Self, Status]:
        arrays, status = together(
            checked_weights(self.weights),
            checks.finite(self.maps, "maps", rows=True),
            checks.covariance(self.covs, "covs", definite=definite),
        )
        return type(self)(*arrays), status

    def _shifted(self, offset: Float[Array, "1 columns"]) -> Self:
        (D,) = self.sample_shape
        constant = self._means(-offset[0, D:]) + offset[0, :D]
        return type(self)(self.weights, self.maps.at[..., -1].set(constant), self.covs)

    def _residuals(self, x: Float[Array, "1 columns c"]) -> Float[Array, "K 1 D c"]:
        (D,) = self.sample_shape
        return (x[0, :D] - self.maps[..., :-1] @ x[0, D:] - self.maps[..., -1:])[:, None]

    def _moments(self, h: Float[Array, "K c"], x: Float[Array, "1 columns c"]) -> Moments:
        features = x[:, -self.n_features :]
        features = jnp.broadcast_to(features, (len(h), *features.shape))
        return weighted(h, jnp.concatenate([self._residuals(x), features], 2))

    def _logits(self) -> Callable[[Array], Array]:
        factored = Factored.of(self.covs[:, None])
        return lambda x: factored.logits(self.weights, self._residuals(x))

    def _draw(self, key: Array, chosen: Array, features: Array | None) -> Array:
        assert features is not None
        means = self._means(features)[jnp.arange(len(chosen)), chosen]
        return means + scatter(key, self.covs, chosen)

    @classmethod
    def _first(cls, divide: Partition, samples: Samples, ridge: Ridge, n_factors: int) -> Self:
        K, D, columns = divide.K, samples.data.X.shape[-1], samples.centre.size

        def refit(_: Array, model: Self) -> Self:
            def measure(chunk: Chunk) -> Moments:
                return model._moments(divide(chunk), chunk.x)

            return model._maximize(fold(measure, samples, 2 * K * columns, merge), ridge)

        maps = jnp.zeros((K, D, columns - D + 1), samples.centre.dtype)
        covs = jnp.broadcast_to(as_diagonal(ridge.variances[:, :D]), (K, D, D))
        # The second round starts from small residuals, so its covariances are accurate.
        return lax.fori_loop(0, 2, refit, cls(maps[:, 0, 0], maps, covs))

    def _expect(self, samples: Samples, ridge: Ridge) -> tuple[Expectation, Array]:
        logits = self._logits()

        def measure(chunk: Chunk) -> Expectation:
            h, log_density = normalize(logits(chunk.x))
            moments = self._moments(h * chunk.weights, chunk.x)
            return Expectation(log_density @ chunk.weights, moments)

        found = fold(measure, samples, 2 * len(self.weights) * samples.centre.size, combine)
        return found, Factored.of(self.covs[:, None]).singular

    def _regressed(self, moments: Moments, ridge: Ridge) -> tuple[Array, Array, Array]:
        """The maps (78), the covariances (79), and a bound on the rounding in their variances."""
        (D,), mean, S = self.sample_shape, moments.mean[:, 0], moments.cov[:, 0]
        old, own, centres = self.maps[..., :-1], S[:, D:, D:], mean[:, D:]
        shares = mixing_weights(moments.mass)
        gaps = centres - shares @ centres
        whole = jnp.tensordot(shares, own + outer(gaps, gaps), 1)
        inverses = _least_norm_inverse(jnp.concatenate([own, whole[None]]), ridge.variances[0, D:])
        # Drop the slope along which no situation varies. A second round undoes the first's error.
        idle = old - old @ whole @ inverses[-1]
        idle -= idle @ whole @ inverses[-1]
        # A slope that one component's samples cannot tell stays, or the likelihood could fall.
        slope = old - idle + S[:, :D, D:] @ inverses[:-1]
        change = jnp.concatenate([as_diagonal(jnp.ones_like(mean[:, :D])), old - slope], -1)
        constant = self.maps[..., -1] + jnp.matvec(change, mean)
        std = jnp.sqrt(jnp.maximum(lax.stop_gradient(variances_of(S)), 0))
        rounding = 2 * D * eps(S) * jnp.matvec(jnp.abs(lax.stop_gradient(change)), std) ** 2
        maps = jnp.concatenate([slope, constant[..., None]], -1)
        return maps, (change @ S @ change.mT)[:, None], rounding[:, None]

    def _own(self, ridge: Ridge) -> Ridge:
        return ridge._replace(floor=ridge.floor[:, : -self.n_features])

    def _maximize(self, moments: Moments, ridge: Ridge) -> Self:
        maps, covs, rounding = self._regressed(moments, ridge)
        covs = ridged(covs + as_diagonal(rounding), self._own(ridge))[:, 0]
        return type(self)(
            mixing_weights(moments.mass),
            unless_empty(moments.mass, maps, self.maps),
            unless_empty(moments.mass, covs, self.covs),
        )

    def _spread(self, moments: Moments, ridge: Ridge) -> Array:
        _, covs, rounding = self._regressed(moments, ridge)
        return full_rank(covs - as_diagonal(rounding), self._own(ridge))


def _least_norm_inverse(covs: Float[Array, "K q q"], variances: Float[Array, " q"]) -> Array:
    """The pseudo-inverse on scaled features, blind to directions that vary by rounding alone."""
    units = outer(lax.rsqrt(variances), lax.rsqrt(variances))
    scaled, noise = covs * units, eps(covs) ** 0.75 * len(variances) ** 0.5
    varied = noise * variances_of(scaled).sum(-1) > 10 * eps(covs) ** 2
    scaled = jnp.where(varied[:, None, None], scaled, 0)
    return jnp.linalg.pinv(scaled, rtol=noise, hermitian=True) * units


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
