"""Read the measurements and the inputs of a fit into padded arrays, and keep their labels."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core.ownership import owned
from jaxkf.core.precision import Exact, eps, transformed
from jaxkf.core.printing import concrete
from jaxkf.core.sharding import is_sharded, placed_like
from jaxkf.data.arrays import as_array, namespace
from jaxkf.data.labels import NO_LABELS, Labels, is_labelled, match_columns, match_rows
from jaxkf.data.series import padded, read_members
from jaxkf.data.time_axis import as_index, check_order, is_time
from jaxkf.data.timeline import Timeline
from jaxkf.kalman.problem import as_measurements

Mode = Literal["one", "shared", "each"]
"""A fit is of one series, of many that share parameters, or of each of many on its own."""

# A list of more vectors than this, none of them longer, looks like the rows of one series.
_ROW_LIKE = 12


class Inputs(eqx.Module, Exact):
    """A tree of arrays with a row for each series. Integers may be indices, so are not cast."""

    tree: Any


class FitData(eqx.Module):
    """The B series of a fit, padded with NaN to T rows."""

    z: Float[Array, "B T m"]
    lengths: Any
    """The number of rows (B,) before the padding; None if no series was padded."""
    inputs: Inputs
    mode: Mode = eqx.field(static=True)
    resolution: float = eqx.field(static=True)
    """The relative precision of the dtype in which the measurements were given."""
    magnitude: Any = None
    """If z holds differences, the largest absolute value (B, m) of the original measurements."""

    def take(self, rows: Any) -> "FitData":
        """The data of some of the series."""
        return jax.tree.map(lambda a: a[rows], self)

    def count(self) -> Float[Array, ""]:
        """The number of entries that are not missing."""
        return namespace(self.z).isfinite(self.z).sum(dtype=self.z.dtype)

    def rounding(self) -> Float[Array, "B m"]:
        """The largest rounding error in each column of each series."""
        magnitude = largest(self.z) if self.magnitude is None else self.magnitude
        return max(self.resolution, eps(self.z)) * magnitude

    def timeline(self, labels: Labels) -> Timeline:
        """The index and the length of each series."""
        labels = labels if labels.matched else NO_LABELS
        if not concrete(self.lengths):
            return Timeline((labels.index_of(0),), (self.z.shape[1],))
        lengths = tuple(np.asarray(self.lengths, int).tolist())
        return Timeline(tuple(map(labels.index_of, range(len(lengths)))), lengths)


def largest(z: Float[Array | np.ndarray, "B T m"]) -> Any:
    """The largest absolute value in each column of each series."""
    return abs(z).max(1, where=namespace(z).isfinite(z), initial=0)


def _holds_series(z: Any, each: bool) -> bool:
    """Whether z is a list or dict of series.

    `fit` reads nested lists as the rows of one series, and a list of arrays as many series.
    """
    if not isinstance(z, list | tuple):
        return isinstance(z, Mapping)
    shapes = {np.shape(member) for member in z if hasattr(member, "__array__")} - {()}
    if not each and len(z) > _ROW_LIKE and len(shapes) == 1:
        (shape,) = shapes
        if len(shape) == 1 and shape[0] <= _ROW_LIKE:
            raise ValueError(
                f"z is a list of {len(z)} arrays of length {shape[0]}. If they are the rows of one "
                "series, pass np.stack(z). If each is a series, pass kf.pad_series(z)."
            )
    return each or bool(shapes)


def read(z: Any, *, each: bool, like: Labels = NO_LABELS) -> tuple[FitData, Labels]:
    """Copy the measurements into a `FitData` that has no inputs yet, and give their labels too.

    Args:
        z: as for `fit`, or for `fit_each` if `each` is true.
        each: whether each series is fitted on its own.
        like: the labels of an earlier fit. Named columns and series are put in its order.
    """
    lengths = None
    if _holds_series(z, each):
        members, labels = read_members(z, "Series")
        z, lengths = padded(members), np.array([len(member) for member in members])
    elif (labels := Labels.of(z)) is not NO_LABELS and each:
        z = as_array(z, "z").reshape(len(z), -1).T[..., None]
        labels = Labels(labels.index, None, labels.columns)
    elif isinstance(z, list | tuple) and len({np.shape(row)[:1] for row in z}) > 1:
        raise ValueError(
            "z must be rectangular, as nested lists are the rows of one series. For series of "
            "unequal lengths, pass a list of arrays or kf.pad_series(z)."
        )
    if not isinstance(labels.index, tuple):
        check_order(labels.index, "z")
    z, resolution = as_measurements(z)
    if z.ndim not in ((3,) if each else (1, 2, 3)) or 0 in z.shape:
        fits = "(B, T, m)" if each else "(T,), (T, m) or (B, T, m)"
        hint = " For series of one column, pass z[..., None]." * (each and z.ndim == 2)
        raise ValueError(f"z must have shape {fits}, and not be empty; got {z.shape}.{hint}")
    mode = "each" if each else "shared" if z.ndim == 3 else "one"
    if mode == "one":
        shape = 1, len(z), -1
        # JAX would compile this reshape for each length.
        on_host = concrete(z) and not is_sharded(z) and not transformed()
        z = placed_like(np.reshape(np.asarray(z), shape), z) if on_host else z.reshape(shape)
    data, labels = _in_order(FitData(z, lengths, Inputs(None), mode, resolution), labels, like)
    return jax.tree.map(owned, data), labels


def _in_order(data: FitData, labels: Labels, like: Labels) -> tuple[FitData, Labels]:
    """Reorder the columns by name to match `like`, and the series too if each has its own fit."""
    if isinstance(order := match_columns(like.columns, labels.columns, "z"), list):
        data = dataclasses.replace(data, z=data.z[..., order])
        labels = dataclasses.replace(labels, columns=like.columns)
    series = like.series if data.mode == "each" else None
    if isinstance(order := match_columns(series, labels.series, "z"), list):
        data = data.take(np.array(order))
        index = tuple(map(labels.index_of, order)) if type(labels.index) is tuple else labels.index
        labels = dataclasses.replace(labels, index=index, series=series)
    return data, labels


def _is_array(node: Any) -> bool:
    """In a tree of inputs, a list counts as an array. Tuples and dicts are branches."""
    return isinstance(node, list)


def input_columns(inputs: Any) -> tuple[Any, ...]:
    """The column names of each array in a tree of inputs."""
    return tuple(Labels.of(leaf).columns for leaf in jax.tree.leaves(inputs, is_leaf=_is_array))


def with_inputs(data: FitData, inputs: Any, labels: Labels, columns: tuple = ()) -> FitData:
    """Add the user's `inputs=` to the data, with a leading axis over the series.

    The rows of a table are matched to the times of a single series, or to the names of many. Its
    columns are put in the order of `columns`, which `input_columns` gave for the original fit.
    """
    leaves, structure = jax.tree.flatten(inputs, is_leaf=_is_array)
    arrays, B = [], len(data.z)
    for leaf, names in zip(leaves, (*columns, *[None] * len(leaves)), strict=False):
        own = Labels.of(leaf)
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if own is not NO_LABELS and array.dtype == object:
            array = as_array(leaf, "inputs")
        if own.columns:
            array = array[..., match_columns(names, own.columns, "inputs", measured=False)]
        if is_labelled(own.index):
            array = array[_rows_of_inputs(own.index, data.mode, labels)]
        if data.mode != "one" and array.shape[:1] != (B,):
            raise ValueError(f"inputs must have one row for each of {B} series; got {array.shape}.")
        arrays.append(owned(array[None] if data.mode == "one" else array))
    return dataclasses.replace(data, inputs=Inputs(jax.tree.unflatten(structure, arrays)))


def _rows_of_inputs(index: Any, mode: Mode, labels: Labels) -> Any:
    """Which rows of a table of inputs belong to the series, or to the steps of a single one."""
    if mode != "one":
        names = None if labels.series is None else as_index(labels.series)
        return match_rows(names, index, "inputs")
    if is_time(index) and labels.index is None:
        check_order(index, "inputs")
    # An index of names that z does not share labels something other than the time steps.
    over_time = labels.index is not None and (is_time(index) or index.isin(labels.index).any())
    return match_rows(labels.index if over_time else None, index, "inputs")
