"""The indexes and column names of tables, as plain values. Only such files need pandas."""

import datetime
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkf.data.time_axis import pandas

_Parts = tuple[str, dict[str, Any]]


def describe(node: Any) -> _Parts | None:
    """The kind of a label and the arguments of its entry in `BUILDERS`; None for other objects."""
    if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "mM":
        return "times", {"ticks": node.astype(np.int64), "dtype": str(node.dtype)}
    if isinstance(node, np.str_):
        return "text", {"object": str(node)}
    if type(node) is datetime.timedelta:
        return "timedelta", {k: getattr(node, k) for k in ("days", "seconds", "microseconds")}
    if isinstance(node, datetime.tzinfo):
        return _describe_zone(node)
    if isinstance(node, np.busdaycalendar):
        return "calendar", {"weekmask": node.weekmask, "holidays": node.holidays}
    if type(node) is datetime.datetime:
        return "datetime", {"text": node.replace(tzinfo=None).isoformat(), "zone": node.tzinfo}
    if isinstance(node, datetime.date | datetime.time) and not hasattr(node, "timestamp"):
        return type(node).__name__, {"text": node.isoformat()}
    return _describe_pandas(node, sys.modules["pandas"]) if "pandas" in sys.modules else None


def _describe_zone(zone: Any) -> _Parts | None:
    """Describe a time zone by its IANA name, or else as a fixed offset from UTC."""
    if type(zone).__module__.startswith("dateutil") and hasattr(zone, "_filename"):
        return "zone", {"name": "dateutil/" + zone._filename.rpartition("zoneinfo/")[2]}
    if (name := getattr(zone, "key", None) or getattr(zone, "zone", None)) is not None:
        return "zone", {"name": name}
    if (offset := zone.utcoffset(None)) is None:
        return None
    name = zone.tzname(None)
    default = name is None or name == datetime.timezone(offset).tzname(None)
    return "fixed zone", {"offset": offset, "name": None if default else name}


def _describe_pandas(node: Any, pd: Any) -> _Parts | None:
    if isinstance(node, pd.RangeIndex):
        return "RangeIndex", {k: getattr(node, k) for k in ("start", "stop", "step", "name")}
    if isinstance(node, pd.MultiIndex):
        levels = [node.get_level_values(i) for i in range(node.nlevels)]
        return "MultiIndex", {"arrays": levels}
    if isinstance(node, pd.PeriodIndex):
        return "PeriodIndex", {"ordinals": node.asi8, "freq": node.freq, "name": node.name}
    if isinstance(node, pd.DatetimeIndex | pd.TimedeltaIndex):
        zone = getattr(node, "tz", None)
        times = (node if zone is None else node.tz_convert(None)).to_numpy()
        return "TimeIndex", {"times": times, "zone": zone, "freq": node.freq, "name": node.name}
    if isinstance(node, pd.Index):
        plain = isinstance(node.dtype, np.dtype) and node.dtype.kind != "O"
        values = node.to_numpy() if plain else node.tolist()
        return "Index", {"data": values, "dtype": str(node.dtype), "name": node.name}
    if isinstance(node, pd.Series):
        return "Series", {"data": pd.Index(node), "index": node.index, "name": node.name}
    if isinstance(node, pd.Timestamp | pd.Timedelta | pd.Period):
        return "label", {"index": pd.Index([node])}
    if isinstance(node, pd.offsets.BaseOffset):
        options = node.kwds | ({"normalize": True} if node.normalize else {})
        if options.get("calendar") is not None:
            # The calendar already holds the holidays, and pandas would add them a second time.
            options |= {"holidays": None}
        return "offset", {"kind": type(node).__name__, "n": node.n, "options": options}
    return None


def _time_index(times: np.ndarray, zone: Any, freq: Any, name: Any) -> Any:
    index = pandas().Index(times, name=name)
    index = index if zone is None else index.tz_localize("UTC").tz_convert(zone)
    return type(index)(index, freq=freq)


def _offset(kind: str, n: int, options: dict[str, Any]) -> Any:
    offsets = pandas().offsets
    if not issubclass(cls := getattr(offsets, kind), offsets.BaseOffset):
        raise ValueError(f"{kind} is no frequency")
    return cls(n, **options)


def _times(ticks: Any, dtype: str) -> Any:
    if np.dtype(dtype).kind not in "mM":
        raise ValueError(f"{dtype} is no time")
    return ticks.astype(dtype)


BUILDERS: dict[str, Callable[..., Any]] = {
    "times": _times,
    "text": str,
    "timedelta": datetime.timedelta,
    "zone": lambda name: pandas().DatetimeTZDtype(tz=name).tz,
    "fixed zone": lambda offset, name: datetime.timezone(offset, *([] if name is None else [name])),
    "calendar": lambda weekmask, holidays: np.busdaycalendar(weekmask, holidays),
    "datetime": lambda text, zone: datetime.datetime.fromisoformat(text).replace(tzinfo=zone),
    "date": lambda text: datetime.date.fromisoformat(text),
    "time": lambda text: datetime.time.fromisoformat(text),
    "RangeIndex": lambda name, **bounds: pandas().RangeIndex(**bounds, name=name),
    "MultiIndex": lambda arrays: pandas().MultiIndex.from_arrays(arrays),
    "PeriodIndex": lambda ordinals, freq, name: pandas().PeriodIndex.from_ordinals(
        ordinals, freq=freq, name=name
    ),
    "TimeIndex": _time_index,
    "Index": lambda data, dtype, name: pandas().Index(data, dtype, name=name, tupleize_cols=False),
    "Series": lambda data, index, name: pandas().Series(data, index, name=name),
    "label": lambda index: index[0],
    "offset": _offset,
}
