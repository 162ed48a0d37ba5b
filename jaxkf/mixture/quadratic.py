"""An E-step and its sums as two matrix products, on the samples' quadratic features.

A log-density is linear in the features [1, x, x x'], and the moments are their weighted sums.
This is several times faster than centring the samples on each component, but it cancels when
a component is narrow and far from the centre: `reliable` tells.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkf.mixture.moments import Moments, normalize, outer, reciprocal
from jaxkf.mixture.samples import Chunk, Samples, fold

# How many times rounding may be magnified, by size of dtype.
_MAGNIFICATION = {4: 1e4, 8: 1e6}


def reliable(moments: Moments, precisions: Float[Array, "K P D"]) -> Bool[Array, ""]:
    """Whether features resolve these components, given the diagonals of their precisions."""
    squares = moments.mean**2 + moments.cov.diagonal(axis1=-2, axis2=-1)
    magnification = jnp.where(moments.count > 0, (squares * precisions).sum((1, 2)), 0)
    return (magnification <= _MAGNIFICATION[squares.dtype.itemsize]).all()


def expect(
    log_scale: Float[Array, " K"],
    means: Float[Array, "K P D"],
    W: Float[Array, "K P D D"],
    samples: Samples,
) -> tuple[Float[Array, ""], Moments]:
    """The log-likelihood and moments under the densities exp(log_scale − |W (x − μ)|² / 2)."""
    K, P, D = means.shape
    a, b = np.triu_indices(D)
    white = (W * means[..., None, :]).sum(-1)
    linear = (W * white[..., None]).sum(-2)
    quadratic = (W.mT @ W)[..., a, b] * jnp.asarray(np.where(a == b, -0.5, -1), W.dtype)
    theta = jnp.concatenate([linear, quadratic], -1).reshape(K, -1)
    constant = log_scale - 0.5 * (white**2).sum((1, 2))

    def add(carry: tuple[Array, Array, Array], chunk: Chunk) -> tuple[Array, Array, Array]:
        x = chunk.x
        features = jnp.concatenate([x, *(x[:, i : i + 1] * x[:, i:] for i in range(D))], 1)
        features = features.reshape(-1, x.shape[-1])
        h, log_density = normalize(theta @ features + constant[:, None])
        h *= chunk.weights
        return (
            carry[0] + log_density @ chunk.weights,
            carry[1] + h.sum(-1),
            carry[2] + h @ features.T,
        )

    zeros = (jnp.zeros((), W.dtype), jnp.zeros_like(constant), jnp.zeros_like(theta))
    log_likelihood, count, sums = fold(add, zeros, samples, theta.shape[1] + 2 * K)
    raw = (sums * reciprocal(count)[:, None]).reshape(K, P, -1)
    position = np.zeros((D, D), int)
    position[a, b] = position[b, a] = D + np.arange(len(a))
    mean = raw[..., :D]
    return log_likelihood, Moments(count, mean, raw[..., position] - outer(mean, mean))
