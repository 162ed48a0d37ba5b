"""Motion whose highest derivative is a Wiener process, measured at any times."""

import dataclasses
import math
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkf.core.arrays import as_array, check_count, namespace, require
from jaxkf.core.tables import seconds
from jaxkf.estimation.parameters import Positive
from jaxkf.models.component import Block, Component
from jaxkf.models.statistics import step_variance


class _Kinematic(Component):
    name = "motion"
    noise = True
    derivatives: int = eqx.field(static=True)
    dim: int | None = eqx.field(static=True)
    from_index: bool = eqx.field(static=True)
    dt: Any = None
    """The step to each row, taken before any cast so that a late clock keeps its digits."""
    last: Any = None

    def at(self, times: Any, append: bool = False) -> Self:
        times = as_array(seconds(times), "times")
        if times.ndim != 1 or times.size == 0:
            raise ValueError(f"times must have shape (T,); got {times.shape}.")
        xp = namespace(times)
        dt = xp.diff(times, prepend=self.last if append else times[0])
        require(
            dt >= 0, f"times must be finite and sorted{', and follow those of the fit' * append}."
        )
        return dataclasses.replace(
            self, dt=xp.concatenate([self.dt, dt]) if append else dt, last=times[-1]
        )

    def _even(self) -> bool:
        return isinstance(self.dt, np.ndarray) and np.allclose(self.dt[1:], self.dt[-1], 1e-6, 0)

    def on_index(self, index: Any) -> Self:
        timed = getattr(getattr(index, "dtype", None), "kind", "O") in "iufmM"
        return self.at(index) if self.from_index and timed else self

    def reading(self, given: dict[str, Any], rows: int, append: bool) -> Self:
        if "times" not in given and append and self._even():
            return self.at(self.last + self.dt[-1] * np.arange(1, rows + 1), append)
        if "times" not in given:
            if self.dt is not None and (append or not self.from_index):
                raise ValueError(f"This model needs times=, one for each of {rows} rows.")
            return dataclasses.replace(self, dt=None, last=None)
        times = given.pop("times")
        if np.shape(times) != (rows,) or append and self.dt is None:
            raise ValueError(f"times must have shape {(rows,)}, and needs a fit that had times.")
        return dataclasses.replace(self, from_index=False).at(times, append)

    def parameters(self, z: Array) -> dict[str, Any]:
        if self.dim not in (None, z.shape[2]):
            raise ValueError(f"z must have {self.dim} columns, the positions; got {z.shape[2]}.")
        if self.dt is not None and len(self.dt) != z.shape[1]:
            raise ValueError(f"times must have {z.shape[1]} entries, as z has; got {len(self.dt)}.")
        step = 1 if self.dt is None else self.dt.mean()
        rough = step_variance(jnp.diff(z, self.derivatives, axis=1))
        return {"spectral_density": Positive(0.02 * rough / step ** (2 * self.derivatives + 1))}

    def block(self, p: dict[str, Array]) -> Block:
        q, k = p["spectral_density"], self.derivatives
        dt = jnp.asarray(1 if self.dt is None else self.dt, q.dtype)[..., None, None]
        (i, j), factorial = np.indices((k + 1, k + 1)), np.vectorize(math.factorial)
        ahead, power = np.maximum(j - i, 0), 2 * k + 1 - i - j
        A = dt**ahead * ((j >= i) / factorial(ahead)).astype(q.dtype)
        Q = dt**power / (power * factorial(k - i) * factorial(k - j)).astype(q.dtype)
        identity = np.eye(len(q), dtype=q.dtype)
        return Block(
            jnp.kron(A, identity), jnp.kron(Q, jnp.diag(q)), np.eye(len(q), (k + 1) * len(q))
        )


def _kinematic(derivatives: int, dim: int | None, times: Any) -> Component:
    component = _Kinematic(
        derivatives, None if dim is None else check_count(dim, "dim"), times is None
    )
    return component if times is None else component.at(times)


def constant_velocity(dim: int | None = None, times: Any = None) -> Component:
    """Positions measured with noise, whose acceleration is white noise.

    The states are the positions, then the velocities. Parameters, one for each axis:
    `motion.spectral_density` and `noise.variance`.

    Args:
        dim: the number of columns of z, if you want it checked.
        times: (T,), numbers or dates, which count in seconds. By default they are z's pandas
            index, or else one apart.
    """
    return _kinematic(1, dim, times)


def constant_acceleration(dim: int | None = None, times: Any = None) -> Component:
    """As `constant_velocity`, with the accelerations as further states and white noise for jerk."""
    return _kinematic(2, dim, times)
