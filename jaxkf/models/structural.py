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
from jaxkf.models.component import Block, Component, check_one_column
from jaxkf.models.statistics import centred, step_variance

_TURN = np.array([[0.0, 1.0], [-1.0, 0.0]])


def _share(z: Array, name: str, share: float) -> Positive:
    check_one_column(z, name)
    return Positive(share * step_variance(z)[0])


class _Level(Component):
    name = "level"
    noise = True

    def parameters(self, z: Array) -> dict[str, Any]:
        return {"variance": _share(z, "local_level", 0.3)}

    def block(self, p: dict[str, Array]) -> Block:
        return Block(A=np.eye(1), Q=p["variance"] * np.eye(1), H=np.eye(1))

    def frequencies(self) -> list[float]:
        return [0]


def local_level() -> Component:
    """A random walk, measured with noise. Parameters: `level.variance`, `noise.variance`."""
    return _Level()


class _Trend(Component):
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

    Parameters: `trend.level_variance`, `trend.slope_variance`, `noise.variance`.
    """
    return _Trend()


class _Seasonal(Component):
    name = "seasonal"
    period: int = eqx.field(static=True)

    def parameters(self, z: Array) -> dict[str, Any]:
        return {"variance": _share(z, "seasonal", 0.02)}

    def block(self, p: dict[str, Array]) -> Block:
        first = np.eye(1, self.period - 1)
        return Block(
            A=np.eye(self.period - 1, k=-1) - first.T, Q=p["variance"] * (first.T @ first), H=first
        )

    def frequencies(self) -> list[float]:
        return [k / self.period for k in range(1, self.period // 2 + 1)]


def seasonal(period: int) -> Component:
    """One effect for each step of a period; their sum is noise. Parameter: `seasonal.variance`."""
    return _Seasonal(check_count(period, "period", 2, limits.STATES))


class _Fourier(Component):
    name = "fourier"
    period: float = eqx.field(static=True)
    harmonics: int = eqx.field(static=True)

    def parameters(self, z: Array) -> dict[str, Any]:
        return {"variance": _share(z, "fourier", 0.002)}

    def block(self, p: dict[str, Array]) -> Block:
        angles = 2 * np.pi * np.arange(1, self.harmonics + 1) / self.period
        # A wave of two steps has no phase, and so only one state.
        k = 2 * self.harmonics - (2 * self.harmonics == self.period)
        A = np.kron(np.diag(np.cos(angles)), np.eye(2)) + np.kron(np.diag(np.sin(angles)), _TURN)
        return Block(A=A[:k, :k], Q=p["variance"] * np.eye(k), H=np.resize([1, 0], (1, k)))

    def frequencies(self) -> list[float]:
        return [k / self.period for k in range(1, self.harmonics + 1)]

    def yielding(self, block: Block, taken: set[float]) -> Block:
        shared = [round(frequency, 12) in taken for frequency in self.frequencies()]
        return block._replace(known=np.repeat(shared, 2)[: len(block.A)])


def fourier(period: float, harmonics: int) -> Component:
    """A season as drifting sine waves; the period need not be whole.

    Parameter: `fourier.variance`, that of each state's step. A harmonic that another term of the
    sum has too starts at zero here, so that the other term shows it.
    """
    if not 2 * check_count(harmonics, "harmonics", most=limits.STATES // 2) <= period < np.inf:
        raise ValueError(f"period must be at least twice harmonics, {harmonics}; got {period}.")
    return _Fourier(float(period), harmonics)


class _Cycle(Component):
    name = "cycle"
    period: Any

    def parameters(self, z: Array) -> dict[str, Any]:
        frequency = _strongest_frequency(z) if self.period is None else 2 * np.pi / self.period
        damping = Bounded(jnp.asarray(0.85, z.dtype), 0, 1 - 1e-6)
        return {
            "frequency": Bounded(frequency, 0, np.pi),
            "damping": damping,
            "variance": _share(z, "cycle", 0.7),
        }

    def block(self, p: dict[str, Array]) -> Block:
        A = p["damping"] * (jnp.cos(p["frequency"]) * np.eye(2) + jnp.sin(p["frequency"]) * _TURN)
        Q = p["variance"] * (1 - p["damping"] ** 2) * np.eye(2)
        return Block(A=A, Q=Q, H=np.eye(1, 2), diffuse=False)


def _strongest_frequency(z: Array) -> Array:
    """The peak of the spectrum, weighted halfway between that of the series and of its steps."""
    steps, angles = centred(jnp.diff(z, axis=1))[..., 0], np.linspace(0, np.pi, 66)[1:-1]
    power = (jnp.abs(jnp.fft.rfft(steps, 2 * z.shape[1])) ** 2).sum(0)
    near = np.exp(-0.5 * ((np.linspace(0, np.pi, len(power)) - angles[:, None]) / 0.08) ** 2)
    weights = near / near.sum(1, keepdims=True) / np.sin(angles / 2)[:, None]
    return jnp.asarray(angles, z.dtype)[jnp.argmax(weights.astype(z.dtype) @ power)]


def cycle(period: float | None = None) -> Component:
    """A damped stochastic cycle, which starts stationary.

    `period`, in steps, is a first guess; by default it comes from the spectrum. Parameters:
    `cycle.frequency` (2π over the period), `cycle.damping`, and `cycle.variance`, which is that
    of the cycle and not of its steps, so that an undamped cycle is an ordinary boundary.
    """
    if period is not None and not period >= 2:
        raise ValueError(f"period must be at least 2; got {period}.")
    return _Cycle(None if period is None else own_array(period, "period"))
