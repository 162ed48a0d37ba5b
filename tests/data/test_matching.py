"""Two inputs that both carry labels are matched by them, or refused."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dense import close
from matplotlib.figure import Figure
from models import NILE

import jaxkf as kf

M, RNG = kf.models, np.random.default_rng(0)
DATES = pd.date_range("2015-01-01", periods=66, freq="MS")
X = pd.DataFrame(RNG.normal(size=(66, 2)), DATES, ["price", "promo"])
Y = (X @ [5, -1] + 0.3 * RNG.normal(size=66).cumsum() + 0.1 * RNG.normal(size=66))[:60]
PAST, FUTURE = X[:60], X[60:]


@pytest.fixture(scope="module")
def result():
    return kf.fit(M.local_level() + M.regression(PAST), Y)


HELD = {
    "reversed": FUTURE[::-1],
    "shuffled": FUTURE.sample(frac=1, random_state=0),
    "with the past": X,
    "other column order": FUTURE[["promo", "price"]],
    "further columns": FUTURE.assign(other=1.0)[["other", "promo", "price"]],
    "dates as text": FUTURE.set_axis(FUTURE.index.strftime("%Y-%m-%d"))[::-1],
    "numbered rows": FUTURE.reset_index(drop=True),
    "polars": pl.from_pandas(FUTURE[["promo", "price"]]),
    "arrow": pa.table({name: FUTURE[name].to_numpy() for name in ("promo", "price")}),
}


@pytest.mark.parametrize("name", HELD)
def test_future_regressors(result, name):
    level = result.final_state.mean
    expected = level + FUTURE.to_numpy() @ result.params["regression.coefficients"]
    found = result.forecast(regressors=HELD[name]).to_frame()
    assert found.index.equals(FUTURE.index)
    close(found["mean"].to_numpy(), expected)


@pytest.mark.parametrize(
    "message, table",
    [
        ("no row for 2020-01-01", X[54:60]),
        ("no row for 2020-01-01", FUTURE[1:]),
        ("no row for 2020-03-01", FUTURE.drop(DATES[62])),
        ("period.*is needed|holds period", FUTURE.to_period()),
        ("several rows for 2020-01-01", FUTURE.iloc[[0, 0, 1]]),
        ("must have the columns", FUTURE.rename(columns={"promo": "other"})),
        ("list of pandas objects", [FUTURE["price"][:2], FUTURE["promo"][:2]]),
        ("an array or a table", {"price": [1, 2], "promo": [3, 4]}),
    ],
)
def test_future_regressors_that_do_not_fit(result, message, table):
    with pytest.raises(ValueError, match=message):
        result.forecast(regressors=table)


def test_the_names_of_one_row_one_regressor_and_their_coefficients(result):
    close(result.forecast(1, FUTURE.iloc[0][::-1]).mean, result.forecast(1, FUTURE).mean)
    single = kf.fit(M.local_level() + M.regression(PAST["price"]), Y)
    close(single.forecast(6, FUTURE).mean, single.forecast(6, FUTURE["price"].to_numpy()).mean)
    with pytest.raises(ValueError, match="must have the columns.*price"):
        single.forecast(6, FUTURE["promo"])
    swapped = {"regression.coefficients": kf.Fixed(pd.Series({"promo": -1.0, "price": 5.0}))}
    with pytest.raises(ValueError, match=r"\['price', 'promo'\] is needed"):
        kf.fit(M.local_level() + M.regression(PAST), Y, params=swapped)


def test_times_keep_their_zone_and_follow_their_index():
    index = pd.date_range("2020-06-01", periods=62, freq="s", tz="Europe/Berlin")
    z = pd.Series(Y.to_numpy().cumsum(), index[:60])
    result, reversed_times = kf.fit(M.constant_velocity(), z), index.to_series()[59::-1]
    close(kf.fit(M.constant_velocity(1, reversed_times), z).params, result.params)
    assert result.forecast(times=pl.from_pandas(index[60:])).to_frame().index.equals(index[60:])
    with pytest.raises(ValueError, match="time zone Europe/Berlin, and times has None"):
        result.forecast(times=index[60:].tz_localize(None))


def test_one_table_serves_the_fit_and_the_forecast(result):
    whole = kf.fit(M.local_level() + M.regression(X[::-1]), Y)
    close(whole.forecast(6).mean, result.forecast(6, FUTURE).mean)
    with pytest.raises(ValueError, match="no row for 2020-07-01"):
        whole.forecast(7)
    close(result.apply(Y, X[["promo", "price"]][::-1]).log_likelihood, result.log_likelihood)


def test_each_series_takes_the_regressors_of_its_own_dates(tmp_path):
    spec, series = M.local_level() + M.regression(PAST), {"all": Y, "late": Y[12:], "early": Y[:-4]}
    each = kf.fit_each(spec, series)
    close(each.params["regression.coefficients"], np.tile([5.0, -1], (3, 1)), 0.03)
    table = kf.fit_each(spec, pd.DataFrame(series))
    close(each.log_likelihood, table.log_likelihood)
    ahead = each.forecast(6, FUTURE).to_frame()["mean"]
    # The series that ends early goes on through the fitted regressors into the given ones.
    assert ahead["early"].index.equals(DATES[56:62])
    close(ahead["early"][4:], table.forecast(2, FUTURE).to_frame()["mean", "early"], 1e-6)
    close(each.forecast(6, FUTURE.to_numpy()).mean, each.forecast(6, FUTURE).mean)
    kf.save(tmp_path / "each", each)
    close(kf.load(tmp_path / "each").forecast(6, FUTURE).mean, each.forecast(6, FUTURE).mean)
    again = each.apply({name: series[name] for name in ("late", "early", "all")})
    close(again.log_likelihood, each.log_likelihood)
    with pytest.raises(ValueError, match="different indexes"):
        kf.fit_each(M.local_level() + M.regression(PAST.to_numpy()), series)


def track(step, steps):
    t = step * np.arange(steps)
    return pd.Series(96 * t + 0.01 * np.sin(np.arange(steps) ** 2), t)


@pytest.mark.slow
def test_each_series_moves_at_its_own_times():
    series = [track(0.1, 50), track(0.25, 40)]
    for fit in kf.fit_each, kf.fit:
        result = fit(M.constant_velocity(), series)
        close(result.final_state.mean[:, 1], np.full(2, 96.0), 1e-3)
        ahead = result.forecast(2).to_frame()["mean"]
        close(ahead.index.get_level_values(1).to_numpy(), np.array([5, 5.1, 10, 10.25]))
        close(ahead.to_numpy(), 96 * np.array([5, 5.1, 10, 10.25]), 1e-3)
    close(result.forecast(times=[20, 21]).mean[..., 0], 96.0 * np.tile([20, 21], (2, 1)), 1e-3)
    with pytest.raises(ValueError, match="times from z's index"):
        result.apply([z.to_numpy() for z in series])


def test_times_of_any_library():
    ticks = np.array([0, 250, 300, 1100], "m8[ms]")
    dates, values = (
        np.datetime64("2024-05-01") + ticks,
        {"motion.spectral_density": [1.0], "noise.variance": 1},
    )
    expected = M.constant_velocity(times=[0, 0.25, 0.3, 1.1]).model(values)
    zoned = pl.Series(dates).dt.replace_time_zone("Asia/Tokyo")
    for times in (
        pl.Series(ticks),
        pl.Series(dates),
        zoned,
        zoned.to_pandas(),
        dates.tolist(),
        dates.astype(str),
    ):
        close(M.constant_velocity(times=times).model(values), expected, 1e-12)


def test_a_list_of_arrays_is_a_list_of_series():
    a, b = kf.datasets.nile().reshape(2, 50)
    for second in b, b[:-1]:
        expected = kf.log_likelihood((result := kf.fit(M.local_level(), [a, second])).model, a)
        close(result.log_likelihood, expected + kf.log_likelihood(result.model, second))
    with pytest.raises(ValueError, match="np.stack"):
        kf.fit(M.constant_velocity(), list(np.ones((30, 3))))
    with pytest.raises(ValueError, match="nested lists are the rows"):
        kf.fit(M.local_level(), [[1, 2, 3], [4, 5]])


def test_the_columns_of_tables_in_a_list():
    close(kf.pad_series([PAST, PAST[["promo", "price"]]])[1], PAST.to_numpy(), 0)
    with pytest.raises(ValueError, match="Series 1 must have the columns"):
        kf.pad_series([PAST, PAST.rename(columns={"promo": "other"})])
    with pytest.raises(ValueError, match="Series 'b'.*not sorted"):
        kf.fit_each(M.local_level(), {"a": Y, "b": Y[::-1]})


def test_inputs_follow_the_names_and_the_dates():
    def build(p, gain):
        return NILE.replace(Q=0, R=p * gain.reshape(-1, 1, 1) * np.ones((60, 1, 1)))

    gains, table = pd.Series({"b": 100.0, "a": 1.0}), pd.DataFrame({"a": Y, "b": Y})
    each = kf.fit_each(build, table, params=kf.Positive(1.0), inputs=gains)
    close(each.params, Y.var() / np.array([1, 100]), 1e-6)
    weights = 1 + X["price"] ** 2
    by_date, by_row = (
        kf.fit(build, Y, params=kf.Positive(1.0), inputs=given).params
        for given in (weights[::-1], weights.to_numpy()[:60])
    )
    close(by_date, by_row)


def test_weights_and_chunks_of_a_mixture():
    weights, start = 1 + X["price"] ** 2, kf.GMM([1.0], [[0.0, 0]], [np.eye(2)])
    found = kf.em_step(start, X, sample_weights=weights[::-1]).model.means[0]
    close(found, np.average(X, axis=0, weights=weights))
    streamed = kf.em_step(start, lambda: [PAST, FUTURE[["promo", "price"]]])
    close(streamed.model.means[0], X.mean().to_numpy())
    with pytest.raises(ValueError, match="sample_weights has no row for 2020-01-01"):
        kf.em_step(start, X, sample_weights=weights[:60])


@pytest.mark.slow
def test_plots_choose_by_name_or_number():
    table = pd.DataFrame({"a": Y, "b": 2 * Y})
    ahead = kf.fit_each(M.local_level(), table).forecast(5)
    stack, listed = table.to_numpy().T[..., None], [table["b"], table["a"]]
    for z in table, table[["b", "a"]], table["b"], table.to_numpy(), stack, listed:
        for series in 1, "b":
            past, future = kf.plot.forecast(ahead, z, series=series, ax=Figure().subplots()).lines
            close((past.get_ydata(), future.get_ydata()), (2 * Y.to_numpy(), ahead.mean[1, :, 0]))
    with pytest.raises(ValueError, match=r"or one of \['a', 'b'\]"):
        kf.plot.forecast(ahead, table, series="c")
    with pytest.raises(ValueError, match="z has no series 'b'"):
        kf.plot.forecast(ahead, table["a"], series="b", ax=Figure().subplots())
    both = kf.fit(M.var(), PAST).forecast(2)
    ax = kf.plot.forecast(both, PAST[["promo", "price"]], "promo", ax=Figure().subplots())
    close([line.get_ydata() for line in ax.lines], [PAST["promo"].to_numpy(), both.mean[:, 1]])
