"""Samples, read in chunks so that the work stays in cache and memory does not grow with N."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkf.core import tuning
from jaxkf.core.sharding import shard_count
from jaxkf.core.transforms import in_groups, map_chunks, with_derivative
from jaxkf.data.arrays import as_array
from jaxkf.data.series import rows_like

# A chunk of fewer rows makes its matrix products too thin, whether or not it fits in cache.
_rows_per_chunk = functools.partial(tuning.rows_per_chunk, least=256)


class Dataset(NamedTuple):
    """The arguments that have one row for each sample, under their public names."""

    X: Any
    sample_weights: Any = None
    features: Any = None
    phase: Any = None

    def as_arrays(self) -> "Dataset":
        """Convert the arguments to arrays. Rows are matched by label where they and X have one."""
        given = zip(self[1:], self._fields[1:], strict=True)
        others = (None if a is None else rows_like(self.X, a, name) for a, name in given)
        data = Dataset(as_array(self.X, "X"), *others)
        if data.X.ndim < 2:
            raise ValueError(
                f"X must have a row for each sample; got shape {data.X.shape}. For one column, "
                "pass X[:, None]."
            )
        for name, array in zip(self._fields[1:], data[1:], strict=True):
            ndim, columns = (2, " q") if name == "features" else (1, "")
            if array is not None and (array.ndim != ndim or len(array) != len(data.X)):
                raise ValueError(
                    f"{name} must have shape ({len(data.X)},{columns}), a row for each row of X; "
                    f"got {array.shape}."
                )
        return data


class Samples(NamedTuple):
    """A dataset, with the centre and the largest weight that its chunks are measured against."""

    data: Dataset
    centre: Float[Array, "P D"]
    """Any features count as further columns."""
    max_weight: Float[Array, ""]


class Chunk(NamedTuple):
    """c consecutive samples, on the last axis of each array."""

    x: Float[Array, "P D c"]
    """The samples less their centre. A sample of weight 0 is zero."""
    weights: Float[Array, " c"]
    """The weights over the largest one. Equal weights are then ones, which sum without rounding."""
    finite: Bool[Array, "P D c"]
    """False where a sample of positive weight held NaN or infinity, which became zero."""
    phase: Any
    rows: Array
    """The samples' row numbers in the dataset."""


def stack_columns(X: Array, features: Array | None) -> Float[Array, "N P D"]:
    """The samples with an axis for frames, and with any features as further columns."""
    X = X if features is None else jnp.concatenate([X, features], -1)
    return X[:, None] if X.ndim == 2 else X


def _add[T](a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)


def zeros_like_result[T](function: Callable[..., T], *args: Any) -> T:
    """Zeros in the shapes that the function returns."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))


def reduce_chunks[T](
    measure: Callable[[Chunk], T], samples: Samples, width: int, merge: Callable[[T, T], T] = _add
) -> T:
    """Apply `measure` to every chunk, and `merge` the results. Zeros must stand for no samples.

    `width` is the working space, in numbers, that `measure` needs for each sample.
    """
    N = len(samples.data.X)

    def reduce_shard(data: Dataset, first_row: Any) -> T:
        return _reduce_shard(measure, samples._replace(data=data), width, merge, first_row)

    if (shards := shard_count(N)) == 1:
        return reduce_shard(samples.data, 0)
    # Each device works through its own rows, and the devices exchange only their results.
    parts = jax.vmap(reduce_shard)(in_groups(samples.data, shards), jnp.arange(0, N, N // shards))
    zero = jax.tree.map(lambda a: jnp.zeros_like(a[0]), parts)
    return lax.scan(lambda total, part: (merge(total, part), None), zero, parts)[0]


def _reduce_shard(measure: Any, samples: Samples, width: int, merge: Any, first_row: Any) -> Any:
    data, centre, max_weight = samples
    N = len(data.X)
    length = tuning.even_length(N, _rows_per_chunk(width, centre))
    count = -(-N // length)
    # The last chunk overlaps the one before it, as padding would copy the data.
    starts = jnp.minimum(jnp.arange(count) * length, N - length)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def visit(i: Any, part: Dataset) -> Any:
        rows, weights = starts[i] + jnp.arange(length), part.sample_weights
        weights = jnp.ones(length, centre.dtype) if weights is None else weights
        used = (rows >= i * length) & (weights > 0) & (weights < jnp.inf)
        x = jnp.moveaxis(stack_columns(part.X, part.features) - centre, 0, -1)
        finite = jnp.isfinite(x)
        x, weights = jnp.where(used & finite, x, 0), jnp.where(used, weights, 0) / max_weight
        return measure(Chunk(x, weights, finite | ~used, part.phase, first_row + rows))

    if count == 1:
        return visit(0, data)

    def copy_in_chunks(a: Array) -> Array:
        overlapping = jnp.concatenate([a[: (count - 1) * length], a[-length:]])
        return overlapping.reshape(count, length, *a.shape[1:])

    def step(total: Any, at: tuple[Array, Dataset]) -> tuple[Any, None]:
        i, copy = at
        part = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, starts[i], length), values)
        # A slice copies nothing, but its derivative is as large as all the rows. So the derivative
        # comes from the copy, which is made only if a derivative is taken.
        return merge(total, visit(i, with_derivative(part, copy))), None

    values, copies = lax.stop_gradient(data), jax.tree.map(copy_in_chunks, data)
    zero = zeros_like_result(visit, jnp.array(0), jax.tree.map(lambda a: a[0], copies))
    return lax.scan(step, zero, (jnp.arange(count), copies))[0]


def row_of[T](rows: T, i: Any) -> T:
    """Row i of each array, as an array of one row. No other row of a sharded array is moved."""
    N = len(jax.tree.leaves(rows)[0])
    length = N // shard_count(N)
    return jax.tree.map(lambda a: a[:, i % length][i // length][None], in_groups(rows, N // length))


def map_rows[T](function: Callable[[Array], T], rows: Array, width: int) -> T:
    """Apply, by chunks, a function that takes rows on its last axis and gives them on its first."""
    length = _rows_per_chunk(width, rows)
    return map_chunks(lambda chunk: function(jnp.moveaxis(chunk, 0, -1)), rows, length)
