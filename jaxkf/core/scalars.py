"""Rewrite a function of small matrices as arithmetic on their single entries.

A GPU kernel keeps each entry in a register, so it cannot use arrays. Here a jaxpr runs on NumPy
arrays of objects, which are numbers where an entry is known and `Scalar`s where it is not. Slices
and transposes then only move objects about, a known zero costs nothing, and an entry that no result
needs is never computed. So the equations are written once, for XLA and for kernels.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Literal

Entries = np.ndarray
"""An array of objects, each a Python number or a `Scalar`."""


@dataclasses.dataclass(eq=False, slots=True)
class Scalar:
    """An input, or the result of one operation of `jax.lax` on other scalars and numbers."""

    operation: str = "input"
    operands: tuple[Any, ...] = ()


def inputs(shape: tuple[int, ...]) -> Entries:
    """An array of new inputs."""
    return np.array([Scalar() for _ in np.ndindex(shape)], object).reshape(shape)


# The operations on entries, by their names in `jax.lax`, and how NumPy does them on known numbers.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "bitwise_and": np.logical_and,
    "bitwise_or": np.logical_or,
    "bitwise_not": np.logical_not,
    "select_n": lambda which, *cases: cases[which],
}
_SYNONYMS = {"and": "bitwise_and", "or": "bitwise_or", "not": "bitwise_not", "sum": "add"}


def _simplified(operation: str, operands: tuple[Any, ...]) -> Any:
    """The result, if the known operands settle it; else None."""
    if not any(isinstance(a, Scalar) for a in operands):
        with np.errstate(all="ignore"):
            return np.asarray(_ARITHMETIC[operation](*operands)).item()
    match operation, *operands:
        case ("mul" | "div", 0, _) | ("mul", _, 0):
            return 0.0
        case ("add", 0, a) | ("add" | "sub", a, 0) | ("mul", 1, a) | ("mul" | "div", a, 1):
            return a
        case ("select_n", bool(which), *cases):
            return cases[which]
        case ("select_n", _, a, b) if a == b:
            return a
    return None


class Program:
    """A growing list of scalars, in which equal operations on equal operands are one."""

    def __init__(self) -> None:
        self._scalars: dict[tuple[Any, ...], Scalar] = {}

    def record(self, closed_jaxpr: Any, *arguments: Entries) -> list[Entries]:
        """Add the operations of a jaxpr that has no loops or branches, and give its results."""
        jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
        constants = map(_known, getattr(closed_jaxpr, "consts", ()))
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))
        read = lambda v: _known(v.val) if isinstance(v, Literal) else values[v]  # noqa: E731
        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if (inner := eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr")) is not None:
                results = self.record(inner, *operands)
            else:
                results = [np.asarray(self._equation(eqn, *operands), object)]
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _scalar(self, operation: str, *operands: Any) -> Any:
        if (result := _simplified(operation, operands)) is not None:
            return result
        return self._scalars.setdefault((operation, *operands), Scalar(operation, operands))

    def _each(self, operation: str, *arrays: Any) -> Entries:
        return self._ufunc(operation, len(arrays))(*arrays)

    def _reduce(self, operation: str, array: Entries, axes: Iterable[int]) -> Entries:
        return functools.reduce(self._ufunc(operation, 2).reduce, sorted(axes)[::-1], array)

    def _ufunc(self, name: str, arity: int) -> np.ufunc:
        return np.frompyfunc(functools.partial(self._scalar, _SYNONYMS.get(name, name)), arity, 1)

    def _equation(self, eqn: Any, a: Entries, *others: Entries) -> Entries:
        name, params, result = eqn.primitive.name, eqn.params, eqn.outvars[0].aval
        match name:
            case "reshape" | "squeeze" | "stop_gradient":
                return a.reshape(result.shape)
            case "transpose":
                return a.transpose(params["permutation"])
            case "broadcast_in_dim":
                new = set(range(result.ndim)) - set(params["broadcast_dimensions"])
                return np.broadcast_to(np.expand_dims(a, tuple(new)), result.shape)
            case "slice":
                strides = params["strides"] or [1] * a.ndim
                return a[*map(slice, params["start_indices"], params["limit_indices"], strides)]
            case "concatenate":
                return np.concatenate([a, *others], params["dimension"])
            case "convert_element_type":
                from_flags = eqn.invars[0].aval.dtype == bool and result.dtype != bool
                return self._each("select_n", a, 0.0, 1.0) if from_flags else a
            case "square" | "integer_pow" if params.get("y", 2) == 2:
                return self._each("mul", a, a)
            case "jaxkf_product":
                terms = self._each("mul", a[..., None, :], others[0][..., None, :, :, :])
                return self._reduce("add", terms, [-3])
            case _ if name.startswith("reduce_"):
                return self._reduce(name.removeprefix("reduce_"), a, params["axes"])
            case _ if _SYNONYMS.get(name, name) in _ARITHMETIC:
                return self._each(name, a, *others)
        raise NotImplementedError(f"A kernel cannot hold the operation {name}.")

    def evaluate(
        self, wanted: Sequence[Any], values: dict[Scalar, Any], constant: Any
    ) -> list[Any]:
        """Compute some entries in JAX, from the inputs' `values` and a `constant(number)`."""
        needed, values = needs(wanted), dict(values)
        value = lambda a: values[a] if isinstance(a, Scalar) else constant(a)  # noqa: E731
        for scalar in filter(needed.__contains__, self._scalars.values()):
            values[scalar] = getattr(lax, scalar.operation)(*map(value, scalar.operands))
        return list(map(value, wanted))


def needs(wanted: Iterable[Any]) -> set[Scalar]:
    """The scalars on which some entries depend."""
    needed, waiting = set(), list(wanted)
    while waiting:
        if isinstance(scalar := waiting.pop(), Scalar) and scalar not in needed:
            needed.add(scalar)
            waiting += scalar.operands
    return needed


def _known(array: Any) -> Entries:
    return np.asarray(array).astype(object)
