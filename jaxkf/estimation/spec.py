"""The protocol through which `fit` knows a model.

`adapters.py` implements it for a function and for a model's own arrays, and `models/sum.py` for
sums of components.
"""

import abc
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxkf.core.printing import Record
from jaxkf.core.status import Status, first_failure
from jaxkf.data.timeline import Timeline
from jaxkf.estimation.data import FitData
from jaxkf.estimation.nesting import Nesting
from jaxkf.kalman.arma import Chandrasekhar
from jaxkf.kalman.model import StateSpaceModel


class Future(NamedTuple):
    """The steps of a forecast."""

    timeline: Timeline
    given: dict[str, Any]
    """The user's `regressors` and `times`. Each component removes what it uses."""


class Part(NamedTuple):
    """One component's share of the measurement's mean: H x[states] + offset."""

    states: slice
    H: Float[Array, "*T m k"]
    offset: Float[Array, "*T m"]


class Spec(Record):
    """A family of state-space models.

    A spec must give `initial_params` and `build`. Every other method is an optional hook, whose
    default suits a model that needs nothing but its parameters.

    A spec is a pytree that is passed to compiled programs. `freeze`, `for_new_data`, `align`,
    `simplify`, `recursion` and `widen` run in Python before that. The methods that take a JAX array
    are traced.
    """

    @abc.abstractmethod
    def initial_params(self, z: Float[Array, "B T m"]) -> Any:
        """A tree of `Parameter`s at which the search starts. z has NaN in its gaps."""

    @abc.abstractmethod
    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        """The model for one series, given the values of that tree, and its inputs or None."""

    # Hooks for the search

    def other_starts(self, z: Float[Array, "B T m"]) -> list[Any]:
        """More trees like `initial_params`, for a likelihood that often has several maxima."""
        return []

    def check_data(self, z: Float[Array, "B T m"]) -> Status:
        """A failure if this family cannot be fitted to the measurements."""
        return first_failure()

    def simplify(self, z: Float[np.ndarray, "B T m"]) -> tuple["Spec", Any]:
        """A cheaper spec and series with the same parameters and likelihood, or else `self, z`."""
        return self, z

    def recursion(self, z: Float[np.ndarray, "B T m"]) -> Chandrasekhar | None:
        """A cheaper way than the filter to run all of its models on these series, if it has one."""
        return None

    def widen(self) -> tuple["Spec", Nesting] | None:
        """A wider family that holds this one and many like it, with the same starts; or None."""
        return None

    def takes_any_length(self) -> bool:
        """Whether missing rows may follow the series: the model is constant, and not explosive."""
        return False

    def freeze(self, data: FitData) -> "Spec":
        """Replace the user's code by a `Snapshot`, which ignores later changes to variables."""
        return self

    # Hooks for the result

    def parts(self, params: Any) -> dict[str, Part]:
        """The named parts of the measurement's mean, for `FitResult.components`."""
        raise ValueError("Only a sum of kf.models has components. Use kf.kalman_smoother instead.")

    def may_be_collinear(self) -> bool:
        """Whether `fit` should compute the Hessian at once, to warn of collinear regressors."""
        return False

    def count_arma_terms(self, lags: int) -> int:
        """The estimated AR and MA coefficients up to this lag, for the Ljung-Box test."""
        return 0

    # Hooks for a model that holds regressors or times

    def for_new_data(self, given: dict[str, Any], fitted: Timeline, new: Timeline) -> "Spec":
        """Swap in the regressors or times that were given to `FitResult.apply`."""
        refuse_unused(given)
        return self

    def align(self, timeline: Timeline, future: Future | None = None) -> tuple["Spec", Any]:
        """Cut the regressors and times to the rows of the series, followed by those of a forecast.

        Returns:
            The spec, and None. If the rows differ between the series, they are left out of the spec
            and returned in place of None, as inputs with a leading axis over the series.
        """
        refuse_unused({} if future is None else future.given)
        return self, None

    def bind(self, inputs: Any) -> "Spec":
        """Put the rows that `align` returned as inputs back into the spec."""
        return self


class ConvertsToSpec(Record):
    """An object that `fit` takes in place of a `Spec`, as it does the components of `kf.models`."""

    @abc.abstractmethod
    def _to_spec(self, params: Any) -> Spec:
        """The spec, given the `params=` of `fit`, which may be None."""


def refuse_unused(given: dict[str, Any]) -> None:
    """Raise if the user gave regressors or times that no component has used."""
    if unused := [name for name, rest in given.items() if getattr(rest, "optional", 0) is not True]:
        raise ValueError(f"This model has no use for these {' or '.join(unused)}.")
