"""Read the index and the column names of any table, and match those of two tables.

pandas is imported only for users who pass or ask for a pandas object. Tables of other libraries,
such as polars and Arrow, are read through narwhals; they have column names but no index.
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxkf.data.time_axis import as_times


def is_pandas(value: Any) -> bool:
    """Whether a value is a pandas Series or DataFrame."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def _schema(value: Any) -> Any:
    """The names and dtypes of the columns of a table that is not pandas', or else None."""
    if isinstance(value, np.ndarray | np.generic | jax.Array | list | tuple | int | float | None):
        return None
    import narwhals

    table = narwhals.from_native(value, eager_only=True, pass_through=True)
    return table.schema if isinstance(table, narwhals.DataFrame) else None


def text_columns(value: Any) -> list[Any]:
    """The columns that hold text or dates. Beside numbers, polars would turn dates into numbers."""
    if not is_pandas(value):
        schema = _schema(value) or {}
        numbers = ("Boolean", "Unknown")  # A column of nulls alone has no known dtype.
        return [c for c, kind in schema.items() if not (kind.is_numeric() or str(kind) in numbers)]
    from pandas.api.types import infer_dtype

    return [
        value.columns[i]
        for i, dtype in enumerate(value.dtypes if value.ndim == 2 else ())
        if dtype.kind not in "fiub"
        and infer_dtype(value.iloc[:, i]).startswith(("string", "date", "time", "period"))
    ]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Labels:
    """The labels of one table, or of many series. Each is None where the data had none."""

    index: Any = None
    """A pandas index of the rows; for a list of series, a tuple with the index of each."""
    columns: tuple[Any, ...] | None = None
    """The name of each measured column."""
    series: tuple[Any, ...] | None = None
    """The name of each series, where there are many."""
    listed: bool = False
    """Whether the series came in a list. Results then number them, whatever their names."""
    matched: bool = True
    """Whether regressors and times were matched by this index. False only in a file of format 1."""

    def __repr__(self) -> str:
        return f"Labels(columns={self.columns}, series={self.series})"

    @staticmethod
    def of(value: Any) -> "Labels":
        """The labels of a table or a Series. An index of dates as text is read as dates."""
        if not is_pandas(value):
            return NO_LABELS if (schema := _schema(value)) is None else Labels(None, tuple(schema))
        names = tuple(value.columns) if value.ndim == 2 else (value.name,)
        return Labels(as_times(value.index), None if names == (None,) else names)

    def index_of(self, series: int | None) -> Any:
        """The index of the series at this position, which all the series may share."""
        return self.index[series or 0] if isinstance(self.index, tuple) else self.index


NO_LABELS = Labels()


class OpaqueLabels(Labels):
    """Labels for a static field of a module that is passed to compiled functions.

    They all compare equal, so data with other labels reuse the same program. Traced code must
    therefore never read them.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpaqueLabels)

    def __hash__(self) -> int:
        return 0


def is_labelled(index: Any) -> bool:
    """Whether an index holds real labels, and not pandas' default of 0, 1, 2, ..."""
    if index is None:
        return False
    return index.dtype.kind not in "iu" or not np.array_equal(index, np.arange(len(index)))


def find_rows(wanted: Any, available: Any, name: str) -> np.ndarray:
    """The position of each wanted label in the index of the table `name`, or -1 if it has none."""
    if available.equals(wanted):
        return np.arange(len(wanted))
    if available.has_duplicates:
        twice = available[available.duplicated()][0]
        raise ValueError(f"{name} has several rows for {twice}. Merge those rows.")
    if wanted.has_duplicates:
        raise ValueError(
            f"The data's index repeats {wanted[wanted.duplicated()][0]}, so the rows of {name} "
            "cannot be matched to it. Give both one index, or pass .to_numpy()."
        )
    if wanted.dtype.kind != "f" or available.dtype.kind not in "fiu" or len(wanted) < 2:
        return available.get_indexer(wanted)
    # Times that were computed in two ways, as 0.1 + 0.2 and 0.3 are, differ by rounding.
    order, near = np.argsort(available), 1e-6 * np.abs(np.diff(wanted)).min()
    positions = available[order].get_indexer(wanted, method="nearest", tolerance=near)
    return np.where(positions < 0, -1, np.asarray(order)[positions])


def check_found(positions: np.ndarray, wanted: Any, available: Any, name: str) -> np.ndarray:
    """Return the positions from `find_rows`, or raise an error that names a missing label."""
    if (positions < 0).any():
        span = f"from {available[0]} to {available[-1]}" if len(available) else "nowhere"
        kinds = f" Its index holds {available.dtype}, and {wanted.dtype} is needed."
        raise ValueError(
            f"{name} has no row for {wanted[np.argmax(positions < 0)]}; its index runs {span}."
            + kinds * (available.inferred_type != wanted.inferred_type)
            + " Rows are matched by their labels. To take them by position, pass .to_numpy()."
        )
    return positions


def match_rows(wanted: Any, available: Any, name: str) -> np.ndarray | slice:
    """The rows of the table `name` for the index `wanted`; all of them if neither has labels."""
    if wanted is None or available is None or not (is_labelled(wanted) or is_labelled(available)):
        return slice(None)
    return check_found(find_rows(wanted, available, name), wanted, available, name)


def match_columns(
    wanted: Sequence[Any] | None, available: Sequence[Any] | None, name: str, measured: bool = True
) -> list[int] | slice:
    """The positions of the wanted columns in the table `name`; all of them if either has no names.

    If the table is `measured` and has one column, its name is ignored: a model that was fitted to
    one series is often applied to a series of another name.
    """
    if wanted is None or available is None or tuple(wanted) == tuple(available):
        return slice(None)
    if measured and len(wanted) == len(available) == 1:
        return slice(None)
    if set(wanted) != set(available) or not len(set(wanted)) == len(wanted) == len(available):
        raise ValueError(
            f"{name} must have the columns {list(wanted)}, each once; got {list(available)}. To "
            "take columns by position, pass .to_numpy()."
        )
    position = {label: i for i, label in enumerate(available)}
    return [position[label] for label in wanted]


def entry_names(value: Any) -> tuple[str, ...] | None:
    """The names of a table's columns, or of the entries of a Series, if they are text."""
    is_row = is_pandas(value) and value.ndim == 1
    names = tuple(value.index) if is_row else Labels.of(value).columns
    return names if names and all(isinstance(name, str) for name in names) else None


def refuse_other_order(
    wanted: Sequence[Any] | None, given: Sequence[Any] | None, name: str
) -> None:
    """Raise if entries that will be read by position have the wanted names in another order."""
    pairs = zip(wanted or (), given or (), strict=False)
    if wanted and given and any(a != b and b in wanted for a, b in pairs):
        raise ValueError(
            f"{name} has its entries in the order {list(given)}, where {list(wanted)} is needed. "
            "Reorder them."
        )


def position_of(choice: Any, names: Sequence[Any] | None, count: int, argument: str) -> int:
    """The position among `count` columns or series of `choice`: a name, or else a number."""
    if names is not None and choice in names:
        if names.count(choice) > 1:
            raise ValueError(f"{argument}={choice!r} is the name of several. Choose by number.")
        return names.index(choice)
    if isinstance(choice, int | np.integer) and -count <= choice < count:
        return int(choice) % count
    named = f", or one of {list(names[:10])}{' ...' * (count > 10)}" if names else ""
    raise ValueError(f"{argument} must be a number from 0 to {count - 1}{named}; got {choice!r}.")
