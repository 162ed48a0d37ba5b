"""A fused E-step: two matrix products on the samples' quadratic features.

A log-density is linear in the features [1, x, x x'], and the statistics are weighted sums of the
same features, which all components share. That is several times faster than the generic E-step,
which centres the samples on each component. But the sums cancel when a component is narrow and far
from the centre of the data, so `FusedMixture` then takes the generic E-step.
"""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import tuning
from jaxkf.core.transforms import any_member
from jaxkf.mixture.base import Mixture
from jaxkf.mixture.loop import Expectation
from jaxkf.mixture.samples import Chunk, Samples, reduce_chunks, zeros_like_result
from jaxkf.mixture.scaling import Ridge
from jaxkf.mixture.statistics import Statistics, normalize, outer, reciprocal

# The largest factor by which cancellation may magnify a rounding error, by the dtype's bytes.
_MAGNIFICATION = {4: 1e4, 8: 1e6}


class FusedMixture(Mixture):
    """A structure that has a fused E-step, and falls back on the generic one where that cancels."""

    @abc.abstractmethod
    def _fused_e_step(self, cache: Any, samples: Samples) -> Expectation:
        """The E-step on features that all components share."""

    @abc.abstractmethod
    def _diagonals(self, cache: Any) -> tuple[Array, Array, Array]:
        """The means, and the diagonals of Σ and of Σ⁻¹, each (K, P, D). `cache` may be None."""

    def _e_step(self, cache: Any, samples: Samples, ridge: Ridge) -> Expectation:
        if not tuning.should_fuse_e_step(len(self.weights) * samples.data.X.size):
            return super()._e_step(cache, samples, ridge)
        # `jit` lets the shapes and the branch share one trace.
        fused, generic = jax.jit(lambda: self._fused_e_step(cache, samples)), super()._e_step
        model, fixed_cache, fixed_ridge = lax.stop_gradient((self, cache, ridge))
        skip = model._cancels(fixed_cache)
        result = lax.cond(skip, lambda: zeros_like_result(fused), fused)
        # The statistics must also be accurate for the mixture that they lead to.
        after = model._m_step(lax.stop_gradient(result.statistics), fixed_ridge)
        repeat = skip | after._cancels(None)
        return lax.cond(repeat, lambda: generic(cache, samples, ridge), lambda: result)

    def _cancels(self, cache: Any) -> Array:
        """Whether the features lose too many digits, for this or any other member of a `vmap`."""
        means, variances, precisions = self._diagonals(cache)
        factors = jnp.where(self.weights > 0, ((means**2 + variances) * precisions).sum((1, 2)), 0)
        return any_member(~(factors <= _MAGNIFICATION[means.dtype.itemsize]).all())


def e_step(
    log_peaks: Array, means: Float[Array, "K P D"], whitening: Array, samples: Samples
) -> Expectation:
    """The E-step under the weighted densities exp(log_peaks − |whitening (x − μ)|² / 2)."""
    K, P, D = means.shape
    # With a 1 after each frame's coordinates, the features are the products of pairs (a, b).
    a, b = np.triu_indices(D + 1)
    affine = jnp.concatenate([whitening, -whitening @ means[..., None]], -1)
    halves = jnp.asarray(np.where(a == b, -0.5, -1), means.dtype)
    coefficients = ((affine.mT @ affine)[..., a, b] * halves).reshape(K, -1)
    first, second = (np.add.outer(np.arange(P) * (D + 1), i).ravel() for i in (a, b))

    def measure(chunk: Chunk) -> tuple[Array, Array]:
        x = lax.collapse(jnp.concatenate([chunk.x, jnp.ones_like(chunk.x[:, :1])], 1), 0, 2)
        features = x[first] * x[second]
        h, log_density = normalize(coefficients @ features + log_peaks[:, None])
        return log_density @ chunk.weights, (h * chunk.weights) @ features.T

    log_likelihood, sums = reduce_chunks(measure, samples, coefficients.shape[1] + 2 * K)
    # The sums are put back into symmetric matrices, the second moments of [x, 1].
    position = np.zeros((D + 1, D + 1), int)
    position[a, b] = position[b, a] = np.arange(len(a))
    mass = sums[:, -1]
    raw = (sums * reciprocal(mass)[:, None]).reshape(K, P, -1)[..., position]
    mean = raw[..., :D, D]
    return Expectation(log_likelihood, Statistics(mass, mean, raw[..., :D, :D] - outer(mean, mean)))
