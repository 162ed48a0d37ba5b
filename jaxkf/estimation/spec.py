"""What is to be fitted: starting parameters, and a way to build a model from their values."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core.ownership import owned
from jaxkf.core.precision import working_precision
from jaxkf.core.printing import Record
from jaxkf.core.snapshot import Snapshot
from jaxkf.core.status import Status, first_failure
from jaxkf.data.arrays import as_array
from jaxkf.data.timeline import Timeline
from jaxkf.estimation.coordinates import as_parameters, shapes_of_values
from jaxkf.estimation.data import Data
from jaxkf.estimation.parameters import Covariance, Free, Loading, Positive, with_fixed_as_leaves
from jaxkf.kalman.model import (
    ARRAYS,
    COVARIANCES,
    Diagonal,
    Prior,
    StateSpaceModel,
    prior_of,
    sizes,
)


class Spec(Record):
    """A family of state-space models."""

    @abc.abstractmethod
    def start(self, z: Float[Array, "B T m"]) -> Any:
        """A tree of parameters to start from."""

    @abc.abstractmethod
    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        """The model for the values of the parameters, and for one series' inputs if it has any."""

    def other_starts(self, z: Float[Array, "B T m"]) -> list[Any]:
        """More trees like that of `start`, for a likelihood that often has several maxima."""
        return []

    def check(self, z: Float[Array, "B T m"]) -> Status:
        """Whether this family can be fitted to the measurements."""
        return first_failure()

    def simplified(self, z: np.ndarray) -> tuple["Spec", Any]:
        """A cheaper family and series (..., T, m) with the same parameters and likelihood."""
        return self, z

    def parts(self, params: Any) -> dict[str, "Part"]:
        """The terms of the measurement's mean that have names."""
        raise ValueError("Only a sum of kf.models has components. Use kf.kalman_smoother instead.")

    def with_params(self, params: Any) -> "Spec":
        """The family with some of its starting parameters replaced."""
        raise ValueError(f"A {type(self).__name__} takes no params=.")

    def may_be_collinear(self) -> bool:
        """Whether several parameters together could have the effect of another term."""
        return False

    def lagged_terms(self, lags: int) -> int:
        """How many estimated coefficients fit the autocorrelations of a column up to this lag."""
        return 0

    def captured(self, data: Data) -> "Spec":
        """The family with a snapshot in place of any code of the user's."""
        return self

    def reading(self, given: dict[str, Any], fitted: Timeline, other: Timeline) -> "Spec":
        """The family with other regressors or times in place of those that it was fitted with."""
        refuse_unused(given)
        return self

    def aligned(self, timeline: Timeline, future: "Future | None" = None) -> tuple["Spec", Any]:
        """The family with its regressors and times cut to the rows of the series, and after them.

        Where those rows differ between the series, they come second, as a tree of inputs.
        """
        refuse_unused({} if future is None else future.given)
        return self, None

    def bound(self, inputs: Any) -> "Spec":
        """The family with the inputs that `aligned` set apart put back in."""
        return self


class Future(NamedTuple):
    """The steps of a forecast."""

    timeline: Timeline
    given: dict[str, Any]
    """The user's regressors and times. A component takes out what is its own."""


def refuse_unused(given: dict[str, Any]) -> None:
    """Refuse regressors or times that nothing has read."""
    if unused := [name for name, rest in given.items() if getattr(rest, "optional", 0) is not True]:
        raise ValueError(f"This model has no use for these {' or '.join(unused)}.")


class Part(NamedTuple):
    """A term H x[states] + offset of the measurement's mean."""

    states: slice
    H: Float[Array, "*T m k"]
    offset: Float[Array, "*T m"]


class _Function(Spec):
    """The user's own `build`. Compiled programs get its snapshot, and never the function."""

    function: Any = eqx.field(static=True)
    params: Any
    snapshot: Snapshot | None = None

    def start(self, z: Array) -> Any:
        return self.params

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        assert self.snapshot is not None
        return self.snapshot(params, inputs)

    def _call(self, params: Any, inputs: Any) -> StateSpaceModel:
        model = self.function(params) if inputs is None else self.function(params, inputs)
        if not isinstance(model, StateSpaceModel):
            raise ValueError(f"build must return a StateSpaceModel; got {type(model).__name__}.")
        return model

    def captured(self, data: Data) -> Spec:
        row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), data.inputs.tree)
        with working_precision(self.params, data) as dtype:
            values = shapes_of_values(self.params, dtype)
            if self.snapshot is not None and self.snapshot.takes(values, row):
                return self
            if self.snapshot is not None and not self.snapshot.still_describes(self._call):
                raise ValueError(
                    "Inputs of another shape need build to be called again, but a variable or an "
                    "array that it reads has changed since the fit. Change it back, or fit again."
                )
            return _Function(
                self.function, self.params, Snapshot.of(self._call, (values, row), dtype)
            )

    def aligned(self, timeline: Timeline, future: Future | None = None) -> tuple[Spec, Any]:
        super().aligned(timeline, future)
        return _Function(None, self.params, self.snapshot), None


class FreeArrays(Spec):
    """A model, some of whose arrays are the parameters."""

    model: StateSpaceModel
    params: dict[str, Any]

    def start(self, z: Array) -> Any:
        return self.params

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        return with_arrays(self.model, params)


class Absent(Spec):
    """Stands for the user's own code, in a fit that was loaded without it."""

    def _refuse(self) -> NoReturn:
        raise ValueError(
            "This needs the function or component that was fitted, which a file cannot hold. "
            "Pass it as kf.load(path, spec=...)."
        )

    def start(self, z: Array) -> Any:
        self._refuse()

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        return inputs if isinstance(inputs, StateSpaceModel) else self._refuse()

    def parts(self, params: Any) -> dict[str, Part]:
        self._refuse()

    def reading(self, given: dict[str, Any], fitted: Timeline, other: Timeline) -> Spec:
        self._refuse()

    def aligned(self, timeline: Timeline, future: Future | None = None) -> tuple[Spec, Any]:
        return self._refuse() if future is not None and future.given else (self, None)


def _holder(model: StateSpaceModel, name: str) -> Callable[[StateSpaceModel], Any]:
    """Points at the numbers of an array, which may lie inside a `Prior` or a `Diagonal`."""
    outer = lambda m: m.P0.cov if name == "P0" and isinstance(model.P0, Prior) else getattr(m, name)  # noqa: E731
    return (lambda m: outer(m).variances) if isinstance(outer(model), Diagonal) else outer


def with_arrays(model: StateSpaceModel, arrays: Mapping[str, Any]) -> StateSpaceModel:
    """The model with the numbers of some arrays replaced."""
    where = lambda m: [_holder(model, name)(m) for name in arrays]  # noqa: E731
    return eqx.tree_at(where, model, list(arrays.values()), is_leaf=lambda a: a is None)


def as_masks(free: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """`free` as a mask for each name; None frees the whole array."""
    free = (free,) if isinstance(free, str) else free
    masks = dict(free) if isinstance(free, Mapping) else dict.fromkeys(free)
    if not masks or set(masks) - set(names):
        raise ValueError(f"free must name some of {', '.join(names)}; got {tuple(masks)}.")
    return {name: None if mask is True else mask for name, mask in masks.items()}


def free_arrays(model: StateSpaceModel, free: Any) -> dict[str, Any]:
    """A parameter for each array that `free` names."""
    n, m, _ = sizes(model)
    absent = {"W": np.eye(n), "U": np.eye(m), "measurement_offset": np.zeros(m)}
    dtype = (
        jnp.result_type(model.A, model.H, float)
        if isinstance(model.A, jnp.ndarray)
        else np.result_type(model.A, np.float32)
    )
    params = {}
    for name, mask in as_masks(free, ARRAYS).items():
        value = _holder(model, name)(model)
        if name == "P0" and value is None:
            raise ValueError('P0 cannot be free when it is "diffuse" or "stationary" throughout.')
        if value is None:
            value = absent.get(name, np.zeros(n)).astype(dtype)
        given = prior_of(model).cov if name == "P0" else getattr(model, name)
        params[name] = _parameter(as_array(value, name), name, mask, isinstance(given, Diagonal))
    return params


def _parameter(value: Any, name: str, mask: Any, diagonal: bool) -> Any:
    if name not in COVARIANCES:
        return (Loading if name in ("W", "U") else Free)(value, where=mask)
    if diagonal or value.shape[-1:] in ((), (1,)):
        try:
            return Positive(value, where=mask)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    if mask is not None:
        raise ValueError(
            f"Fixing single entries of {name} could leave it no covariance. Declare it as "
            "kf.Diagonal and mask its variances, or write a build function."
        )
    return Covariance(value, name=name)


def as_spec(spec: Any, free: Any, params: Any) -> Spec:
    """Any of the things that `fit` takes, with its own copy of every array."""
    return jax.tree.map(owned, with_fixed_as_leaves(_as_spec(spec, free, params)))


def _as_spec(spec: Any, free: Any, params: Any) -> Spec:
    given = [name for name, value in (("free", free), ("params", params)) if value is not None]
    if isinstance(spec, StateSpaceModel) and given == ["free"]:
        return FreeArrays(spec, free_arrays(spec, free))
    if isinstance(spec, Spec) and free is None:
        return spec if params is None else spec.with_params(params)
    if callable(spec) and given == ["params"]:
        return _Function(spec, as_parameters(params))
    raise ValueError(
        'Give one of kf.models, a StateSpaceModel with free=("Q", ...), or a function with '
        f"params=; got a {type(spec).__name__} with {' and '.join(given) or 'neither'}."
    )
