"""Rough statistics of series (B, T, m) with gaps, for starting values."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core.precision import eps


def mean(z: Float[Array, "B T m"]) -> Float[Array, " m"]:
    """The mean of each column, and 0 for an empty one."""
    return jnp.nan_to_num(jnp.nanmean(z, (0, 1)), posinf=0, neginf=0)


def centred(z: Float[Array, "B T m"]) -> Float[Array, "B T m"]:
    """The series less their mean, with 0 in the gaps."""
    return jnp.where(jnp.isfinite(z), z - mean(z), 0)


def variance(z: Float[Array, "B T m"], otherwise: Array | float = 1.0) -> Float[Array, " m"]:
    """The variance of each column, or `otherwise` where that is not positive."""
    spread = mean((z - mean(z)) ** 2)
    return jnp.where(spread > 0, spread, otherwise)


def step_variance(z: Float[Array, "B T m"]) -> Float[Array, " m"]:
    """The variance of each column's steps: a scale for starting variances that ignores trends.

    Args:
        z: series (B, T, m) with NaN in their gaps, as `Component.parameters` is given them.

    Returns:
        One variance for each column, (m,). If the steps do not vary, it is the variance of the
        series, and failing that 1.

    >>> import numpy as np, jaxkf as kf
    >>> print(kf.models.step_variance(np.array([0.0, 1, 4, 5, 8]).reshape(1, 5, 1)))
    [1.]
    """
    return variance(jnp.diff(z, axis=1), variance(z))


def autocovariances(e: Float[Array, "B T m"], lags: int) -> Float[Array, "{lags}+1 m m"]:
    """The sums of e[t + k] e[t]' for k from 0 to `lags`."""
    later = jnp.pad(e, ((0, 0), (0, lags), (0, 0)))
    later = later[:, jnp.arange(lags + 1)[:, None] + jnp.arange(e.shape[1])]
    return jnp.einsum("bkti,btj->kij", later, e)


def spectral_peaks(e: Float[Array, "B T 1"]) -> Float[Array, " 3"]:
    """Three frequencies of the periodogram, in radians a step.

    They are its highest point, and the two peaks that stand out most above their surroundings.
    """
    bands, per_band = 128, -(-e.shape[1] // 128)
    power = (jnp.abs(jnp.fft.rfft(e[..., 0], 2 * bands * per_band)) ** 2).sum(0)
    power = power[:-1].reshape(bands, per_band).mean(1)[1:]
    angles = np.pi * (np.arange(1, bands) + 0.5 - 0.5 / per_band) / bands
    near = np.exp(-0.5 * ((angles - angles[:, None]) / 0.35) ** 2)
    logarithm = jnp.log(jnp.maximum(power, eps(e) * power.max()))
    excess = logarithm - jnp.asarray(near / near.sum(1, keepdims=True), e.dtype) @ logarithm
    angles = jnp.asarray(angles, e.dtype)
    elsewhere = jnp.abs(angles - angles[excess.argmax()]) > 0.25
    second = jnp.where(elsewhere, excess, -jnp.inf).argmax()
    return angles[jnp.stack([power.argmax(), excess.argmax(), second])]
