"""Trees as JSON. A node is a plain value, or [kind, content].

The kinds, and the field names of the classes below, are the file format. To change one, raise the
format's version and convert the old files in `upgrades.py`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkf.core.gaussian import Gaussian
from jaxkf.core.snapshot import Constant
from jaxkf.core.status import Status
from jaxkf.data.labels import NO_LABELS, Labels, Unseen
from jaxkf.estimation import diagnostics, parameters, paths, spec
from jaxkf.estimation.result import FitResult
from jaxkf.kalman import filter, forecast, model, online, online_state, smoother
from jaxkf.mixture import factors, frames, gmm, loop, parametric
from jaxkf.models.component import Component
from jaxkf.models.sum import SeriesRows, Sum
from jaxkf.motion import layout, skill, tracking, via
from jaxkf.storage import fits, labels, upgrades

DEEPEST = 64

_NAMED = (
    *(Gaussian, Status, Labels, Unseen, model.StateSpaceModel, model.Diagonal, model.Prior),
    *(filter.States, filter.FilterResult, smoother.SmootherResult, forecast.Forecast),
    *(paths.Labelled, paths.FittedForecast, Sum, spec.FreeArrays, spec.Absent, fits.ByPath),
    *(parameters.Free, parameters.Fixed, parameters.Loading, parameters.Positive),
    *(parameters.Bounded, parameters.StationaryAR, parameters.InvertibleMA, parameters.Covariance),
    *(frames.Frames, gmm.GMM, gmm.TPGMM, factors.TPMFA, factors.TPMPPCA, parametric.PGMM),
    *(loop.EMResult, loop.EMStep, layout.Layout, layout.Pose, skill.Skill, skill.Path),
    *(via.Via, tracking.Tracking, parameters.Weights, diagnostics.Test, SeriesRows),
    *(online_state.OnlineState, online.Innovation),
)
_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in _NAMED} | {
    f"models.{cls.name}": cls
    for cls in Component.__subclasses__()
    if cls.__module__.startswith("jaxkf.") and cls.__module__ != Sum.__module__
}
_KINDS = {cls: kind for kind, cls in _CLASSES.items()}


class Writer:
    """Turns a tree into JSON's values, and sets its arrays aside."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def write(self, node: Any, depth: int = 0) -> Any:
        if depth > DEEPEST:
            raise ValueError(
                f"A tree that is nested more than {DEEPEST} levels deep cannot be saved."
            )

        def each(values: Any) -> list[Any]:
            return [self.write(value, depth + 1) for value in values]

        def named(fields: dict[str, Any]) -> dict[str, Any]:
            return dict(zip(fields, each(fields.values()), strict=True))

        if node is None or type(node) in (bool, int, float, str):
            return node
        if type(node) in (list, tuple):
            return [type(node).__name__, each(node)]
        if type(node) is dict:
            return ["dict", [each(node), each(node.values())]]
        if isinstance(node, Constant):
            return ["constant", self.write(node.array, depth)]
        if isinstance(node, np.ndarray | np.generic | jax.Array) and _is_numeric(node.dtype):
            name = str(len(self.arrays))
            # safetensors would scramble an array that is not in C's order.
            self.arrays[name] = np.asarray(node, order="C")
            return ["scalar" if isinstance(node, np.generic) else "array", name]
        if isinstance(node, FitResult):
            return ["FitResult", named(fits.taken_apart(node))]
        if type(node) in _KINDS:
            return [_KINDS[type(node)], named({k: getattr(node, k) for k in _fields(type(node))})]
        if (found := labels.taken_apart(node)) is not None:
            return [found[0], named(found[1])]
        raise ValueError(f"A {type(node).__name__} cannot be saved.")


class Reader:
    """The inverse of `Writer`. It builds nothing but the classes that are listed here."""

    def __init__(self, arrays: dict[str, np.ndarray], version: int) -> None:
        self.arrays, self.version = arrays, version

    def read(self, node: Any, depth: int = 0) -> Any:
        if depth > DEEPEST:
            raise RecursionError
        if node is None or isinstance(node, bool | int | float | str):
            return node

        def each(values: Any) -> list[Any]:
            return [self.read(value, depth + 1) for value in values]

        kind, content = node
        if kind in ("list", "tuple"):
            return each(content) if kind == "list" else tuple(each(content))
        if kind == "dict":
            return dict(zip(each(content[0]), each(content[1]), strict=True))
        if kind in ("array", "scalar"):
            return self.arrays[content] if kind == "array" else self.arrays[content][()]
        if kind == "constant":
            return Constant(self.read(content, depth + 1))
        fields = dict(zip(content, each(content.values()), strict=True))
        if self.version == 1:
            fields = upgrades.from_format_1(kind, fields)
        if kind == "FitResult":
            return fits.put_together(**fields)
        return (
            _build(_CLASSES[kind], fields) if kind in _CLASSES else labels.BUILDERS[kind](**fields)
        )


def _is_numeric(dtype: Any) -> bool:
    return dtype == jnp.bfloat16 or getattr(dtype, "kind", "O") in "biuf"


def _fields(cls: Any) -> list[str]:
    if issubclass(cls, tuple):
        return list(cls._fields)  # pyright: ignore[reportAttributeAccessIssue]
    return [field.name for field in dataclasses.fields(cls)]


def _build(cls: Any, fields: dict[str, Any]) -> Any:
    if set(fields) != set(_fields(cls)):
        raise ValueError(f"a {cls.__name__} has the fields {_fields(cls)}")
    if cls is Labels and all(fields[k] is a for k, a in vars(NO_LABELS).items()):
        return NO_LABELS
    if issubclass(cls, tuple):
        return cls(**fields)
    # As when JAX unflattens it, since a constructor may take other arguments than the fields.
    built = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(built, name, value)
    return built
