"""Which kind of processor the programs are tuned for, and arrays that span many devices."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

T = TypeVar("T")

# JAX makes this part of the key of everything that it traces.
_target = jax.make_user_context(None)


@contextlib.contextmanager
def tuned_for(platform: Literal["cpu", "gpu", "tpu"]) -> Iterator[None]:
    """Choose methods, chunk sizes and unrolling for this platform instead of JAX's default one.

    The answers stay the same. Use it around `jax.export` for another platform, or for work that
    is placed on the CPU of a machine with an accelerator.
    """
    if platform not in ("cpu", "gpu", "tpu"):
        raise ValueError(f'platform must be "cpu", "gpu" or "tpu"; got {platform!r}.')
    with _target(platform):
        yield


def on_cpu() -> bool:
    """Whether to tune for a CPU: cache-sized chunks, cheap branches and LAPACK."""
    return (_target.value or jax.default_backend()) == "cpu"


def is_spread(array: Any) -> bool:
    """Whether a concrete array lives on several devices."""
    return isinstance(array, jax.Array) and len(array.sharding.device_set) > 1


def groups_of(rows: int) -> int:
    """Into how many equal runs of rows an array may be sharded. A loop must not cross them."""
    return int(np.gcd(rows, jax.device_count()))


def to_host(array: Any) -> np.ndarray:
    """A small array in NumPy, even if other processes hold parts of it."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def with_automatic_sharding(function: Callable[..., T], *args: Any) -> T:
    """Call a traced function, leaving to the compiler how work on explicit mesh axes is shared.

    A result whose first axis has the length of a sharded argument's is sharded like it.
    """
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(args)]
    mesh = next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    axes = {t.shape[:1]: t.sharding.spec[:1] for t in types if any(t.sharding.spec[:1])}
    plain = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        shapes = jax.eval_shape(function, *plain)
    placed = lambda a: NamedSharding(mesh, PartitionSpec(*axes.get(a.shape[:1], ())))  # noqa: E731
    with jax.sharding.use_abstract_mesh(mesh):
        freed: Any = jax.sharding.auto_axes(function, out_sharding=jax.tree.map(placed, shapes))
        return freed(*args)
