"""Components: the terms of a sum such as `local_level() + seasonal(12)`."""

import abc
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float

from jaxkf.data.timeline import Timeline
from jaxkf.estimation.spec import ConvertsToSpec, Future, Spec
from jaxkf.kalman.model import StateSpaceModel

if TYPE_CHECKING:
    from jaxkf.models.sum import Sum

from jaxkf.estimation.nesting import Nesting
from jaxkf.kalman.arma import Chandrasekhar


class Block(NamedTuple):
    """The k states that one component adds to a model, with their transition and measurement.

    Any of its arrays may have time as a leading axis.

    >>> import numpy as np, jaxkf as kf
    >>> random_walk = kf.models.Block(A=np.eye(1), Q=4 * np.eye(1), H=np.eye(1))
    """

    A: Any
    """The transition, (k, k)."""
    Q: Any
    """The covariance of the states' noise, (k, k)."""
    H: Any
    """The map from the states to the m measured columns, (m, k)."""
    diffuse: Any = True
    """Whether the states start diffuse, as one boolean or (k,). The others start stationary."""
    state_offset: Any = None
    """A constant (k,) that is added to the states at each step."""
    measurement_offset: Any = None
    """A constant (m,) that is added to the measurements."""
    known: Any = False
    """Whether the states start at exactly zero, as one boolean or (k,). It overrides `diffuse`."""


class Summable(ConvertsToSpec):
    """What a component and a sum of components have in common."""

    @abc.abstractmethod
    def _sum(self) -> "Sum":
        """This object as a sum, which does all the work."""

    def _to_spec(self, params: Any) -> Spec:
        return self._sum() if params is None else self.with_params(params)

    def __add__(self, other: Any) -> "Sum":
        return self._sum().join(other._sum()) if isinstance(other, Summable) else NotImplemented

    def model(self, params: dict[str, Any]) -> StateSpaceModel:
        """Build the model at given values of the parameters, for instance to simulate from it.

        Args:
            params: the value of every parameter, named as in the `params` of a fit.

        Returns:
            The `StateSpaceModel`, with the states of the components stacked in their order.
        """
        return self._sum().model_at(params)

    def with_params(self, params: dict[str, Any]) -> "Sum":
        """Fix some parameters, or choose their starting values.

        Args:
            params: a parameter for each name, such as `{"noise.variance": kf.Fixed(0.0)}`.

        Returns:
            The same model with these choices, which stay with their terms in a larger sum.
        """
        return self._sum().override(params)


class Component(Summable):
    """One term of a sum of models. To write your own, give it a `name`, `parameters` and `block`.

    It is an equinox module: settings that fix shapes are static fields, and arrays ordinary ones.

    >>> import numpy as np, jaxkf as kf
    >>> class Decay(kf.models.Component):
    ...     name = "decay"
    ...
    ...     def parameters(self, z):
    ...         return {"rate": kf.Bounded(0.5, 0, 1)}
    ...
    ...     def block(self, p):
    ...         one = np.eye(1)
    ...         return kf.models.Block(A=p["rate"] * one, Q=one, H=one, diffuse=False)
    >>> print(Decay().model({"decay.rate": 0.9, "noise.variance": 1.0}).A)
    [[0.9]]
    """

    name: ClassVar[str] = "component"
    """The prefix of its parameters' names, and its key in `FitResult.components`."""
    noise: ClassVar[bool | None] = None
    """A sum gets measurement noise if a term says True, or if none says False."""

    @abc.abstractmethod
    def parameters(self, z: Float[Array, "B T m"]) -> dict[str, Any]:
        """Choose the parameters and their starting values.

        Args:
            z: the series to be fitted, (B, T, m), with NaN in their gaps. It is a traced array.

        Returns:
            For each name a `kf.Positive`, `kf.Bounded` or the like, or an unconstrained array.
        """

    @abc.abstractmethod
    def block(self, p: dict[str, Array]) -> Block:
        """Build this component's part of the model.

        Args:
            p: the value of each parameter, under the names that `parameters` gave.

        Returns:
            The `Block` of its states.
        """

    def _sum(self) -> "Sum":
        from jaxkf.models.sum import Sum  # A sum is made of components, so it imports this module.

        return Sum((self,), {})


class Term(Component):
    """The base of jaxkf's own components. It adds the optional hooks that a `Sum` calls.

    A user's component has only `parameters` and `block`, and gets these defaults when it is frozen.
    """

    def other_starts(self, z: Float[Array, "B T m"]) -> list[dict[str, Any]]:
        """More starting points, each of which replaces some of `parameters`."""
        return []

    def simplify(self, z: Float[np.ndarray, "B T m"]) -> tuple[Self, np.ndarray]:
        """If no other term has states: a cheaper component and series with the same likelihood.

        The series must be a linear function of z, as it is applied to any regressors too.
        """
        return self, z

    def recursion(self, z: Float[np.ndarray, "B T m"]) -> Chandrasekhar | None:
        """If no other term has states: what `Spec.recursion` should give."""
        return None

    def widen(self) -> tuple["Term", Nesting] | None:
        """If it is fitted alone: what `Spec.widen` should give, by its own parameters' names."""
        return None

    def plain_regressors(self) -> Any:
        """The array (T, k), if all that the term does is to add it times its coefficients."""
        return None

    def arma_lags(self) -> dict[str, np.ndarray]:
        """For each parameter that holds AR or MA coefficients, the lag of each one."""
        return {}

    def regressor_names(self) -> tuple[Any, ...] | None:
        """The names of its regressors, which are also those of its parameters' entries."""
        return None

    def count_regressors(self) -> int:
        """How many of its parameters multiply a known series, such as a constant."""
        return 0

    def frequencies(self) -> list[float]:
        """The undamped waves that its diffuse states can hold, in cycles a step; 0 is a level."""
        return []

    def without_waves(self, block: Block, frequencies: set[float]) -> Block | None:
        """Start these waves at zero, since another term holds them. None if that is impossible."""
        return None

    def for_new_data(self, given: dict[str, Any], fitted: Timeline, new: Timeline) -> Self:
        """The component for `FitResult.apply`. It removes its regressors or times from `given`."""
        return self

    def rows(self, timeline: Timeline, future: Future | None) -> list[Any] | None:
        """For each series, the rows of the regressors or time steps that it reads; or None."""
        return None

    def with_rows(self, rows: Any) -> Self:
        """The component on these rows. In `parameters` they may have an axis over the series."""
        return self


def check_one_column(z: Array, name: str) -> None:
    """Raise if the measurements have several columns."""
    if z.shape[-1] != 1:
        raise ValueError(
            f"{name} is for one column, and z has {z.shape[-1]}. To fit many series, use fit_each."
        )
