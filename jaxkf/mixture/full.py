"""Components with full covariances, with frames or without: eqs. 49 to 52."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import checks
from jaxkf.core.arrays import as_array, check_count, optional_array
from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.linalg import mm, whiten
from jaxkf.core.precision import as_key, compiled
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure
from jaxkf.core.transforms import any_member
from jaxkf.mixture import partition, quadratic
from jaxkf.mixture.base import Mixture, Ridge, Step, checked_weights, default_reg, with_frame_axis
from jaxkf.mixture.moments import Moments, log_weights, merge, normalize, occupied, weighted
from jaxkf.mixture.samples import Chunk, Samples, fold, survey


class Factored(NamedTuple):
    """Covariances as W with W Σ W' = I, and the pivots whose product is det Σ."""

    W: Float[Array, "K P D D"]
    pivots: Float[Array, "K P D"]

    @staticmethod
    def of(covs: Float[Array, "K P D D"]) -> "Factored":
        lanes = jnp.moveaxis(lax.collapse(covs, 0, 2), 0, -1)
        W, pivots = (jnp.moveaxis(a, -1, 0) for a in whiten(lanes))
        return Factored(W.reshape(covs.shape), pivots.reshape(covs.shape[:-1]))

    def log_scale(self, weights: Float[Array, " K"]) -> Float[Array, " K"]:
        """The logarithm of each weighted density at its mean."""
        pivots = jnp.where(self.pivots > 0, self.pivots, 1)
        return log_weights(weights) - 0.5 * (jnp.log(pivots) + LOG_2PI).sum((1, 2))

    def logits(self, weights: Array, means: Array, x: Float[Array, "P D c"]) -> Float[Array, "K c"]:
        white = mm(self.W[..., None], (x - means[..., None])[..., None, :])
        return self.log_scale(weights)[:, None] - 0.5 * (white**2).sum((1, 2, 3))

    def resolved(self, moments: Moments) -> Array:
        """Whether the quadratic features can be trusted with these components."""
        precisions = jnp.where(self.pivots > 0, (self.W**2).sum(-2), jnp.inf)
        return quadratic.reliable(*lax.stop_gradient((moments, precisions)))


class FullMixture(Mixture):
    """What `GMM` and `TPGMM` share."""

    means: Any
    covs: Any

    _axes: ClassVar[tuple[str, ...]]

    def __init__(self, weights: Any, means: Any, covs: Any) -> None:
        self.weights = as_array(weights, "weights")
        self.means, self.covs = as_array(means, "means"), as_array(covs, "covs")
        if self.weights.ndim == 0 or self.weights.shape[-1] == 0:
            raise ValueError(f"weights must have shape (K,) with K > 0; got {self.weights.shape}.")
        lead, shape = self.weights.shape, self.means.shape
        if shape[: -len(self._axes)] != lead or 0 in shape[len(lead) :]:
            fits = ", ".join([*map(str, lead), *self._axes])
            raise ValueError(f"means must have shape ({fits}), to fit weights; got {shape}.")
        if self.covs.shape != (fit := (*shape, shape[-1])):
            raise ValueError(f"covs must have shape {fit}, to fit means; got {self.covs.shape}.")

    @classmethod
    def init(
        cls,
        X: Any,
        n_components: int,
        *,
        phase: Any = None,
        key: Any = None,
        sample_weights: Any = None,
        throw: bool = True,
    ) -> Self:
        """A start for `em`: the moments of the samples, divided among the components.

        Args:
            X: the samples, (N, D) for a `GMM` and (N, P, D) for a `TPGMM`.
            n_components: K.
            phase: (N,), the time of each sample, to divide into K equal spans. Without it the
                division is by k-means++, with each column in its own standard deviations.
            key: the PRNG key for k-means++; a fixed one by default.
            sample_weights: (N,). A row of weight 0 is ignored, whatever it holds.
            throw: raise `NumericalError` on failure; otherwise the result is NaN.
        """
        X = as_array(X, "X")
        if X.ndim != 1 + len(cls._axes) or 0 in X.shape[1:]:
            raise ValueError(
                f"X must have shape (N, {', '.join(cls._axes)}) for {cls.__name__}; got {X.shape}."
            )
        model, status = _initial(
            X,
            optional_array(sample_weights, "sample_weights"),
            optional_array(phase, "phase"),
            None if key is None else as_key(key),
            cls=cls,
            K=check_count(n_components, "n_components"),
        )
        raise_failure(status, throw)
        return model

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.means.shape[-len(self._axes) :]

    def _as_moments(self) -> Moments:
        means = with_frame_axis(self.means, self.sample_shape)
        return Moments(self.weights, means, self.covs.reshape(*means.shape, -1))

    def _with(self, weights: Array, means: Array, covs: Array) -> Self:
        return type(self)(weights, means.reshape(self.means.shape), covs.reshape(self.covs.shape))

    def _checked(self, definite: bool = True) -> tuple[Self, Status]:
        weights, weights_status = checked_weights(self.weights)
        means, means_status = checks.finite(self.means, "means", rows=True)
        covs, covs_status = checks.covariance(self.covs, "covs", definite=definite)
        status = first_failure(weights_status, means_status, covs_status)
        return self._with(weights, means, covs), status

    def _shifted(self, offset: Float[Array, "P D"]) -> Self:
        return eqx.tree_at(lambda m: m.means, self, self.means + offset.reshape(self.sample_shape))

    def _logits(self, x: Float[Array, "P D c"]) -> Float[Array, "K c"]:
        weights, means, covs = self._as_moments()
        return Factored.of(covs).logits(weights, means, x)

    def _step(self, samples: Samples, ridge: Ridge) -> Step:
        old = self._as_moments()
        factored = Factored.of(old.cov)
        log_likelihood, moments = _expect(old, factored, samples, ridge)
        variances = moments.cov.diagonal(axis1=-2, axis2=-1)
        least = jnp.maximum(default_reg(variances) * variances, ridge.floor)
        full_rank = (Factored.of(lax.stop_gradient(moments.cov)).pivots > least).all((1, 2))
        collapsed = ~(full_rank & occupied(moments.mass))
        singular = ~(factored.pivots > 0).all((1, 2))
        return Step(
            log_likelihood, self._with(*_maximize(moments, old, ridge)), collapsed, singular
        )


def _expect(
    old: Moments, factored: Factored, samples: Samples, ridge: Ridge
) -> tuple[Array, Moments]:
    """The log-likelihood and the weighted moments: by features if they hold, else directly."""
    K, P, D = old.mean.shape
    nothing = (jnp.zeros((), old.mean.dtype), Moments.empty(K, P, D, old.mean))

    def by_features() -> tuple[Array, Moments]:
        return quadratic.expect(factored.log_scale(old.mass), old.mean, factored.W, samples)

    def add(carry: tuple[Array, Moments], chunk: Chunk) -> tuple[Array, Moments]:
        h, log_density = normalize(factored.logits(old.mass, old.mean, chunk.x))
        moments = merge(carry[1], weighted(h * chunk.weights, chunk.x))
        return carry[0] + log_density @ chunk.weights, moments

    hopeless = any_member(~factored.resolved(old))
    found = lax.cond(hopeless, lambda: nothing, by_features)
    new = _maximize(found[1], old, ridge)
    again = hopeless | any_member(~Factored.of(new.cov).resolved(new))
    return lax.cond(again, lambda: fold(add, nothing, samples, 2 * K * P * D), lambda: found)


def _maximize(moments: Moments, old: Moments, ridge: Ridge) -> Moments:
    """Eqs. 50 to 52. A component that has lost all its samples stays where it was."""
    mass, mean, cov = moments
    variances = ridge.apply(cov.diagonal(axis1=-2, axis2=-1))
    cov = jnp.where(np.eye(mean.shape[-1], dtype=bool), variances[..., None], (cov + cov.mT) / 2)
    kept = occupied(mass)[:, None, None]
    total = mass.sum()
    return Moments(
        mass / jnp.where(total > 0, total, 1),
        jnp.where(kept, mean, old.mean),
        jnp.where(kept[..., None], cov, old.cov),
    )


@compiled
def _initial(
    X: Array, weights: Array | None, phase: Array | None, key: Array | None, *, cls: Any, K: int
) -> tuple[Any, Status]:
    samples, found = survey(X[:, None] if X.ndim == 2 else X, weights)
    status, (P, D) = found.status, samples.centre.shape
    if phase is None:
        divide = partition.by_distance(jax.random.key(0) if key is None else key, samples, found, K)
    else:
        divide, phase_status = partition.by_phase(phase, samples, K)
        status = first_failure(status, phase_status)
    empty = Moments.empty(K, P, D, X)
    moments = fold(lambda m, c: merge(m, weighted(divide(c), c.x)), empty, samples, 2 * K * P * D)
    whole = empty._replace(cov=jnp.eye(D, dtype=X.dtype) * found.variances[..., None])
    weights, means, covs = _maximize(moments, whole, Ridge.of(None, found))
    means = (means + samples.centre).reshape(K, *X.shape[1:])
    return nan_unless(status.ok, cls(weights, means, covs.reshape(*means.shape, D))), status
