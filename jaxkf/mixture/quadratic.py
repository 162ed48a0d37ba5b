"""A fused E-step: two matrix products on the samples' quadratic features.

A log-density is linear in the features [1, x, x x'], and the statistics are weighted sums of the
same features, which all components share. That is several times faster than the generic E-step,
which centres the samples on each component. But the sums cancel when a component is narrow and far
from the centre of the data, so `with_fallback` then takes the generic E-step.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkf.core.transforms import any_member
from jaxkf.mixture.loop import Expectation
from jaxkf.mixture.samples import Chunk, Samples, reduce_chunks, zeros_like_result
from jaxkf.mixture.statistics import Statistics, normalize, outer, reciprocal

# The largest factor by which cancellation may magnify a rounding error, by the dtype's bytes.
_MAGNIFICATION = {4: 1e4, 8: 1e6}


def is_accurate(weights: Array, means: Array, variances: Array, precisions: Array) -> Array:
    """Whether the features are accurate for components with these (K, P, D) means and diagonals."""
    magnification = jnp.where(weights > 0, ((means**2 + variances) * precisions).sum((1, 2)), 0)
    return (magnification <= _MAGNIFICATION[means.dtype.itemsize]).all()


def with_fallback(
    fused: Callable[[], Expectation],
    generic: Callable[[], Expectation],
    accurate_before: Bool[Array, ""],
    accurate_after: Callable[[Statistics], Bool[Array, ""]],
) -> Expectation:
    """The fused E-step if it is accurate for the model and for the next; else the generic one."""
    # `jit` lets the shapes and the branch share one trace.
    fused, skip = jax.jit(fused), any_member(~accurate_before)
    result = lax.cond(skip, lambda: zeros_like_result(fused), fused)
    repeat = skip | any_member(~accurate_after(lax.stop_gradient(result.statistics)))
    return lax.cond(repeat, generic, lambda: result)


def e_step(
    log_peaks: Float[Array, " K"],
    means: Float[Array, "K P D"],
    whitening: Float[Array, "K P D D"],
    samples: Samples,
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
