"""A family of models as a special case of a wider one, whose programs many families share.

An AR(2) is an AR(3) whose last coefficient is held at zero. A fit searches in the wider family,
and then cuts what was held out of its results.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxkf.kalman.model import Prior, StateSpaceModel


class Nesting(NamedTuple):
    """Where a family lies within a wider one, whose parameters are a dict of free ones."""

    counts: tuple[tuple[str, int], ...] = ()
    """For each vector that was lengthened, its name and how many of its first entries are used."""
    states: tuple[int, ...] | None = None
    """The states that are used, or None for all."""

    def values(self, wide: Any) -> Any:
        """The family's own entries of a dict like the wider parameters."""
        if not (counts := dict(self.counts)):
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


def used_coordinates(params: dict[str, Any], counts: dict[str, Any]) -> Bool[Array, " p"]:
    """Which coordinates of the wider parameters are used. The counts may be traced."""
    sizes = {name: params[name].raw.size for name in sorted(params)}
    return jnp.concatenate([jnp.arange(k) < counts.get(name, k) for name, k in sizes.items()])
