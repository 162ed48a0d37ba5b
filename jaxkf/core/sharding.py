"""Arrays that span many devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec


def is_sharded(array: Any) -> bool:
    """Whether a concrete array lives on several devices."""
    return isinstance(array, jax.Array) and len(array.sharding.device_set) > 1


def shard_count(rows: int) -> int:
    """Into how many equal runs of rows an array may be sharded. A loop must not cross them."""
    return int(np.gcd(rows, jax.device_count()))


def to_host(array: Any) -> np.ndarray:
    """A small array in NumPy, even if other processes hold parts of it."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def placed_like(array: np.ndarray, original: Any) -> Any:
    """A NumPy array as the kind of array that another is, and on its device."""
    if not isinstance(original, jax.Array):
        return array
    return jax.device_put(array, original.sharding if original.committed else None)


def with_automatic_sharding[T](function: Callable[..., T], *args: Any) -> T:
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
