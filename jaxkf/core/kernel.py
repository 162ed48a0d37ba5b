"""A whole loop over time as one GPU kernel, with a thread for each lane.

XLA launches some twenty kernels for each step of a filter, and each takes longer to start than to
run. Here Pallas's Mosaic GPU compiles the loop itself, and the carry never leaves the registers.
The loop is a primitive, so that unused results are never written, and so that a program for
another platform gets an ordinary `lax.scan`. It has no derivative: use it inside `fast_primal`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir, partial_eval

from jaxkf.core import devices, scalars
from jaxkf.core.transforms import define_primitive

Use = Literal["always", "unless exported", "interpreted"]
"""When a program for a GPU holds the kernel. An exported kernel runs on one kind of GPU only.
Pallas's interpreter runs it slowly on any device, for the tests."""

# The threads of a block in Mosaic GPU.
_THREADS = 128


def kernel_scan[Carry, T](
    step: Callable[[Carry, T], tuple[Carry, Any]],
    carry: Carry,
    arrays: T,
    reverse: bool = False,
    *,
    use: Use,
) -> tuple[Carry, Any]:
    """`lax.scan` over the arrays that have a time axis; the others are the same at each step.

    All arrays are laid out as `jaxkf.core.linalg` wants them. `step` is traced for one lane, and
    may read no array but its arguments. Every result has all the lanes.
    """
    one_lane = lambda a: jax.ShapeDtypeStruct((*a.shape[-3:-1], 1), a.dtype)  # noqa: E731
    with devices.inside_kernel():
        trace = jax.make_jaxpr(lambda *given: step(*given), return_shape=True)
        traced, results = trace(*jax.tree.map(one_lane, (carry, arrays)))
    leaves, carried = jax.tree.leaves((carry, arrays)), len(jax.tree.leaves(carry))
    steps, lanes = next(len(a) for a in leaves if a.ndim > 3), max(a.shape[-1] for a in leaves)
    loop = _Loop(traced.jaxpr, traced.consts, carried, steps, lanes, reverse, use)
    return jax.tree.unflatten(jax.tree.structure(results), _primitive.bind(*leaves, loop=loop))


@dataclasses.dataclass(frozen=True, eq=False)
class _Loop:
    """A step for one lane, whose first `carried` arguments and results are the carry."""

    jaxpr: Any
    consts: Any
    carried: int
    steps: int
    lanes: int
    reverse: bool
    use: Use

    @property
    def results(self) -> list[Any]:
        """The shapes and dtypes of the last carry and of the stacked outputs."""
        avals = [variable.aval for variable in self.jaxpr.outvars]
        stacks = [()] * self.carried + [(self.steps,)] * (len(avals) - self.carried)
        shapes = [(*t, *a.shape[:-1], self.lanes) for t, a in zip(stacks, avals, strict=True)]
        return [jax.core.ShapedArray(s, a.dtype) for s, a in zip(shapes, avals, strict=True)]


def _by_scan(*arrays: Any, loop: _Loop) -> list[Any]:
    """The loop in XLA."""
    carry, others = arrays[: loop.carried], arrays[loop.carried :]

    def lane(*columns: Any) -> list[Any]:
        results = jax.core.eval_jaxpr(loop.jaxpr, loop.consts, *(a[..., None] for a in columns))
        return [a[..., 0] for a in results]

    def widened(arrays: Any) -> list[Any]:
        return [jnp.broadcast_to(a, (*a.shape[:-1], loop.lanes)) for a in arrays]

    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        now = [a if row is None else row for a, row in zip(others, rows, strict=True)]
        results = jax.vmap(lane, -1, -1)(*carry, *widened(now))
        return results[: loop.carried], results[loop.carried :]

    varying = [a if a.ndim > 3 else None for a in others]
    last, outputs = lax.scan(step, widened(carry), varying, loop.steps, loop.reverse)
    return [*last, *outputs]


def _by_kernel(*arrays: Any, loop: _Loop) -> list[Any]:
    """The loop in Pallas. Fewer lanes than fill a block get a whole block each."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    shape = (_THREADS,) if loop.lanes >= _THREADS else ()
    grid = (-(-loop.lanes // _THREADS) if shape else loop.lanes,)
    results = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in loop.results]
    interpreted = loop.use == "interpreted"

    def body(*refs: Any) -> None:
        block = pl.program_id(0) if interpreted else lax.axis_index("blocks")
        # The last block overlaps the one before it, as padding would copy the arrays.
        first = jnp.minimum(block * _THREADS, loop.lanes - _THREADS)
        lanes = pl.ds(first, _THREADS) if shape else block
        _run(loop, refs[: len(arrays)], refs[len(arrays) :], lanes, shape, in_registers)

    def in_registers(value: Any) -> Any:
        """Mosaic keeps a value that all threads share apart, but a carry needs one layout."""
        if interpreted or not shape:
            return value
        return plgpu.layout_cast(value, plgpu.Layout.WG_STRIDED(shape, vec_size=1))

    if interpreted:
        return pl.pallas_call(body, results, grid=grid, interpret=True)(*arrays)
    # No thread reads what it or another has written, so they need not wait for each other.
    options = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
    )
    names = {"grid_names": ("blocks",), "kernel_name": "jaxkf_scan"}
    return plgpu.kernel(body, out_type=results, grid=grid, compiler_params=options, **names)(
        *arrays
    )


def _run(loop: _Loop, given: Any, results: Any, lanes: Any, shape: Any, in_registers: Any) -> None:
    """What one block does, with references to the arrays. Its values have this `shape`."""
    program, k, dtype = scalars.Program(), loop.carried, given[0].dtype
    arguments = [scalars.inputs(variable.aval.shape) for variable in loop.jaxpr.invars]
    outputs = program.record(loop, *arguments)
    flat = lambda arrays: [entry for array in arrays for entry in array.flat]  # noqa: E731
    carried, following, written = flat(arguments[:k]), flat(outputs[:k]), flat(outputs[k:])
    needed = scalars.needs([*following, *written]) | set(carried)

    def load(varying: bool, *t: Any) -> dict[scalars.Scalar, Any]:
        return {
            entry: jnp.broadcast_to(ref[*t, i, j, lanes if ref.shape[-1] > 1 else 0], shape)
            for ref, entries in zip(given, arguments, strict=True)
            if (ref.ndim > 3) == varying
            for (i, j, _), entry in np.ndenumerate(entries)
            if entry in needed
        }

    def store(refs: Any, values: list[Any], *t: Any) -> None:
        places = [(ref, index) for ref in refs for index in np.ndindex(ref.shape[-3:-1])]
        for (ref, index), value in zip(places, values, strict=True):
            ref[*t, *index, lanes] = value

    def time(turn: Any) -> Any:
        turn = jnp.minimum(turn, loop.steps - 1)
        return loop.steps - 1 - turn if loop.reverse else turn

    def step(turn: Any, state: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        # The next row is on its way from memory while this one is worked on.
        carry, row = state
        next_row = load(True, time(turn + 1)).values()
        known = fixed | dict(zip((*carried, *first_row), (*carry, *row), strict=True))
        values = program.evaluate([*following, *written], known, constant)
        store(results[k:], values[len(carry) :], time(turn))
        return list(map(in_registers, values[: len(carry)])), list(next_row)

    def constant(number: Any) -> Any:
        return lax.full(shape, number, bool if isinstance(number, bool) else dtype)

    fixed, first_row = load(False), load(True, time(np.int32(0)))
    start = [in_registers(fixed[entry]) for entry in carried], list(first_row.values())
    store(results[:k], lax.fori_loop(np.int32(0), np.int32(loop.steps), step, start)[0])


def _lower(context: Any, *arrays: Any, loop: _Loop, on_gpu: bool = False) -> Any:
    module = context.module_context
    # XLA cannot split a kernel among devices.
    alone = getattr(module.axis_context, "num_devices", None) == 1
    wanted = loop.use == "always" or not module.lowering_parameters.for_export
    run = _by_kernel if loop.use == "interpreted" or on_gpu and alone and wanted else _by_scan
    return mlir.lower_fun(run, multiple_results=True)(context, *arrays, loop=loop)


def _drop_unused(used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    """Leave out the results that nothing reads, and the arguments that then go unread."""
    eqn = others[-1]  # JAX 0.12 passes one more argument before it.
    loop: _Loop = eqn.params["loop"]
    if not any(used):
        return [False] * len(eqn.invars), None
    k, carried, stacked = loop.carried, used[: loop.carried], used[loop.carried :]
    while True:
        forced = [*carried, *[False] * (len(eqn.invars) - k)]
        jaxpr, read = partial_eval.dce_jaxpr(loop.jaxpr, [*carried, *stacked], forced)
        if read[:k] == carried:
            break
        carried = read[:k]
    keep = lambda items, flags: [a for a, flag in zip(items, flags, strict=True) if flag]  # noqa: E731
    smaller = dataclasses.replace(loop, jaxpr=jaxpr, carried=sum(carried))
    variables = {"invars": keep(eqn.invars, read), "outvars": keep(eqn.outvars, carried + stacked)}
    return read, eqn.replace(**variables, params={"loop": smaller})


def _batch(arrays: Any, axes: Any, *, loop: _Loop) -> tuple[list[Any], list[int]]:
    results = jax.vmap(functools.partial(_by_scan, loop=loop), tuple(axes))(*arrays)
    return results, [0] * len(results)


_primitive = define_primitive("scan", _by_scan, lambda *_, loop: loop.results, None, _batch, True)
mlir.register_lowering(_primitive, _lower)
mlir.register_lowering(_primitive, functools.partial(_lower, on_gpu=True), "cuda")
partial_eval.dce_rules[_primitive] = _drop_unused
