"""A pandas index as time: whether it is in order, what its step is, and which labels follow it."""

import importlib
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

# An index of numbers is evenly spaced if its longest step is within this factor of its shortest.
_EVEN = 1.001
_TIMES = ("integer", "floating", "mixed-integer-float", "datetime64", "timedelta64", "period")


def pandas() -> Any:
    """The pandas module. It is optional, so it is imported on first use."""
    return importlib.import_module("pandas")


def as_times(index: Any) -> Any:
    """Copy an index, and convert any times that it holds as text, objects or categories."""
    pd, index = pandas(), index.copy(deep=True)
    if isinstance(index, pd.CategoricalIndex):
        index = pd.Index(np.asarray(index), name=index.name)
    if index.dtype == object and index.nlevels == 1:
        index = index.infer_objects()
    if index.inferred_type not in ("date", "datetime", "string") or len(index) == 0:
        return index
    # "01/02/2020" has two readings. Prefer one that is sorted, and then one that is evenly spaced.
    readings = [reading for reading in _readings(index) if not reading.hasnans]
    for test in (lambda a: a.is_monotonic_increasing), (lambda a: step_of(a) is not None):
        readings = list(filter(test, readings)) or readings
    if len(readings) == 2 and step_of(readings[0]) and not readings[0].equals(readings[1]):
        return index  # The rows are in order and evenly spaced either way, so they stay text.
    return readings[0] if readings else index


def _readings(index: Any) -> Iterator[Any]:
    """Each way to read an index of text or date objects as times, with NaT where it fails."""
    pd = pandas()

    def read(**options: Any) -> Any:
        try:
            return pd.to_datetime(index, errors="coerce", **options)
        except ValueError:  # The offsets from UTC differ, as they do across a clock change.
            return pd.to_datetime(index, errors="coerce", utc=True, **options)

    if not (dates := read(format="ISO8601")).hasnans:
        yield dates
    elif index.inferred_type != "string":
        yield pd.to_datetime(index, utc=True)
    elif not (numbers := pd.to_numeric(index, errors="coerce")).hasnans:
        yield numbers
    elif index.str.fullmatch(r"\d{4}\W?Q[1-4]|Q[1-4]\W?\d{4}").all():
        year = index.str.extract(r"(\d{4}(?!\d))", expand=False)
        yield pd.PeriodIndex(year + index.str.extract(r"(Q\d)", expand=False), freq="Q")
    elif index.str.fullmatch(r"\d{4}\W?M\d\d?").all():
        yield pd.PeriodIndex(index.str.replace(r"\W?M", "-", regex=True), freq="M")
    elif index.str.fullmatch(r"\d{4}\W?W\d\d").all():
        mondays = index.str.replace(r"\W", "", regex=True) + "1"
        yield pd.to_datetime(mondays, format="%GW%V%u", errors="coerce")
    elif index.str.fullmatch(r"[A-Za-z]{3}-\d\d").all():
        yield read(format="%b-%y")
    elif index.str.contains(r"\d\d").all():
        for dayfirst in False, True:
            with warnings.catch_warnings(action="ignore"):
                layout = pd.tseries.api.guess_datetime_format(index[0], dayfirst=dayfirst)
            yield read(format=layout or "mixed", dayfirst=dayfirst)


def is_time(index: Any) -> bool:
    """Whether an index holds numbers, dates, durations or periods, and not names."""
    return index is not None and index.inferred_type in _TIMES


def _years(index: Any) -> Any:
    """The year in each label, if every one has a year."""
    years = index.str.extract(r"(?<!\d)((?:1[6-9]|20)\d\d)(?!\d)", expand=False)
    return None if years.hasnans else years.astype(int)


def check_order(index: Any, name: str) -> None:
    """Refuse an index whose times run backwards anywhere. Names may come in any order."""
    if index is None:
        return
    if index.nlevels > 1:
        raise ValueError(f"{name} has an index of several levels. Unstack it, to leave time alone.")
    if index.inferred_type in ("interval", "time"):
        remedy = "index.left" if index.inferred_type == "interval" else "dates or durations"
        raise ValueError(
            f"{name}'s index holds {index.inferred_type}s ({type(index).__name__}). Replace it by "
            f"{remedy}, or pass .to_numpy() to count each row as one step."
        )
    # Dates in a layout that is not understood still show their order by their years.
    times = _years(index) if index.inferred_type == "string" else index
    if not is_time(times) or times.is_monotonic_increasing:
        return
    if index.hasnans:
        raise ValueError(f"{name}'s index has no time at row {index.isna().argmax()}.")
    row = np.argmax(times[1:] < times[:-1])
    raise ValueError(
        f"{name}'s index is not sorted: {index[row + 1]} comes after {index[row]}. Call "
        ".sort_index() first, after pd.to_datetime if the index is text."
    )


def check_even(index: Any, name: str) -> None:
    """Refuse an index whose times are out of order, repeated or unevenly spaced."""
    check_order(index, name)
    if not is_time(index) or len(index) < 2 or step_of(index) is not None:
        return
    if index.has_duplicates:
        repeated = index[index.duplicated()][0]
        raise ValueError(f"{name}'s index repeats {repeated}. Merge those rows.")
    gaps, remedy = _gaps_and_remedy(index)
    raise ValueError(
        f"{name}'s index is not evenly spaced: it skips after {index[np.argmax(gaps)]}. Give it "
        f"a row for every step with {remedy}, use a model for irregular times, or pass "
        ".to_numpy() to count each row as one step."
    )


def _gaps_and_remedy(index: Any) -> tuple[np.ndarray, str]:
    """Which steps of an uneven index are too long, and the call that would fill them."""
    pd = pandas()
    if not isinstance(index, pd.DatetimeIndex):
        steps = np.diff(getattr(index, "asi8", None) if index.dtype.kind in "Om" else index)  # pyright: ignore[reportCallIssue, reportArgumentType]
        return steps > _EVEN * steps.min(), ".reindex(...)"
    clock = index.tz_localize(None)
    steps = clock[1:] - clock[:-1]
    if (months := _month_steps(clock)) is not None:
        exact = _follows(clock, offset := _monthly(clock, int(months.min())))
        call = f".asfreq(pd.DateOffset(months={offset.months}, day={offset.day}))"
        return months > months.min(), call if exact else '.resample("MS").mean()'
    shortest = steps[steps > pd.Timedelta(0)].min()
    if shortest == pd.Timedelta(days=1) and clock.day_of_week.max() < 5:
        days = np.asarray(clock, "M8[D]")
        return np.busday_count(days[:-1], days[1:]) > 1, '.asfreq("B")'
    exact = not (steps % shortest).to_numpy().any()
    step = shortest if exact else steps.median()
    offset = pd.tseries.frequencies.to_offset(step)
    text = f"{step.days}D" if step.days and not step.seconds else offset.freqstr
    return steps > shortest, f'.asfreq("{text}")' if exact else f'.resample("{text}").mean()'


def step_of(index: Any) -> Any:
    """The step of an evenly spaced index of times, or None if it has none.

    For dates it is a `Timedelta` where the step is elapsed time, and a pandas offset where it
    follows the calendar and the local clock. For periods it is a count of their base unit.
    """
    pd = pandas()
    if not is_time(index) or not index.is_monotonic_increasing or index.has_duplicates:
        return None
    if isinstance(index, pd.DatetimeIndex):
        return _step_of_dates(index)
    if isinstance(index, pd.PeriodIndex):
        return index.freq.n if len(index) == 1 else step_of(pd.Index(index.asi8))
    if len(index) < 2:
        return getattr(index, "step", None)
    steps = index[1:] - index[:-1]
    if steps.max() > _EVEN * steps.min():
        return None
    return steps.min() if index.dtype.kind in "iu" else (index[-1] - index[0]) / len(steps)


def _step_of_dates(index: Any) -> Any:
    """Try the stated frequency, then calendar rules, then the local clock, then elapsed time."""
    pd = pandas()
    if index.freq is not None:
        elapsed = isinstance(index.freq, pd.offsets.Tick) and index.freq.rule_code != "D"
        return pd.Timedelta(index.freq) if elapsed else index.freq
    if len(index) < 2:
        return None
    clock, elapsed = _local_clock(index), step_of(index - index[0])
    inferred = pd.DatetimeIndex(clock, freq="infer").freq
    months = _month_steps(clock)
    monthly = _monthly(clock, int(months[0])) if months is not None and not np.ptp(months) else None
    if inferred is not None and not isinstance(inferred, pd.offsets.Tick | pd.offsets.Day):
        return inferred
    if monthly is not None and _follows(clock, monthly):
        return monthly
    for twice_a_month in pd.offsets.SemiMonthBegin(), pd.offsets.SemiMonthEnd():
        if elapsed is None and (clock[:-1] + twice_a_month == clock[1:]).all():
            return twice_a_month
    on_clock = step_of(clock - clock[0])
    if on_clock is not None and (elapsed is None or on_clock >= pd.Timedelta(days=1)):
        return pd.tseries.frequencies.to_offset(on_clock)
    # One row a month counts as monthly even if its day wanders, as the middle of a month does.
    return monthly if elapsed is None else elapsed


def _local_clock(index: Any) -> Any:
    """The dates in local time, without their zone.

    If a clock change skipped the usual time of day, that row is moved back to the usual time.
    """
    clock = index.tz_localize(None)
    if index.tz is None:
        return clock
    usual = clock.normalize() + (clock - clock.normalize()).value_counts().idxmax()
    return usual if _in_zone(usual, index.tz).tz_localize(None).equals(clock) else clock


def _in_zone(clock: Any, zone: Any) -> Any:
    """Attach a zone to local times. A skipped time moves forward; a repeated one is the first."""
    return clock.tz_localize(zone, ambiguous=np.ones(len(clock), bool), nonexistent="shift_forward")


def _month_steps(clock: Any) -> np.ndarray | None:
    """The months from each date to the next; None unless each step is close to whole months."""
    months = np.diff(np.asarray(12 * clock.year + clock.month, int))
    days = np.asarray((clock[1:] - clock[:-1]).days)
    return months if months.min() > 0 and (np.abs(days - 30.44 * months) < 8).all() else None


def _monthly(clock: Any, months: int) -> Any:
    """An offset of whole months, to the usual day of the month or to the end of a shorter one."""
    day = 31 if clock.is_month_end.all() else int(np.bincount(clock.day).argmax())
    return pandas().DateOffset(months=months, day=day)


def _follows(clock: Any, monthly: Any) -> bool:
    """Whether every date falls on the offset's day of the month."""
    return bool((clock.day == np.minimum(monthly.day, clock.days_in_month)).all())


def following(index: Any, steps: int) -> Any:
    """The labels of the steps after an index; their row numbers, if it has no even step."""
    pd, step, counts = pandas(), step_of(index), np.arange(1, steps + 1)
    if step is None:
        return pd.RangeIndex(len(index), len(index) + steps)
    if isinstance(index, pd.PeriodIndex):
        ordinals = index.asi8[-1] + step * counts
        return pd.PeriodIndex.from_ordinals(ordinals, freq=index.freq, name=index.name)
    if not isinstance(index, pd.DatetimeIndex):
        return pd.Index(index[-1] + step * counts, name=index.name)
    elapsed = isinstance(step, pd.Timedelta)
    last = (index if elapsed else _local_clock(index))[-1]
    dates = pd.date_range(last + step, periods=steps, freq=step, name=index.name)
    return dates if elapsed or index.tz is None else _in_zone(dates, index.tz)


def as_index(times: Any) -> Any:
    """Convert the user's `times=` to a pandas index."""
    native = hasattr(times, "iloc") or isinstance(times, pandas().Index)
    index = as_times(pandas().Index(times if native else np.asarray(times)))
    # polars hands its dates to NumPy in UTC.
    zone = getattr(getattr(times, "dtype", None), "time_zone", None)
    return index if zone is None else index.tz_localize("UTC").tz_convert(zone)


def as_clock(times: Any) -> Any:
    """Convert times to a JAX or NumPy array of numbers, of durations, or of dates in UTC."""
    if isinstance(times, jax.Array):
        return times
    if getattr(getattr(times, "dtype", None), "tz", None) is not None:
        return np.asarray(times, f"M8[{times.dtype.unit}]")
    array = np.asarray(times)
    if array.dtype.kind not in "OUT" or array.ndim != 1:
        return array
    index = as_times(pandas().Index(array))
    index = index.to_timestamp() if index.inferred_type == "period" else index
    return as_clock(index) if is_time(index) else array


def seconds(times: Any) -> Any:
    """Dates and durations as seconds, counting dates from 1970; numbers as they are."""
    if times.dtype.kind not in "mM":
        return times
    return (times - np.zeros((), times.dtype)) / np.timedelta64(1, "s")
