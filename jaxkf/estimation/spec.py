"""What is to be fitted: starting parameters, and a way to build a model from their values."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core.arrays import as_array
from jaxkf.core.printing import Record
from jaxkf.core.status import Status, first_failure
from jaxkf.estimation.coordinates import as_parameters
from jaxkf.estimation.parameters import Covariance, Free, Loading, Positive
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

    def with_series(self, given: dict[str, Any], rows: int, *, append: bool) -> "Spec":
        """The family with `rows` rows of other regressors or times, or as many more."""
        if given:
            raise ValueError(f"This model takes no {' or '.join(given)}.")
        return self

    def aligned(self, index: Any) -> "Spec":
        """The family for measurements that have this pandas index."""
        return self


class Part(NamedTuple):
    """A term H x[states] + offset of the measurement's mean."""

    states: slice
    H: Float[Array, "*T m k"]
    offset: Float[Array, "*T m"]


class _Function(Spec):
    function: Callable[..., Any] = eqx.field(static=True)
    params: Any

    def start(self, z: Array) -> Any:
        return self.params

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        model = self.function(params) if inputs is None else self.function(params, inputs)
        if not isinstance(model, StateSpaceModel):
            raise ValueError(f"build must return a StateSpaceModel; got {type(model).__name__}.")
        return model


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

    def with_series(self, given: dict[str, Any], rows: int, *, append: bool) -> Spec:
        return self._refuse() if given else self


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
    """Any of the things that `fit` takes."""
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
