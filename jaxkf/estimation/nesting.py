"""A family of models as a special case of a wider one, whose programs many families share.

An AR(2) is an AR(3) whose last coefficient is held at zero. A fit and its forecasts run in the
wider family, and what was held is then cut out of their results.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxkf.kalman.filter import States
from jaxkf.kalman.forecast import Forecast
from jaxkf.kalman.model import Prior, StateSpaceModel


class Nesting(NamedTuple):
    """Where a family lies within a wider one, whose parameters are a dict of free ones."""

    lengths: tuple[tuple[str, int, int], ...] = ()
    """For each vector that was lengthened, its name, its own length and its wider one."""
    states: tuple[int, ...] | None = None
    """The states that are used, or None for all."""

    @property
    def counts(self) -> dict[str, int]:
        return {name: own for name, own, _ in self.lengths}

    def wider_values(self, values: Any) -> Any:
        """The wider parameters that give the same model as these."""
        zeros = {name: np.zeros(wide - own) for name, own, wide in self.lengths if wide > own}
        padded = {name: np.append(values.get(name, []), rest) for name, rest in zeros.items()}
        return values | padded if padded else values

    def values(self, wide: Any) -> Any:
        """The family's own entries of a dict like the wider parameters."""
        if not (counts := self.counts):
            return wide
        kept = {name: a for name, a in wide.items() if counts.get(name) != 0}
        return {name: a[: counts[name]] if name in counts else a for name, a in kept.items()}

    def model(self, wide: StateSpaceModel) -> StateSpaceModel:
        """The family's own model, from a wider one that starts diffuse or stationary."""
        if self.states is None:
            return wide
        model: Any = wide
        own, prior = np.array(self.states), model.P0
        masks = (np.asarray(mask)[own] for mask in (prior.diffuse, prior.stationary))
        return wide.replace(
            A=model.A[np.ix_(own, own)],
            Q=model.Q[np.ix_(own, own)],
            H=model.H[:, own],
            state_offset=None if model.state_offset is None else model.state_offset[own],
            P0=Prior(None, diffuse=next(masks), stationary=next(masks)),
        )

    def forecast(self, wide: Forecast) -> Forecast:
        """The family's own forecast, from the wider one's."""
        if self.states is None:
            return wide
        own = np.array(self.states)
        state = States(wide.state.mean[:, own], wide.state.cov[:, own[:, None], own])
        return Forecast(wide.mean, wide.cov, state, wide.status)


def used_coordinates(params: dict[str, Any], counts: dict[str, Any]) -> Bool[Array, " p"]:
    """Which coordinates of the wider parameters are used. The counts may be traced."""
    sizes = {name: params[name].raw.size for name in sorted(params)}
    return jnp.concatenate([jnp.arange(k) < counts.get(name, k) for name, k in sizes.items()])
