"""A user's function as it is now, whatever later happens to the variables that it reads.

`jax.jit` knows a function by its identity. It therefore keeps the old value of a variable that has
changed, and compiles again for a new function that computes the same. A snapshot is the function's
trace instead. It is known by what it computes, and the arrays that it read are its leaves.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.extend.linear_util import WrappedFun

from jaxkf.core.precision import Exact


class Constant:
    """An array in a static field. It is no leaf of its tree, and it compares by value."""

    def __init__(self, array: Any) -> None:
        self.array = np.array(array)
        self.array.flags.writeable = False
        digest = hashlib.sha256(self.array.tobytes()).digest()
        self._key = self.array.shape, self.array.dtype, digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Constant({self.array.dtype}{list(self.array.shape)})"


@dataclasses.dataclass(frozen=True)
class _Program:
    """A trace, less the arrays that it read. Two are equal if they compute the same."""

    fingerprint: Hashable
    structure: Any
    """The tree of the results."""
    sources: tuple[Any, ...]
    """For each result: "computed", "read", a `Constant` mask, or a tuple of what is no array."""
    dtype: Any
    x64: bool
    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    arguments: Any = dataclasses.field(compare=False, repr=False)
    """The shapes and dtypes that it was traced for."""


class Snapshot(eqx.Module, Exact):
    """A function of arrays of fixed shapes. Call it as the function that it was taken of."""

    read: list[Any]
    """The arrays that the computation reads, and then those that the function just returns."""
    program: _Program = eqx.field(static=True)

    @staticmethod
    def of(function: Callable[..., Any], arguments: tuple[Any, ...], dtype: Any) -> "Snapshot":
        """Trace a function. `jax.ShapeDtypeStruct`s may stand for the arrays of its arguments."""
        arguments = jax.tree.map(_abstract, arguments)
        shapes, others = eqx.partition(arguments, lambda a: isinstance(a, jax.ShapeDtypeStruct))
        results: list[Any] = []

        def computed(shapes: Any) -> list[Any]:
            results.extend(jax.tree.flatten(function(*eqx.combine(shapes, others))))
            return [leaf for leaf in results[0] if _source(leaf) == "computed"]

        traced = jax.make_jaxpr(computed)(shapes)
        leaves, structure = results
        read = [*traced.consts, *(leaf for leaf in leaves if _source(leaf) == "read")]
        fingerprint = _fingerprint(traced.jaxpr), jax.tree.structure(shapes)
        sources, x64 = tuple(map(_source, leaves)), jax.enable_x64.value
        program = _Program(fingerprint, structure, sources, dtype, x64, traced.jaxpr, arguments)
        return Snapshot([_copied(array, dtype) for array in read], program)

    def __call__(self, *arguments: Any) -> Any:
        jaxpr = self.program.jaxpr
        given = [*self.read[: len(jaxpr.constvars)], *_arrays(arguments)]
        variables = [*jaxpr.constvars, *jaxpr.invars]
        with jax.enable_x64(self.program.x64):
            given = [jnp.asarray(a, v.aval.dtype) for a, v in zip(given, variables, strict=True)]
            count = len(jaxpr.constvars)
            computed = jax.core.eval_jaxpr(jaxpr, given[:count], *given[count:])
        supplies = {"computed": iter(computed), "read": iter(self.read[count:])}

        def result(source: Any) -> Any:
            if isinstance(source, str):
                return next(supplies[source])
            return source.array if isinstance(source, Constant) else source[0]

        return jax.tree.unflatten(self.program.structure, map(result, self.program.sources))

    def fingerprint(self) -> Hashable:
        """A value that is equal for two snapshots that give the same results."""
        return self.program, _fingerprint(self.read)

    def takes(self, *arguments: Any) -> bool:
        """Whether the arrays of these arguments have the shapes that were traced."""
        shapes = [a.shape for a in _arrays(jax.tree.map(_abstract, arguments))]
        return shapes == [a.shape for a in _arrays(self.program.arguments)]

    def still_describes(self, function: Callable[..., Any]) -> bool:
        """Whether a function computes now what it did when this snapshot was taken."""
        with jax.enable_x64(self.program.x64), jax.default_matmul_precision("highest"):
            now = Snapshot.of(function, self.program.arguments, self.program.dtype)
        return now.program == self.program and all(
            np.array_equal(a, b, equal_nan=True)
            for a, b in zip(now.read, self.read, strict=True)
            if isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
        )


def _abstract(leaf: Any) -> Any:
    if not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, True))


def _arrays(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape")]


def _source(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        return "computed"
    if not eqx.is_array_like(leaf):
        return (leaf,)
    return Constant(leaf) if jnp.result_type(leaf) == np.bool_ else "read"


def _copied(array: Any, dtype: Any) -> Any:
    """A copy in NumPy and in the working dtype, so that it has no say in the precision."""
    is_key = jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key)
    if is_key or isinstance(array, jax.core.Tracer):
        return array
    return np.array(array, dtype if jnp.issubdtype(np.asarray(array).dtype, jnp.floating) else None)


def _fingerprint(node: Any) -> Hashable:
    """A value that is equal for two traces, or two parameters of an operation, that agree."""
    if isinstance(node, tuple | list):
        return tuple(map(_fingerprint, node))
    if hasattr(node, "eqns"):
        return _of_trace(node)
    if isinstance(node, jax.core.Tracer):
        return id(node)
    if isinstance(node, np.ndarray | jax.Array):
        return Constant(jax.random.key_data(node) if node.dtype.kind not in "biufcV" else node)
    return node if isinstance(node, Hashable) else id(node)


def _of_trace(trace: Any) -> Hashable:
    jaxpr, numbers = getattr(trace, "jaxpr", trace), {}

    def name(variable: Any) -> Hashable:
        if isinstance(variable, Literal):
            return Constant(variable.val), variable.aval
        return numbers.setdefault(variable, len(numbers)), variable.aval

    def operation(eqn: Any) -> Hashable:
        # A custom derivative is a new object at each trace, and follows from the function that it
        # belongs to. But one that reads arrays holds its own copies, so it must match by identity.
        reads = eqn.params.get("num_consts") and eqn.primitive.name.startswith("custom_")
        params = {k: a for k, a in eqn.params.items() if reads or not isinstance(a, WrappedFun)}
        variables = tuple(map(name, (*eqn.invars, *eqn.outvars)))
        return eqn.primitive, variables, tuple(params), _fingerprint(list(params.values()))

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    operations = tuple(map(operation, jaxpr.eqns))
    consts = _fingerprint(getattr(trace, "consts", ()))
    return inputs, operations, tuple(map(name, jaxpr.outvars)), consts
