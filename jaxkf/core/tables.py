"""The labels of tables. pandas is imported only by those who pass or ask for one."""

import dataclasses
import sys
from typing import Any

import numpy as np


def is_pandas(value: Any) -> bool:
    """Whether a value is a Series or a DataFrame."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def is_polars(value: Any) -> bool:
    """Whether a value is a polars Series or DataFrame."""
    polars = sys.modules.get("polars")
    return polars is not None and isinstance(value, polars.Series | polars.DataFrame)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Labels:
    """The index and the column names of a table, where it had them."""

    index: Any = None
    columns: tuple[Any, ...] | None = None

    def __repr__(self) -> str:
        return f"Labels(columns={self.columns})"

    @staticmethod
    def of(value: Any) -> "Labels":
        if is_polars(value) and hasattr(value, "columns"):
            return Labels(None, tuple(value.columns))
        if not is_pandas(value):
            return NO_LABELS
        names = tuple(value.columns) if value.ndim == 2 else (value.name,)
        return Labels(_as_times(value.index), None if names == (None,) else names)


NO_LABELS = Labels()


class Unseen(Labels):
    """Labels that all compare equal, so that other ones compile nothing. Only Python reads them."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unseen)

    def __hash__(self) -> int:
        return 0


def _as_times(index: Any) -> Any:
    """The index, with dates that are held as objects or as ISO text made dates."""
    import pandas as pd

    if index.inferred_type in ("date", "datetime", "string"):
        dates: Any = pd.to_datetime(index, format="ISO8601", errors="coerce")
        return index if dates.hasnans else dates
    return index


def spacing(index: Any) -> Any:
    """The step of an evenly spaced index, or None if it holds names and not times."""
    import pandas as pd

    if index.nlevels > 1:
        raise ValueError("z has an index of several levels. Unstack it, to leave time alone.")
    if index.inferred_type in ("string", "categorical", "mixed") or len(index) < 2:
        return getattr(index, "freq", None)
    if index.has_duplicates:
        raise ValueError(f"z's index repeats {index[index.duplicated()][0]}. Merge those rows.")
    if not index.is_monotonic_increasing:
        raise ValueError("z's index is not sorted. Call z.sort_index() first.")
    if isinstance(index, pd.DatetimeIndex) and (
        step := pd.DatetimeIndex(index, freq=index.freq or "infer").freq
    ):
        return step
    periods = isinstance(index, pd.PeriodIndex)
    steps: Any = np.diff(index.asi8) if periods else index[1:] - index[:-1]  # pyright: ignore[reportAttributeAccessIssue]
    step: Any = steps.min()
    uneven = steps > step * 1.001
    if uneven.any():
        raise ValueError(
            f"z's index is not evenly spaced: it skips after {index[np.argmax(uneven)]}. Add the "
            "missing rows with z.asfreq(...) or z.reindex(...), use a model for irregular times, "
            "or pass z.to_numpy() to count each row as one step."
        )
    return step


def index_after(index: Any, steps: int) -> Any:
    """The labels of the steps that follow an index."""
    import pandas as pd

    step = spacing(index)
    if step is None:
        return pd.RangeIndex(len(index), len(index) + steps)
    if isinstance(step, pd.offsets.BaseOffset) and isinstance(index, pd.DatetimeIndex):
        return pd.date_range(index[-1], periods=steps + 1, freq=step, name=index.name)[1:]
    return pd.Index([index[-1] + k * step for k in range(1, steps + 1)], name=index.name)


def seconds(times: Any) -> Any:
    """Dates and durations as seconds; other times as they are."""
    if getattr(getattr(times, "dtype", None), "kind", "") not in ("M", "m"):
        return times
    # A time zone would make NumPy give objects.
    array = np.asarray(times, f"{times.dtype.kind}8[ns]" if hasattr(times.dtype, "tz") else None)
    return (array - np.zeros((), array.dtype)) / np.timedelta64(1, "s")
