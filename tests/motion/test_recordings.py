"""Demonstrations as loggers write them give the path of the clean arrays."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.interpolate import CubicSpline

import jaxkf as kf

ROUGH, FRAMES = kf.datasets.simulated_reaches(count=5, steps=12)
CURVES = [CubicSpline(np.linspace(0, 10, 12), demo) for demo in ROUGH[:4]]
TIMES = np.linspace(0, 10, 101)


def path(demos, frames=FRAMES[:4], **options):
    skill = kf.learn(demos, frames, n_components=24, shrinkage=0.5, slack=0.5, **options)
    return skill.reproduce(FRAMES[4])


def error(demos, **options):
    """The largest distance from the path of evenly sampled arrays, whose length is about 1.5."""
    clean = path([curve(TIMES) for curve in CURVES])
    return np.abs(path(demos, **options).mean - clean.mean).max()


def tables(times, index=None):
    return [
        pd.DataFrame(curve(times), times if index is None else index, ["x", "y"])
        for curve in CURVES
    ]


def test_columns_are_matched_by_name():
    demos = tables(TIMES)
    demos[1], demos[2] = demos[1][["y", "x"]], pl.from_pandas(demos[2][["y", "x"]])
    assert error(demos) < 1e-12
    demos[3] = demos[3].rename(columns={"y": "z"})
    with pytest.raises(ValueError, match=r"Demonstration 3 must have the columns \['x', 'y'\]"):
        path(demos)


def test_the_index_gives_the_times():
    uneven = 10 * np.linspace(0, 1, 200) ** 2
    dates = pd.Timestamp("2024-05-01") + pd.to_timedelta(uneven, "s")
    assert error(tables(uneven)) < 2e-3 and error(tables(uneven, dates)) < 2e-3
    assert path(tables(uneven, dates)).times[-1] == 10
    dropped = [table.reset_index(drop=True).drop(range(1, 50, 2)) for table in tables(TIMES)]
    assert error(dropped) < 2e-3 and path(dropped).times[-1] == 1
    with pytest.raises(ValueError, match="Demonstration 0's index is not sorted"):
        path([table[::-1] for table in tables(TIMES)])


@pytest.mark.parametrize("began", [0.0, 0.7])
def test_a_clock_that_ticks_more_slowly_than_the_sensor(began):
    stamps = np.floor(TIMES + began + 1e-9)
    assert error([curve(TIMES) for curve in CURVES], times=[stamps] * 4) < 1e-9
    assert error(tables(TIMES, pd.to_datetime(stamps, unit="s"))) < 1e-9


def test_rows_that_were_logged_twice_count_once():
    twice = np.sort(np.r_[TIMES, TIMES[[0, 5, 6, 100]]])
    assert error(tables(twice)) < 1e-12


@pytest.mark.parametrize("hertz", [25.1, 51.2, 127.4])
def test_a_ripple_is_averaged_out(hertz):
    t = np.linspace(0, 10, 10_001)
    ripple = 0.05 * np.cos(2 * np.pi * hertz * t)[:, None]
    assert error([curve(t) + ripple for curve in CURVES]) < 2e-3


def test_dicts_are_matched_by_key():
    demos, frames = dict(zip("abcd", tables(TIMES))), dict(zip("dcba", FRAMES[3::-1]))  # noqa: B905
    assert error(demos, frames=frames) < 1e-12
    with pytest.raises(ValueError, match="both be lists, or dicts"):
        path(demos)


def test_a_row_with_its_names_in_another_order_is_refused():
    skill = kf.learn(tables(TIMES), FRAMES[:4], n_components=24, shrinkage=0.5, slack=0.5)
    goal, reproduced = pd.Series({"y": 0.9, "x": 0.1}), skill.reproduce(FRAMES[4])
    swapped = kf.Frames(FRAMES[4].A, pd.DataFrame(FRAMES[4].b, columns=["y", "x"]))
    assert reproduced.columns == ("x", "y")
    for call in (
        lambda: skill.reproduce(FRAMES[4], via=kf.Via(1.0, goal)),
        lambda: skill.reproduce(swapped),
        lambda: kf.learn(tables(TIMES), [swapped] * 4),
        lambda: kf.track(reproduced, start=goal),
        lambda: kf.Via([0.5, 1.0], [goal[::-1], goal]),
    ):
        with pytest.raises(ValueError, match=r"\['x', 'y'\] is needed"):
            call()
