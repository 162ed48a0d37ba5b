"""Turn what the user gives to `fit` into a `Spec`: a function, or a model with free arrays."""

from collections.abc import Mapping
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array

from jaxkf.core.ownership import owned
from jaxkf.core.precision import cast, working_precision
from jaxkf.core.snapshot import Snapshot
from jaxkf.data.arrays import as_array
from jaxkf.data.timeline import Timeline
from jaxkf.estimation.coordinates import as_parameters
from jaxkf.estimation.data import FitData
from jaxkf.estimation.parameters import Covariance, Free, Loading, Positive, with_fixed_as_leaves
from jaxkf.estimation.spec import ConvertsToSpec, Future, Spec
from jaxkf.kalman.model import ARRAYS, COVARIANCES, Diagonal, Prior, StateSpaceModel, sizes


def as_spec(spec: Any, free: Any = None, params: Any = None) -> Spec:
    """The `Spec` for these arguments of `fit`, with its own copy of every array."""
    given = [name for name, value in (("free", free), ("params", params)) if value is not None]
    if isinstance(spec, StateSpaceModel) and given == ["free"]:
        spec = FreeArrays(spec, free_arrays(spec, free))
    elif isinstance(spec, ConvertsToSpec) and free is None:
        spec = spec._to_spec(params)
    elif callable(spec) and given == ["params"]:
        spec = BuildFunction(spec, as_parameters(params))
    elif given or not isinstance(spec, Spec):
        raise ValueError(
            'Give one of kf.models, a StateSpaceModel with free=("Q", ...), or a function with '
            f"params=; got a {type(spec).__name__} with {' and '.join(given) or 'neither'}."
        )
    return jax.tree.map(owned, with_fixed_as_leaves(spec))


class BuildFunction(Spec):
    """The user's `build` function. Compiled programs call its snapshot, never the function."""

    function: Any = eqx.field(static=True)
    params: Any
    snapshot: Snapshot | None = None

    def initial_params(self, z: Array) -> Any:
        return self.params

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        assert self.snapshot is not None
        return self.snapshot(params, inputs)

    def _call(self, params: Any, inputs: Any) -> StateSpaceModel:
        model = self.function(params) if inputs is None else self.function(params, inputs)
        if not isinstance(model, StateSpaceModel):
            raise ValueError(f"build must return a StateSpaceModel; got {type(model).__name__}.")
        return model

    def freeze(self, data: FitData) -> Spec:
        row = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), data.inputs.tree)
        with working_precision(self.params, data) as dtype:
            values = eqx.filter_eval_shape(lambda p: paramax.unwrap(cast(p, dtype)), self.params)
            if self.snapshot is not None and self.snapshot.takes(values, row):
                return self
            if self.snapshot is not None and not self.snapshot.still_describes(self._call):
                raise ValueError(
                    "Inputs of another shape need build to be called again, but a variable or an "
                    "array that it reads has changed since the fit. Change it back, or fit again."
                )
            snapshot = Snapshot.of(self._call, (values, row), dtype)
        return BuildFunction(self.function, self.params, snapshot)

    def align(self, timeline: Timeline, future: Future | None = None) -> tuple[Spec, Any]:
        """Also drop the function, since its identity would be part of every program's key."""
        super().align(timeline, future)
        return BuildFunction(None, self.params, self.snapshot), None


class FreeArrays(Spec):
    """A model, some of whose arrays are the parameters."""

    model: StateSpaceModel
    params: dict[str, Any]

    def initial_params(self, z: Array) -> Any:
        return self.params

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        return with_arrays(self.model, params)


class MissingCode(Spec):
    """Stands for the user's function or component, in a fit that was loaded without it.

    The saved models are passed as the inputs, which is enough to filter and to forecast.
    """

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "This needs the function or component that was fitted, which a file cannot hold. "
            "Pass it as kf.load(path, spec=...)."
        )

    initial_params = parts = for_new_data = _refuse

    def build(self, params: Any, inputs: Any) -> StateSpaceModel:
        return inputs if isinstance(inputs, StateSpaceModel) else self._refuse()

    def align(self, timeline: Timeline, future: Future | None = None) -> tuple[Spec, Any]:
        return self._refuse() if future is not None and future.given else (self, None)


def _holder(model: StateSpaceModel, name: str) -> Any:
    """A model's array, or the `Diagonal` that holds it. P0 may lie inside a `Prior`."""
    value = getattr(model, name)
    return value.cov if isinstance(value, Prior) else value


def _numbers(model: StateSpaceModel, name: str) -> Any:
    value = _holder(model, name)
    return value.variances if isinstance(value, Diagonal) else value


def with_arrays(model: StateSpaceModel, arrays: Mapping[str, Any]) -> StateSpaceModel:
    """The model with the numbers of some arrays replaced."""
    where = lambda m: [_numbers(m, name) for name in arrays]  # noqa: E731
    return eqx.tree_at(where, model, list(arrays.values()), is_leaf=lambda a: a is None)


def as_masks(free: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Read `free=` as a mask for each name that it lists. None frees the whole array."""
    free = (free,) if isinstance(free, str) else free
    masks = dict(free) if isinstance(free, Mapping) else dict.fromkeys(free)
    if not masks or set(masks) - set(names):
        raise ValueError(f"free must name some of {', '.join(names)}; got {tuple(masks)}.")
    return {name: None if mask is True else mask for name, mask in masks.items()}


def free_arrays(model: StateSpaceModel, free: Any) -> dict[str, Any]:
    """A parameter for each array that `free` names."""
    n, m, _ = sizes(model)
    defaults = {"W": np.eye(n), "U": np.eye(m), "measurement_offset": np.zeros(m)}
    dtype = np.result_type(model.A.dtype, np.float32)
    if isinstance(model.A, jax.Array):
        dtype = jnp.result_type(model.A, model.H, float)
    params = {}
    for name, mask in as_masks(free, ARRAYS).items():
        value = _numbers(model, name)
        if name == "P0" and value is None:
            raise ValueError('P0 cannot be free when it is "diffuse" or "stationary" throughout.')
        if value is None:
            value = defaults.get(name, np.zeros(n)).astype(dtype)
        diagonal = isinstance(_holder(model, name), Diagonal)
        params[name] = _parameter(as_array(value, name), name, mask, diagonal)
    return params


def _parameter(value: Any, name: str, mask: Any, diagonal: bool) -> Any:
    """The kind of parameter that keeps this array of a model valid."""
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
