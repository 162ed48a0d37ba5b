"""The labels that follow an index, and the indexes that are refused."""

import datetime
import re

import numpy as np
import pandas as pd
import pytest
from models import NILE

import jaxkf as kf

LEVEL, Z = kf.models.local_level(), kf.datasets.nile()


def months(first, step=1):
    return pd.DatetimeIndex(
        [pd.Timestamp(first) + pd.DateOffset(months=step * k) for k in range(103)]
    )


def bare(index):
    """The index without its `freq`, as it comes from a file."""
    return pd.DatetimeIndex(list(index))


def santiago(last):
    """Midnights, of which 8 September 2024 has none."""
    days = pd.date_range(end=last, periods=103)
    return days.tz_localize("America/Santiago", nonexistent="shift_forward")


# The first hundred labels are fitted, and the last three must be those of the forecast.
CONTINUED = {
    "periods of 15 minutes": pd.period_range(end="2024-01-02 15:30", periods=103, freq="15min"),
    "periods of 2 months": pd.period_range("2001-01", periods=103, freq="2M"),
    "periods of 6 hours": pd.period_range("2001-01-01", periods=103, freq="6h"),
    "every other quarter": pd.period_range("1950Q1", periods=206, freq="Q")[::2],
    "the 15th": months("2001-01-15"),
    "the 30th": months("2000-11-30").map(lambda t: t.replace(day=min(30, t.days_in_month))),
    "quarters on the 15th at noon": months("2001-02-15 12:00", 3),
    "years in June": months("1901-06-20", 12),
    "the 15th in a zone": months("2001-01-15").tz_localize("Europe/Paris"),
    "third Fridays": bare(pd.date_range("2001", periods=103, freq="WOM-3FRI")),
    "a midnight ahead is skipped": santiago("2024-09-09"),
    "the last midnight was skipped": santiago("2024-09-11"),
    "an earlier midnight was skipped": santiago("2024-10-01"),
    "days into summer time": bare(pd.date_range(end="2024-04-02", periods=103, tz="Europe/Paris")),
    "hours into winter time": bare(
        pd.date_range(end="2024-10-27 03:00", periods=103, freq="h", tz="Europe/Paris")
    ),
    "durations": pd.timedelta_range(0, periods=103, freq="20ms"),
    "unsigned": pd.Index(np.arange(5, 211, 2, dtype=np.uint32)),
}


@pytest.mark.parametrize("name", CONTINUED)
def test_a_forecast_has_the_next_labels(name):
    index = CONTINUED[name]
    ahead = kf.fit(LEVEL, pd.Series(Z, index[:100])).forecast(3).to_frame()
    assert list(ahead.index) == list(index[100:])


DAYS = pd.date_range("2020-01-01", periods=103)
LAYOUTS = ["%Y-%m-%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%y", "%d %b %Y", "%Y%m%d"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dates_as_text(layout):
    z = pd.Series(Z, DAYS[:100].strftime(layout))
    assert list(kf.fit(LEVEL, z).forecast(3).to_frame().index) == list(DAYS[100:])
    with pytest.raises(ValueError, match="not sorted"):
        kf.fit(LEVEL, z[::-1])


@pytest.mark.parametrize(
    "layout, freq",
    [("%Y Q%q", "Q"), ("Q%q-%Y", "Q"), ("%YM%m", "M"), ("%b-%y", "M"), ("%G-W%V", "W-SUN")],
)
def test_periods_as_text(layout, freq):
    periods = pd.period_range("2001-01-01", periods=101, freq=freq)
    z = pd.Series(Z, (periods if freq == "Q" else periods.start_time)[:100].strftime(layout))
    following = kf.fit(LEVEL, z).forecast(1).to_frame().index[0]
    assert following in (periods[100], periods[100].start_time)
    with pytest.raises(ValueError, match="not sorted"):
        kf.fit(LEVEL, z[::-1])


def test_dates_twice_a_month():
    dates = pd.DatetimeIndex(pd.date_range("2020-01-01", periods=102, freq="SMS").to_numpy())
    assert kf.fit(LEVEL, pd.Series(Z, dates[:100])).forecast(2).to_frame().index.equals(dates[100:])


def test_names_are_no_times():
    z = pd.Series(Z, [f"site {(7 * k) % 100}" for k in range(100)])
    assert list(kf.fit(LEVEL, z).forecast(2).to_frame().index) == [100, 101]


REFUSED = {
    "intervals": pd.interval_range(0, 100),
    "no time at row 3": DAYS[:100].where(np.arange(100) != 3),
    "several levels": pd.MultiIndex.from_product([["a"], range(100)]),
    "holds times": pd.Index([datetime.time(k // 60, k % 60) for k in range(100)]),
    "not sorted: 2024Q4": pd.Index(
        [f"{2000 + k // 4}Q{k % 4 + 1}" for k in (100, *range(99, 0, -1))]
    ),
    "not sorted: 2020-04-08": pd.CategoricalIndex(DAYS[99::-1]),
    "not sorted: harvest of 1998": pd.Index([f"harvest of {1999 - k}" for k in range(100)]),
    "not sorted: 98": pd.Index(np.arange(100, dtype=np.uint8)[::-1]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_index_that_is_no_time_axis_is_refused(message):
    with pytest.raises(ValueError, match=message):
        kf.log_likelihood(NILE, pd.Series(Z, REFUSED[message]))


def test_a_varying_transition_takes_uneven_times_but_not_shuffled_ones():
    model, uneven = NILE.replace(Q=np.ones((100, 1, 1))), pd.Index(np.arange(100) ** 2)
    assert kf.log_likelihood(model, pd.Series(Z, uneven)) == kf.log_likelihood(model, Z)
    with pytest.raises(ValueError, match="not sorted"):
        kf.log_likelihood(model, pd.Series(Z, uneven).sample(frac=1, random_state=0))
    with pytest.raises(ValueError, match="sorted"):
        kf.models.constant_velocity(times=np.array([1, 3, 2], np.uint64))


WITH_GAPS = {
    "the 15th": months("2001-01-15"),
    "month ends": pd.date_range("2001", periods=103, freq="ME"),
    "business days": pd.bdate_range("2001", periods=103),
    "weeks": pd.date_range("2001", periods=103, freq="W"),
    "minutes": pd.date_range("2001", periods=103, freq="5min"),
}


@pytest.mark.parametrize("name", WITH_GAPS)
def test_the_advice_on_a_gap_works(name):
    index = WITH_GAPS[name][:100]
    z = pd.Series(Z, index).drop(index[40:42])
    with pytest.raises(ValueError, match=f"skips after {index[39]}") as error:
        kf.log_likelihood(NILE, z)
    mended = eval("z" + re.search(r"with (\..*\)),", str(error.value))[1])
    assert mended.index.equals(index) and mended.count() == 98
    assert np.isfinite(kf.log_likelihood(NILE, mended))
