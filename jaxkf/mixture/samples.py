"""Samples, read in chunks so that the work stays in cache and memory does not grow with N."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkf.core import tuning
from jaxkf.core.sharding import shard_count
from jaxkf.core.transforms import in_groups, map_chunks, with_derivative
from jaxkf.data.arrays import as_array
from jaxkf.data.series import rows_like

T = TypeVar("T")


class Data(NamedTuple):
    """The arrays with one row for each sample, under the names that the user gives them."""

    X: Any
    sample_weights: Any = None
    features: Any = None
    phase: Any = None

    def as_arrays(self) -> "Data":
        """Convert the arrays, and match their rows: by label, where they and X have an index."""
        given = zip(self[1:], self._fields[1:], strict=True)
        others = (None if a is None else rows_like(self.X, a, name) for a, name in given)
        data = Data(as_array(self.X, "X"), *others)
        if data.X.ndim < 2:
            raise ValueError(
                f"X must have a row for each sample; got shape {data.X.shape}. For one column, "
                "pass X[:, None]."
            )
        for name, array in zip(self._fields[1:], data[1:], strict=True):
            rest = ("q",) * (name == "features")
            if array is not None and (array.ndim != 1 + len(rest) or len(array) != len(data.X)):
                raise ValueError(
                    f"{name} must have shape ({len(data.X)},{' q' * len(rest)}), a row for each "
                    f"row of X; got {array.shape}."
                )
        return data


class Samples(NamedTuple):
    """Data, with what each chunk is measured from. Features count as further columns."""

    data: Data
    centre: Float[Array, "P D"]
    unit: Float[Array, ""]
    """The largest weight."""


class Chunk(NamedTuple):
    """Some samples less their centre, on the last axis. Those without weight are zero."""

    x: Float[Array, "P D c"]
    weights: Float[Array, " c"]
    """In units of the largest: equal weights are then ones, whose sums do not drift."""
    finite: Bool[Array, "P D c"]
    """False where a sample that has weight held NaN or infinity, which became zero."""
    phase: Any
    rows: Array


def columns(X: Array, features: Array | None) -> Float[Array, "N P D"]:
    """Samples with an axis for frames, and their features after them."""
    X = X if features is None else jnp.concatenate([X, features], -1)
    return X[:, None] if X.ndim == 2 else X


def chunk_length(rows: int, width: int, like: Array) -> int:
    """How many rows to take at once, if each needs `width` numbers of working space."""
    chunks = -(-rows // tuning.rows_per_chunk(width, like, least=256))
    return rows if chunks <= 1 else -(-rows // (16 * chunks)) * 16


def add(a: T, b: T) -> T:
    """The sum of two trees."""
    return jax.tree.map(jnp.add, a, b)


def zeros(function: Callable[..., T], *args: Any) -> T:
    """Zeros in the shape of what the function returns."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))


def fold(
    measure: Callable[[Chunk], T], samples: Samples, width: int, merge: Callable[[T, T], T] = add
) -> T:
    """Measure every chunk, and merge what is found. Zeros must stand for no samples."""
    N = len(samples.data.X)
    if (groups := shard_count(N)) == 1:
        return _fold(measure, samples, width, merge, 0)

    def one(data: Data, first: Array) -> T:
        return _fold(measure, samples._replace(data=data), width, merge, first)

    # Each device works through its own rows, and only what they found is exchanged.
    found = jax.vmap(one)(in_groups(samples.data, groups), jnp.arange(groups) * (N // groups))
    nothing = jax.tree.map(lambda a: jnp.zeros_like(a[0]), found)
    return lax.scan(lambda total, part: (merge(total, part), None), nothing, found)[0]


def _fold(
    measure: Callable[[Chunk], T],
    samples: Samples,
    width: int,
    merge: Callable[[T, T], T],
    first: Any,
) -> T:
    data, centre, unit = samples
    N = len(data.X)
    length = chunk_length(N, width, centre)
    count = -(-N // length)
    # The last chunk overlaps the one before, as padding it would copy the data.
    starts = jnp.minimum(jnp.arange(count) * length, N - length)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def visit(i: Any, part: Data) -> T:
        rows = starts[i] + jnp.arange(length)
        weights = (
            jnp.ones(length, unit.dtype) if part.sample_weights is None else part.sample_weights
        )
        used = (rows >= i * length) & (weights > 0) & (weights < jnp.inf)
        x = jnp.moveaxis(columns(part.X, part.features) - centre, 0, -1)
        finite = jnp.isfinite(x)
        x, weights = jnp.where(used & finite, x, 0), jnp.where(used, weights, 0) / unit
        return measure(Chunk(x, weights, finite | ~used, part.phase, first + rows))

    if count == 1:
        return visit(0, data)

    def stacked(a: Array) -> Array:
        overlapping = jnp.concatenate([a[: (count - 1) * length], a[-length:]])
        return overlapping.reshape(count, length, *a.shape[1:])

    def step(total: T, at: tuple[Array, Data]) -> tuple[T, None]:
        i, copied = at
        part = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, starts[i], length), still)
        # The derivative of a slice would cost as much as all the rows, for every chunk.
        return merge(total, visit(i, with_derivative(part, copied))), None

    still, chunks = lax.stop_gradient(data), jax.tree.map(stacked, data)
    nothing = zeros(visit, jnp.array(0), jax.tree.map(lambda a: a[0], chunks))
    return lax.scan(step, nothing, (jnp.arange(count), chunks))[0]


def row_of(rows: T, i: Any) -> T:
    """Row i of each array, with its first axis kept, read without moving the others."""
    N = len(jax.tree.leaves(rows)[0])
    groups = shard_count(N)

    def read(a: Array) -> Array:
        return a[:, i % (N // groups)][i // (N // groups)][None]

    return jax.tree.map(read, in_groups(rows, groups))


def map_rows(function: Callable[[Any], T], rows: Any, width: int) -> T:
    """Apply, by chunks, a function that takes rows on the last axis and gives them on the first."""
    first = jax.tree.leaves(rows)[0]

    def apply(chunk: Any) -> T:
        return function(jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), chunk))

    return map_chunks(apply, rows, chunk_length(len(first), width, first))
