"""A store of bounded size for the programs that jaxkf traces and compiles.

A `jax.jit` function keeps a program for every shape that it has seen, for as long as the function
lives. On a CPU a program takes megabytes and hundreds of memory maps, and Linux allows a process
65,530 maps. So each program here has a `jax.jit` function of its own, and when the store drops
that function, JAX frees everything that it made from it. No other cache is touched.
"""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import Tracer
from jax.extend.core import jaxprs_in_params
from jax.interpreters import ad
from jax.interpreters.partial_eval import DynamicJaxprTracer

from jaxkf.core import tuning
from jaxkf.core.transforms import define_primitive

# A program weighs as much as it has equations. This is what it weighs before the first.
_BASE_WEIGHT = 100
# Each order of derivative makes a program about this many times larger.
_DERIVATIVE_GROWTH = 2


@dataclasses.dataclass(slots=True)
class Program:
    """A `jax.jit` function that serves one set of shapes and dtypes."""

    run: Any
    weight: int
    last_used: int


class Transformations(NamedTuple):
    """The `vmap`s and derivatives around a call, from which JAX derives further programs."""

    signature: tuple[Hashable, ...] = ()
    """The batch sizes and axes, and which arguments are differentiated."""
    order: int = 0
    """How many derivatives are nested."""


UNTRANSFORMED = Transformations()
_programs: dict[Hashable, Program] = {}
_clock = itertools.count()
_lock = threading.Lock()


def get_program(
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    leaves: Sequence[Any],
    transformations: Transformations = UNTRANSFORMED,
) -> Program:
    """The program whose `run(*leaves)` is `function(*static, *leaves)`, traced if it is new."""
    # Python numbers have neither attribute.
    types = [(getattr(leaf, "shape", None), getattr(leaf, "dtype", None)) for leaf in leaves]
    key = (function, static, transformations, *types)
    # Finding a program does not change the dictionary, so a warm call needs no lock.
    if (program := _programs.get(key)) is not None:
        program.last_used = next(_clock)
        return program

    def specialized(*leaves: Any) -> Any:
        return function(*static, *leaves)

    specialized.__name__ = function.__name__
    run = jax.jit(specialized)
    # JAX reuses this trace when the program is called.
    equations = _count_equations(run.trace(*leaves).jaxpr)
    weight = _BASE_WEIGHT + equations * _DERIVATIVE_GROWTH**transformations.order
    return _add(key, Program(run, weight, next(_clock)))


def _add(key: Hashable, program: Program) -> Program:
    """Keep a program, and drop the least recently used others until the budget is met."""
    with _lock:
        # If another thread has just added the same program, both use that one.
        program = _programs.setdefault(key, program)
        excess = sum(kept.weight for kept in _programs.values()) - tuning.PROGRAM_BUDGET
        for old_key, old in sorted(_programs.items(), key=lambda item: item[1].last_used):
            if excess > 0 and old is not program:
                excess -= _programs.pop(old_key).weight
    return program


def _count_equations(jaxpr: Any) -> int:
    """The equations of a jaxpr, with those of its loops, branches and calls."""
    return sum(1 + sum(map(_count_equations, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


def transformations_of(leaves: Sequence[Any]) -> Transformations:
    """The transformations that act on these arguments.

    Under a `vmap` or `grad` with no `jit` around it, JAX compiles a transformed copy of our
    program and keeps it as long as the original. A tracer shows only the shape of one member, so
    all batch sizes would pile up behind one entry of the store. To tell them apart, the tracers
    go through a primitive that computes nothing, and whose rules write down what they are given.
    """
    log = _Log([], 0)
    _send_probe(leaves, log, 0)
    return Transformations(tuple(log.signature), log.order)


@dataclasses.dataclass(eq=False)
class _Log:
    """What the probe's rules have seen. It is hashable, as a primitive's parameter must be."""

    signature: list[Hashable]
    order: int


def _send_probe(values: Sequence[Any], log: _Log, order: int) -> None:
    # A `jit` would copy the probe into the caller's jaxpr, and it owns what it compiles anyway.
    traced = tuple(isinstance(a, Tracer) and not isinstance(a, DynamicJaxprTracer) for a in values)
    if any(traced):
        log.signature.append(traced)
        _probe.bind(*itertools.compress(values, traced), log=log, order=order)


def _log_vmap(arrays: Any, axes: Any, *, log: _Log, order: int) -> tuple[list[Any], list[Any]]:
    log.signature.append(("vmap", tuple(axes), tuple(array.shape for array in arrays)))
    _send_probe(arrays, log, order)
    return [], []


def _log_jvp(primals: Any, tangents: Any, *, log: _Log, order: int) -> tuple[list[Any], list[Any]]:
    log.signature.append(("jvp", tuple(isinstance(tangent, ad.Zero) for tangent in tangents)))
    log.order = max(log.order, order + 1)
    # `grad` defers whatever touches a tangent, so only the primals alone reach an outer `vmap`.
    _send_probe(primals, log, order + 1)
    _send_probe(tangents, log, order + 1)
    return [], []


_nothing = lambda *_, **__: []  # noqa: E731
_probe = define_primitive("probe", _nothing, _nothing, _log_jvp, _log_vmap, many=True)
