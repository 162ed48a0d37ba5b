"""The one place that decides the precision of a call and the kind of array it returns."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxkf.core import devices, tuning
from jaxkf.core.programs import UNTRANSFORMED, get_program, transformations_of
from jaxkf.core.sharding import with_automatic_sharding

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()


def transformed() -> bool:
    """Whether the caller runs under `jit`, `vmap`, `grad` or another transformation."""
    return get_opaque_trace_state() != _NO_TRACE


def compiled[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Compile a function of array pytrees (positional) and hashable options (keywords).

    Every array reaches it in one floating dtype, and its products run at full precision. With
    no floating JAX array and no transformation, it works in float64 whatever `jax_enable_x64`
    says, unless every array is float32, and returns NumPy arrays. Its programs are kept in the
    bounded store of `jaxkf.core.programs`.
    """

    def pinned(structure: Any, dtype: np.dtype, options: Any, *leaves: Any) -> Any:
        args = jax.tree.unflatten(structure, leaves)
        with jax.default_matmul_precision("highest"):
            run = functools.partial(function, **dict(options))  # pyright: ignore[reportCallIssue]
            return with_automatic_sharding(run, *cast(args, dtype))

    pinned.__name__ = function.__name__

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        # Flattened here and not again by `jit`, as that is much of the cost of a small call.
        leaves, structure = jax.tree.flatten(args)
        floating = [leaf for leaf in leaves if _floats(getattr(leaf, "dtype", None))]
        dtype, static = _working_dtype(floating), tuple(options.items())
        if (traced := transformed()) or any(isinstance(leaf, jax.Array) for leaf in floating):
            dtype = jax.dtypes.canonicalize_dtype(dtype)
            around = transformations_of(leaves) if traced else UNTRANSFORMED
            with devices.following(leaves):
                return get_program(pinned, (structure, dtype, static), leaves, around).run(*leaves)
        # JAX remembers an array object as float32 once a trace has read it so. A view is new.
        leaves = [leaf.view() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        with _on_numpy(args, dtype):
            program = get_program(pinned, (structure, dtype, static), leaves)
            return _to_numpy(program.run(*leaves))

    return call


def _to_numpy[T](tree: T) -> T:
    return jax.tree.map(lambda a: np.asarray(a)[()], tree)


@functools.cache
def _floats(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


def _working_dtype(floating: list[Any]) -> np.dtype:
    # The arrays decide, or the scalars if there is no array. Every call comes through here, so
    # the slower test of what a leaf is runs on as few leaves as it can.
    wide = [leaf for leaf in floating if leaf.dtype.itemsize > 4]
    if floating and not wide:
        return np.dtype(np.float32)
    if any(map(_sets_dtype, wide)) or not any(map(_sets_dtype, floating)):
        return np.dtype(np.float64)
    return np.dtype(np.float32)


def _sets_dtype(leaf: Any) -> bool:
    # A NumPy scalar stands for a Python number, which takes the dtype of the arrays beside it.
    return not leaf.weak_type if isinstance(leaf, jax.Array) else leaf.ndim > 0


@contextlib.contextmanager
def _on_numpy(args: tuple[Any, ...], dtype: np.dtype) -> Iterator[None]:
    wide = dtype == np.float64
    with jax.enable_x64(wide), devices.chosen_for(args, wide):
        yield


@contextlib.contextmanager
def working_precision(*args: Any) -> Iterator[np.dtype]:
    """The dtype and the settings with which a compiled function would trace these arguments."""
    floating = [leaf for leaf in jax.tree.leaves(args) if _floats(getattr(leaf, "dtype", None))]
    dtype = _working_dtype(floating)
    by_jax = any(isinstance(leaf, jax.Array) for leaf in floating) or transformed()
    with (
        devices.following(floating) if by_jax else _on_numpy(args, dtype),
        jax.default_matmul_precision("highest"),
    ):
        yield jax.dtypes.canonicalize_dtype(dtype)


@contextlib.contextmanager
def resident[T](tree: T) -> Iterator[tuple[T, Callable[[Any], Any]]]:
    """Prepare for many compiled calls on one tree, of which each would send it to an accelerator.

    Gives the tree, with its arrays moved there once if that is where the calls run, and a function
    that gives their results the kind of array that the caller expects.
    """
    floating = [leaf for leaf in jax.tree.leaves(tree) if _floats(getattr(leaf, "dtype", None))]
    if any(isinstance(leaf, jax.Array) for leaf in floating) or transformed():
        with devices.following(floating):
            yield tree, lambda results: results
        return
    with _on_numpy((tree,), _working_dtype(floating)):
        if tuning.loops_are_cheap():
            yield tree, lambda results: results
        else:
            # A view, for the reason that `compiled` gives.
            views = jax.tree.map(lambda a: a.view() if isinstance(a, np.ndarray) else a, tree)
            yield jax.device_put(views), lambda results: _to_numpy(jax.device_get(results))


class Exact:
    """Marks a pytree node whose leaves keep their dtypes when passed to a compiled function."""


def cast[T](tree: T, dtype: Any) -> T:
    """Give every array of numbers one floating dtype."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Exact) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        return jnp.asarray(leaf, dtype)

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, Exact))


def as_key(key: Any) -> jax.Array:
    """A typed PRNG key, from one of either style."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    if getattr(key, "dtype", None) == np.uint32:
        return jax.random.wrap_key_data(key)
    raise ValueError(f"key must be a PRNG key such as jax.random.key(0); got {key!r}.")


def eps(array: Any) -> float:
    """The gap between 1 and the next number of the array's dtype."""
    return float(jnp.finfo(array.dtype).eps)
