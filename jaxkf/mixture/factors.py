"""Components with covariances Λ Λ' + Ψ: TP-MFA (eqs. 53 to 63) and TP-MPPCA (64 to 68).

Nothing here forms a D × D matrix, but for `covs` and `adapt`. Of the samples' covariance S, the
M-step needs only S B' and the diagonal, which `Moments.cov` holds side by side.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import checks
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, together
from jaxkf.mixture import quadratic
from jaxkf.mixture.base import for_each_sample
from jaxkf.mixture.full import Factored, as_diagonal
from jaxkf.mixture.gmm import Framed
from jaxkf.mixture.low_rank import Woodbury, principal_loadings, projected, projected_product
from jaxkf.mixture.moments import (
    Expectation,
    Moments,
    Product,
    combine,
    mixing_weights,
    normalize,
    unless_empty,
)
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Chunk, Samples, fold
from jaxkf.mixture.shapes import as_weights, checked_weights, shaped
from jaxkf.mixture.survey import Ridge


class FactorMixture(Framed):
    """What `TPMFA` and `TPMPPCA` share."""

    means: Any
    loadings: Any
    noise: Any

    _needs = "n_factors"

    def __init__(self, weights: Any, means: Any, loadings: Any, noise: Any) -> None:
        self.weights = as_weights(weights)
        self.means = shaped(means, "means", (*self.weights.shape, "P", "D"), "weights")
        shape = self.means.shape
        self.loadings = shaped(loadings, "loadings", (*shape, "d"), "means")
        self.noise = shaped(noise, "noise", shape[:-1] if self._isotropic else shape, "means")

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.means.shape[-2:]

    @property
    def n_factors(self) -> int:
        return self.loadings.shape[-1]

    @property
    def covs(self) -> Float[Array, "K P D D"]:
        """Λ Λ' + Ψ (54)."""
        return _covs(self)

    def factors(self, X: Any, *, throw: bool = True) -> Gaussian:
        """The factors given each sample (56), for every component and frame.

        For X of shape (N, P, D), the mean is (N, K, P, d) and the covariance (N, K, P, d, d).
        """
        return for_each_sample(self, _posterior, X, None, throw)

    def _count(self, D: int) -> int:
        # Turning the factors changes nothing.
        d = min(self.n_factors, D)
        count = D * d - d * (d - 1) // 2 + (1 if self._isotropic else D)
        return D + min(count, D * (D + 1) // 2)

    @property
    def _psi(self) -> Float[Array, "K P D"]:
        noise = self.noise[..., None] if self._isotropic else self.noise
        return jnp.broadcast_to(noise, self.means.shape)

    @classmethod
    def _pooled(cls, variances: Float[Array, "K P D"]) -> Float[Array, "K P D"]:
        """With one variance for all columns, (60) and (61) are (64) and (68)."""
        pooled = variances.mean(-1, keepdims=True) if cls._isotropic else variances
        return jnp.broadcast_to(pooled, variances.shape)

    @classmethod
    def _of(cls, weights: Array, means: Array, loadings: Array, psi: Array) -> Self:
        return cls(weights, means, loadings, psi[..., 0] if cls._isotropic else psi)

    def _woodbury(self) -> Woodbury:
        return Woodbury.of(self.weights, self.means, self.loadings, self._psi)

    def _in_full(self) -> tuple[Array, Array]:
        return self.means, self.loadings @ self.loadings.mT + as_diagonal(self._psi)

    def _checked(self, definite: bool = True) -> tuple[Self, Status]:
        arrays, status = together(
            checked_weights(self.weights),
            checks.finite(self.means, "means", rows=True),
            checks.finite(self.loadings, "loadings", rows=True),
            checks.positive(self.noise, "noise"),
        )
        return type(self)(*arrays), status

    def _shifted(self, offset: Float[Array, "P D"]) -> Self:
        return eqx.tree_at(lambda m: m.means, self, self.means + offset)

    def _logits(self) -> Callable[[Array], Array]:
        return self._woodbury().logits

    def _draw(self, key: Array, chosen: Array, features: Array | None) -> Array:
        """Eq. 53."""
        P, D = self.sample_shape
        noise = jax.random.normal(key, (len(chosen), P, D + self.n_factors), self.means.dtype)
        explained = (self.loadings[chosen] * noise[..., None, D:]).sum(-1)
        return self.means[chosen] + explained + jnp.sqrt(self._psi)[chosen] * noise[..., :D]

    @classmethod
    def _first(cls, divide: Partition, samples: Samples, ridge: Ridge, n_factors: int) -> Self:
        if n_factors > (D := samples.centre.shape[-1]):
            raise ValueError(f"n_factors must be at most D = {D}; got {n_factors}.")

        def scales(moments: Moments) -> Array:
            variances = ridge.apply(cls._pooled(moments.cov[..., -1]))
            return unless_empty(moments.mass, variances, ridge.variances)

        moments, loadings = principal_loadings(divide, samples, n_factors, scales)
        # What the loadings leave, spread over the dimensions that they do not take.
        left = (scales(moments) - cls._pooled((loadings**2).sum(-1))) * D / max(D - n_factors, 1)
        psi = jnp.maximum(jnp.maximum(left, 1e-3 * scales(moments)), ridge.floor)
        return cls._of(mixing_weights(moments.mass), moments.mean, loadings, psi)

    def _product(self) -> Product:
        return projected_product(self._woodbury().B)

    def _expect(self, samples: Samples, ridge: Ridge) -> tuple[Expectation, Array]:
        woodbury = self._woodbury()

        def measure(chunk: Chunk) -> Expectation:
            h, log_density = normalize(woodbury.logits(chunk.x))
            moments = projected(h * chunk.weights, chunk.x, woodbury.B)
            return Expectation(log_density @ chunk.weights, moments)

        still, still_ridge = lax.stop_gradient((self, ridge))
        merge = functools.partial(combine, product=projected_product(woodbury.B))
        shapes = (), self.weights.shape, self.means.shape, (*self.means.shape, self.n_factors + 1)
        zero, *moments = (jnp.zeros(shape, self.means.dtype) for shape in shapes)
        found = quadratic.attempt(
            functools.partial(woodbury.expect, samples),
            functools.partial(fold, measure, samples, 2 * self.means.size, merge),
            Expectation(zero, Moments(*moments)),
            still._resolved(),
            lambda moments: still._maximize(moments, still_ridge)._resolved(),
        )
        return found, ~(self._psi > 0).all((1, 2))

    def _resolved(self) -> Array:
        variances = (self.loadings**2).sum(-1) + self._psi
        precisions = 1 / jnp.maximum(self._psi, 0)
        return quadratic.reliable(self.weights, self.means, variances, precisions)

    def _regressed(self, moments: Moments) -> tuple[Array, Array, Array]:
        """Λ (60), Ψ (61), and the diagonal of S."""
        woodbury, SB, S = self._woodbury(), moments.cov[..., :-1], moments.cov[..., -1]
        # The factors' covariance given a sample is I − B Λ.
        W = Factored.of(woodbury.cov + woodbury.B @ SB).W
        half = SB @ W.mT
        return half @ W, self._pooled(S - (half**2).sum(-1)), self._pooled(S)

    def _maximize(self, moments: Moments, ridge: Ridge) -> Self:
        loadings, psi, S = self._regressed(moments)
        psi = jnp.maximum(psi, 0) + (ridge.apply(S) - S)
        psi = jnp.maximum(psi, ridge.floor)
        new, old = (moments.mean, loadings, psi), (self.means, self.loadings, self._psi)
        arrays = map(functools.partial(unless_empty, moments.mass), new, old)
        return self._of(mixing_weights(moments.mass), *arrays)

    def _spread(self, moments: Moments, ridge: Ridge) -> Array:
        _, psi, S = self._regressed(moments)
        # Noise that only the ridge holds up settles at a few times the ridge.
        return (psi > 4 * ridge.least(S)).all((1, 2))


class TPMFA(FactorMixture):
    """A mixture of factor analysers seen from P frames, for many dimensions and few samples.

    `weights` is (K,), `means` (K, P, D), `loadings` (K, P, D, d), and `noise` (K, P, D) holds
    the variances that the d factors leave.

    >>> import numpy as np, jaxkf as kf
    >>> X = np.random.default_rng(0).normal(size=(200, 1, 30))
    >>> kf.TPMFA.init(X, n_components=2, n_factors=3).loadings.shape
    (2, 1, 30, 3)
    """


class TPMPPCA(FactorMixture):
    """A `TPMFA` whose `noise` (K, P) is the same in every column. The columns must share units."""

    _isotropic = True


@compiled
def _covs(model: FactorMixture) -> Array:
    return model._in_full()[1]


def _posterior(model: FactorMixture) -> Callable[[Array], Gaussian]:
    woodbury = model._woodbury()

    def posterior(x: Float[Array, "P D c"]) -> Gaussian:
        mean = jnp.moveaxis(woodbury.B @ (x - model.means[..., None]), -1, 0)
        return Gaussian(mean, jnp.broadcast_to(woodbury.cov, (len(mean), *woodbury.cov.shape)))

    return posterior
