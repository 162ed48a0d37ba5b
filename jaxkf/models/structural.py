"""Trends, seasons and cycles (Durbin and Koopman, 2012, chapter 3)."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkf.core import limits
from jaxkf.core.limits import check_count
from jaxkf.data.arrays import own_array
from jaxkf.estimation.parameters import Bounded, Positive
from jaxkf.models.component import Block, Component, Term, check_one_column
from jaxkf.models.statistics import centred, step_variance

_J = np.array([[0.0, 1.0], [-1.0, 0.0]])
"""A rotation by the angle a is cos(a) I + sin(a) J."""


def _share(z: Array, name: str, share: float) -> Positive:
    """A starting variance for the component `name`: this share of the variance of z's steps."""
    check_one_column(z, name)
    return Positive(share * step_variance(z)[0])


class Level(Term):
    name = "level"
    noise = True

    def parameters(self, z: Array) -> dict[str, Any]:
        return {"variance": _share(z, "local_level", 0.3)}

    def block(self, p: dict[str, Array]) -> Block:
        return Block(A=np.eye(1), Q=p["variance"] * np.eye(1), H=np.eye(1))

    def frequencies(self) -> list[float]:
        return [0]


def local_level() -> Component:
    """A level that follows a random walk, measured with noise.

    Returns:
        A component with the parameters `level.variance` and `noise.variance`.

    >>> import jaxkf as kf
    >>> model = kf.models.local_level().model({"level.variance": 4.0, "noise.variance": 9.0})
    >>> print(model.Q, model.R)
    [[4.]] 9.0
    """
    return Level()


class Trend(Term):
    name = "trend"
    noise = True

    def parameters(self, z: Array) -> dict[str, Any]:
        level, slope = (_share(z, "local_linear_trend", share) for share in (0.2, 0.005))
        return {"level_variance": level, "slope_variance": slope}

    def block(self, p: dict[str, Array]) -> Block:
        Q = jnp.diag(jnp.stack([p["level_variance"], p["slope_variance"]]))
        return Block(A=np.tri(2).T, Q=Q, H=np.eye(1, 2))

    def frequencies(self) -> list[float]:
        return [0]


def local_linear_trend() -> Component:
    """A level and its slope, both random walks, measured with noise.

    Returns:
        A component with the parameters `trend.level_variance`, `trend.slope_variance` and
        `noise.variance`.

    >>> import jaxkf as kf
    >>> values = {"trend.level_variance": 4.0, "trend.slope_variance": 0.1, "noise.variance": 9.0}
    >>> print(kf.models.local_linear_trend().model(values).A)
    [[1. 1.]
     [0. 1.]]
    """
    return Trend()


class Seasonal(Term):
    name = "seasonal"
    period: int = eqx.field(static=True)

    def parameters(self, z: Array) -> dict[str, Any]:
        return {"variance": _share(z, "seasonal", 0.02)}

    def block(self, p: dict[str, Array]) -> Block:
        first = np.eye(1, self.period - 1)
        A = np.eye(self.period - 1, k=-1) - first.T
        return Block(A=A, Q=p["variance"] * (first.T @ first), H=first)

    def frequencies(self) -> list[float]:
        return [k / self.period for k in range(1, self.period // 2 + 1)]


def seasonal(period: int) -> Component:
    """A season with one effect for each step of its period. The effects sum to zero, up to noise.

    Args:
        period: the whole number of steps in a period, such as 12 for monthly data.

    Returns:
        A component with `period - 1` states and the parameter `seasonal.variance`.

    >>> import jaxkf as kf
    >>> print(kf.models.seasonal(3).model({"seasonal.variance": 1.0, "noise.variance": 9.0}).A)
    [[-1. -1.]
     [ 1.  0.]]
    """
    return Seasonal(check_count(period, "period", 2, limits.STATES))


class Fourier(Term):
    name = "fourier"
    period: float = eqx.field(static=True)
    harmonics: int = eqx.field(static=True)

    def parameters(self, z: Array) -> dict[str, Any]:
        return {"variance": _share(z, "fourier", 0.002)}

    def block(self, p: dict[str, Array]) -> Block:
        angles = 2 * np.pi * np.arange(1, self.harmonics + 1) / self.period
        # A wave whose period is two steps has no phase, so it needs only one state.
        k = 2 * self.harmonics - (2 * self.harmonics == self.period)
        A = np.kron(np.diag(np.cos(angles)), np.eye(2)) + np.kron(np.diag(np.sin(angles)), _J)
        return Block(A=A[:k, :k], Q=p["variance"] * np.eye(k), H=np.resize([1, 0], (1, k)))

    def frequencies(self) -> list[float]:
        return [k / self.period for k in range(1, self.harmonics + 1)]

    def without_waves(self, block: Block, frequencies: set[float]) -> Block:
        shared = [round(frequency, 12) in frequencies for frequency in self.frequencies()]
        return block._replace(known=np.repeat(shared, 2)[: len(block.A)])


def fourier(period: float, harmonics: int) -> Component:
    """A season as a sum of sine waves whose amplitudes and phases drift.

    If another term of the sum has one of these harmonics too, it starts at zero here, so that
    `components` shows it in the other term.

    Args:
        period: the steps in a period. It need not be whole: a year has 52.1775 weeks.
        harmonics: the number of waves, at most `period / 2`. Each has two states.

    Returns:
        A component with the parameter `fourier.variance`, the variance of each state's step.

    >>> import jaxkf as kf
    >>> season = kf.models.fourier(52.1775, harmonics=3)
    >>> season.model({"fourier.variance": 0.1, "noise.variance": 9.0}).A.shape
    (6, 6)
    """
    if not 2 * check_count(harmonics, "harmonics", most=limits.STATES // 2) <= period < np.inf:
        raise ValueError(f"period must be at least twice harmonics, {harmonics}; got {period}.")
    return Fourier(float(period), harmonics)


class Cycle(Term):
    name = "cycle"
    period: Any

    def parameters(self, z: Array) -> dict[str, Any]:
        frequency = _strongest_frequency(z) if self.period is None else 2 * np.pi / self.period
        damping = Bounded(jnp.asarray(0.85, z.dtype), 0, 1 - 1e-6)
        frequency = Bounded(frequency, 0, np.pi)
        return {"frequency": frequency, "damping": damping, "variance": _share(z, "cycle", 0.7)}

    def block(self, p: dict[str, Array]) -> Block:
        A = p["damping"] * (jnp.cos(p["frequency"]) * np.eye(2) + jnp.sin(p["frequency"]) * _J)
        Q = p["variance"] * (1 - p["damping"] ** 2) * np.eye(2)
        return Block(A=A, Q=Q, H=np.eye(1, 2), diffuse=False)


def _strongest_frequency(z: Array) -> Array:
    """The angle at which a smoothed periodogram peaks.

    A trend dominates the series' own periodogram, and noise that of its steps. So this takes the
    geometric mean of the two.
    """
    steps, angles = centred(jnp.diff(z, axis=1))[..., 0], np.linspace(0, np.pi, 66)[1:-1]
    power = (jnp.abs(jnp.fft.rfft(steps, 2 * z.shape[1])) ** 2).sum(0)
    near = np.exp(-0.5 * ((np.linspace(0, np.pi, len(power)) - angles[:, None]) / 0.08) ** 2)
    weights = near / near.sum(1, keepdims=True) / np.sin(angles / 2)[:, None]
    return jnp.asarray(angles, z.dtype)[jnp.argmax(weights.astype(z.dtype) @ power)]


def cycle(period: float | None = None) -> Component:
    """A damped stochastic cycle, which starts stationary.

    Args:
        period: a first guess of the period, in steps. By default it comes from the spectrum.

    Returns:
        A component with the parameters `cycle.frequency` (2π over the period), `cycle.damping` and
        `cycle.variance`. That is the variance of the cycle and not of its steps, so that an
        undamped cycle is an ordinary boundary.

    >>> import jaxkf as kf
    >>> values = {"cycle.frequency": 0.5, "cycle.damping": 0.9, "cycle.variance": 4.0}
    >>> print(kf.models.cycle().model(values | {"noise.variance": 9.0}).A.round(2))
    [[ 0.79  0.43]
     [-0.43  0.79]]
    """
    if period is not None and not period >= 2:
        raise ValueError(f"period must be at least 2; got {period}.")
    return Cycle(None if period is None else own_array(period, "period"))
