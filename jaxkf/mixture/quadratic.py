"""An E-step and its sums as two matrix products, on the samples' quadratic features.

A log-density is linear in the features [1, x, x x'], and the moments are their weighted sums.
This is several times faster than centring the samples on each component, but it cancels when
a component is narrow and far from the centre: `reliable` tells.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkf.core.transforms import any_member
from jaxkf.mixture.moments import Expectation, Moments, normalize, outer, reciprocal
from jaxkf.mixture.samples import Chunk, Samples, fold

# How many times rounding may be magnified, by size of dtype.
_MAGNIFICATION = {4: 1e4, 8: 1e6}


def reliable(weights: Array, means: Array, variances: Array, precisions: Array) -> Bool[Array, ""]:
    """Whether features resolve these components, given (K, P, D) diagonals for each."""
    magnification = jnp.where(weights > 0, ((means**2 + variances) * precisions).sum((1, 2)), 0)
    return (magnification <= _MAGNIFICATION[means.dtype.itemsize]).all()


def attempt(
    by_features: Callable[[], Expectation],
    directly: Callable[[], Expectation],
    nothing: Expectation,
    before: Bool[Array, ""],
    after: Callable[[Moments], Bool[Array, ""]],
) -> Expectation:
    """Use features if they are reliable both before and after the step."""
    hopeless = any_member(~before)
    found = lax.cond(hopeless, lambda: nothing, by_features)
    again = hopeless | any_member(~after(lax.stop_gradient(found.moments)))
    return lax.cond(again, directly, lambda: found)


def expect(
    log_scale: Float[Array, " K"],
    means: Float[Array, "K P D"],
    W: Float[Array, "K P D D"],
    samples: Samples,
) -> Expectation:
    """The E-step under the densities exp(log_scale − |W (x − μ)|² / 2)."""
    K, P, D = means.shape
    # With a 1 after each frame's coordinates, the features are the products of pairs.
    a, b = np.triu_indices(D + 1)
    white = jnp.concatenate([W, -W @ means[..., None]], -1)
    halves = jnp.asarray(np.where(a == b, -0.5, -1), W.dtype)
    theta = ((white.mT @ white)[..., a, b] * halves).reshape(K, -1)
    first, second = (np.add.outer(np.arange(P) * (D + 1), i).ravel() for i in (a, b))

    def measure(chunk: Chunk) -> tuple[Array, Array]:
        x = lax.collapse(jnp.concatenate([chunk.x, jnp.ones_like(chunk.x[:, :1])], 1), 0, 2)
        features = x[first] * x[second]
        h, log_density = normalize(theta @ features + log_scale[:, None])
        return log_density @ chunk.weights, (h * chunk.weights) @ features.T

    log_likelihood, sums = fold(measure, samples, theta.shape[1] + 2 * K)
    position = np.zeros((D + 1, D + 1), int)
    position[a, b] = position[b, a] = np.arange(len(a))
    mass = sums[:, -1]
    raw = (sums * reciprocal(mass)[:, None]).reshape(K, P, -1)[..., position]
    mean = raw[..., :D, D]
    return Expectation(log_likelihood, Moments(mass, mean, raw[..., :D, :D] - outer(mean, mean)))
