"""What a component is: one term of a sum, ready-made or the user's own."""

import abc
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float

from jaxkf.data.arrays import as_array
from jaxkf.data.labels import entry_names
from jaxkf.data.timeline import Timeline
from jaxkf.estimation.data import Data
from jaxkf.estimation.spec import Future, Spec
from jaxkf.kalman.model import StateSpaceModel

if TYPE_CHECKING:
    from jaxkf.models.sum import Sum


class Block(NamedTuple):
    """A component's k states. Any array may have time as a leading axis."""

    A: Any
    """(k, k)"""
    Q: Any
    """(k, k)"""
    H: Any
    """(m, k)"""
    diffuse: Any = True
    """For all the states or for each, whether it starts diffuse; the others start stationary."""
    state_offset: Any = None
    measurement_offset: Any = None
    known: Any = False
    """Like `diffuse`: the states that start at exactly zero instead."""


class Summable(Spec):
    """A component, or a sum of them."""

    def __add__(self, other: Any) -> "Sum":
        if not isinstance(other, Summable):
            return NotImplemented
        return self._sum().joined(other._sum())

    @abc.abstractmethod
    def _sum(self) -> "Sum": ...

    def model(self, params: dict[str, Any]) -> StateSpaceModel:
        """The model at given values of the parameters, named as in a fit's `params`."""
        self._sum().check_orders({name: entry_names(a) for name, a in params.items()})
        values = {name: as_array(a, name) for name, a in params.items()}
        return self._sum().model_at(values)


class Component(Summable):
    """One term of a sum. Subclass it with a `name`, `parameters` and `block`.

    Settings that fix shapes are static fields; arrays are ordinary ones.
    """

    name: ClassVar[str] = "component"
    noise: ClassVar[bool | None] = None
    """A sum gets measurement noise if a term says True, or if none says False."""

    @abc.abstractmethod
    def parameters(self, z: Float[Array, "B T m"]) -> dict[str, Any]:
        """The starting parameters, for series that have NaN in their gaps. z is traced."""

    @abc.abstractmethod
    def block(self, p: dict[str, Array]) -> Block:
        """The states, at given values of the parameters."""

    def reduced(self, z: np.ndarray) -> tuple[Self, np.ndarray]:
        """For a component alone, a cheaper one and a series with the same likelihood."""
        return self, z

    def other_parameters(self, z: Array) -> list[dict[str, Any]]:
        """Further starts, each of which replaces some of `parameters`."""
        return []

    def lags(self) -> dict[str, np.ndarray]:
        """For each parameter that holds ARMA coefficients, the lag of each one."""
        return {}

    def entry_names(self) -> tuple[Any, ...] | None:
        """The names of the entries of its parameters, such as those of its regressors."""
        return None

    def coefficients(self) -> int:
        """How many of the parameters are coefficients of known series."""
        return 0

    def frequencies(self) -> list[float]:
        """The undamped waves that the diffuse states can hold, in cycles a step; 0 is a level."""
        return []

    def yielding(self, block: Block, taken: set[float]) -> Block | None:
        """The block with no diffuse start for waves that another term has; None if it cannot."""
        return None

    def taking(self, given: dict[str, Any], fitted: Timeline, other: Timeline) -> Self:
        """The component for other data. It takes its own regressors or times out of `given`."""
        return self

    def rows(self, timeline: Timeline, future: Future | None) -> list[Any] | None:
        """For each series, the rows of what the component reads over time, if it reads any."""
        return None

    def with_rows(self, rows: Any) -> Self:
        """The component on these rows. In `parameters` they may have an axis over the series."""
        return self

    def _sum(self) -> "Sum":
        from jaxkf.models.sum import Sum  # A sum is made of components, so it imports this module.

        return Sum((self,), {})

    def start(self, z: Array) -> Any:
        return self._sum().start(z)

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        return self._sum().build(params, inputs)

    def with_params(self, params: Any) -> Spec:
        return self._sum().with_params(params)

    def captured(self, data: Data) -> Spec:
        return self._sum().captured(data)


def check_one_column(z: Array, name: str) -> None:
    """Refuse measurements of several columns."""
    if z.shape[-1] != 1:
        raise ValueError(
            f"{name} is for one column, and z has {z.shape[-1]}. To fit many series, use fit_each."
        )
