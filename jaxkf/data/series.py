"""Read a list or dict of series, or of demonstrations, as arrays with matching columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxkf.data.arrays import as_array
from jaxkf.data.labels import Labels, is_pandas, match_columns, match_rows
from jaxkf.data.time_axis import check_order, pandas


def read_members(collection: Any, noun: str) -> tuple[list[Any], Labels]:
    """The array of each member, and the labels of them all.

    Named columns are put in the order of the first member that has names. An error uses `noun` to
    name the member at fault, as in "Series 2" or "Demonstration 'left'".
    """
    keyed = isinstance(collection, Mapping)
    members = dict(collection) if keyed else dict(enumerate(collection))
    arrays, indexes, names, columns = [], [], [], None
    for key, member in members.items():
        name, labels = f"{noun} {key!r}", Labels.of(member)
        array = as_array(member, name)
        check_order(labels.index, name)
        if array.ndim == 2 and labels.columns:
            columns = columns or labels.columns
            array = array[:, match_columns(columns, labels.columns, name)]
        arrays.append(array)
        indexes.append(labels.index)
        names.extend(labels.columns or () if array.ndim == 1 else ())
    series = tuple(members if keyed else names)
    named = len(set(series)) == len(members)
    index = _with_row_numbers(indexes, arrays)
    return arrays, Labels(index, columns, series if named else None, listed=not keyed)


def rows_like(table: Any, value: Any, name: str) -> Any:
    """Read a value that has a row for each row of a table. Two pandas objects match by index."""
    array = as_array(value, name)
    if not (is_pandas(table) and is_pandas(value)):
        return array
    return array[match_rows(Labels.of(table).index, Labels.of(value).index, name)]


def _with_row_numbers(indexes: list[Any], arrays: list[Any]) -> tuple[Any, ...] | None:
    """Give row numbers to the members that have no index; None if no member has one."""
    if all(index is None for index in indexes):
        return None
    pairs = zip(indexes, arrays, strict=True)
    return tuple(pandas().RangeIndex(len(a)) if index is None else index for index, a in pairs)


def padded(arrays: list[Any]) -> Any:
    """Stack arrays (T,) or (T, m) as (B, T, m), with NaN after the end of the shorter ones."""
    widths = {a.shape[1:] or (1,) for a in arrays if a.size}
    if len(widths) != 1 or any(a.ndim not in (1, 2) for a in arrays):
        shapes = sorted({a.shape for a in arrays})[:5]
        raise ValueError(f"Each series must have shape (T,) or (T, m), with one m; got {shapes}.")
    T, (m,) = max(map(len, arrays)), widths.pop()
    dtype = np.float32 if all(a.dtype == np.float32 for a in arrays) else np.float64
    stack = np.full((len(arrays), T, m), np.nan, dtype)
    for row, array in zip(stack, arrays, strict=True):
        row[: len(array)] = np.reshape(np.asarray(array), (len(array), m))
    return stack


def pad_series(series: Any) -> Float[np.ndarray, "B T m"]:
    """Stack series of unequal lengths, by ending the shorter ones in NaN.

    Args:
        series: a list or a dict of series, each (T,) or (T, m). The columns of tables are matched
            by name. Each series starts at row 0, whatever its dates.

    Returns:
        One array (B, T, m), where T is the length of the longest series.

    >>> import jaxkf as kf
    >>> kf.pad_series([[1, 2], [3]])[..., 0]
    array([[ 1.,  2.],
           [ 3., nan]])
    """
    return padded(read_members(series, "Series")[0])
