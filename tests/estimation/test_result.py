"""Standard errors, diagnostics, forecasts and labels."""

import jax
import numpy as np
import pandas as pd
import pytest
from dense import close
from models import NILE, UNIT
from statsmodels.stats.diagnostic import acorr_ljungbox
from statsmodels.stats.stattools import jarque_bera

import jaxkf as kf

Z = kf.datasets.nile()
LEVEL = kf.models.local_level()


def test_standard_errors_are_those_of_the_exact_hessian():
    result = kf.fit(NILE, Z, free=("Q", "R"))
    at = np.array([result.model.Q, result.model.R])
    hessian = jax.hessian(lambda v: kf.log_likelihood(NILE.replace(Q=v[0], R=v[1]), Z))(at)
    expected = dict(zip("QR", np.sqrt(np.diag(np.linalg.inv(-hessian))), strict=True))
    close(result.std_errors, expected, 1e-6)
    close(jax.jit(lambda z: kf.fit(NILE, z, free=("Q", "R")).std_errors)(Z), expected, 1e-6)
    close(kf.fit(NILE, np.float32(Z), free=("Q", "R")).std_errors, expected, 2e-2)
    close((result.aic, result.bic), (4 + 2 * 632.545625, 2 * np.log(99) + 2 * 632.545625))


def test_one_series_given_twice():
    once, twice = kf.fit(LEVEL, Z), kf.fit(LEVEL, kf.pad_series([Z, Z]))
    close(twice.params, once.params, 1e-6)
    close(jax.tree.map(lambda a: a * 2**0.5, twice.std_errors), once.std_errors, 1e-6)


def test_says_what_is_not_identified():
    model = UNIT.replace(A=0.8, P0="stationary")
    result = kf.fit(
        model, kf.simulate(model, 300, key=jax.random.key(0))[1], free=("A", "H", "Q", "R")
    )
    assert result.converged and result.identified == {"A": True, "H": False, "Q": False, "R": True}
    assert {name for name, error in result.std_errors.items() if np.isnan(error)} == {"H", "Q"}
    assert result.summary().count("not identified") == 2


def test_says_what_is_on_the_boundary():
    z = np.resize([1.0, -1.0], 100) + 0.3 * np.sin(np.arange(100))
    result = kf.fit(LEVEL, z)
    assert result.converged and result.on_boundary == {
        "level.variance": True,
        "noise.variance": False,
    }
    assert np.isnan(result.std_errors["level.variance"]) and "on the boundary" in result.summary()
    close(result.std_errors["noise.variance"], z.var(ddof=1) * (2 / 99) ** 0.5, 1e-6)


def test_residual_tests_match_statsmodels():
    result = kf.fit(LEVEL, Z)
    first, *rest = result.residuals[:, 0]
    assert np.isnan(first)
    close(np.mean(np.square(rest)), 1.0, 1e-6)
    close(np.ravel(result.ljung_box(7)), acorr_ljungbox(rest, [7]).to_numpy()[0])
    close(np.ravel(result.jarque_bera()), np.array(jarque_bera(rest)[:2]))


def test_apply_keeps_the_estimates():
    result = kf.fit(LEVEL, Z)
    applied = result.apply(Z[:60])
    close((applied.params, applied.std_errors), (result.params, result.std_errors), 0)
    close(applied.log_likelihood, kf.log_likelihood(result.model, Z[:60]))
    close(applied.forecast(2).cov, kf.forecast(result.model, Z[:60], 2).cov)


def test_components_add_up_and_carry_labels():
    index, rng = pd.date_range("2001-01-01", periods=60, freq="MS"), np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(60, 2)), index, ["a", "b"])
    z = (X @ [3, -1] + np.resize([2, 0, -2], 60) + rng.normal(size=60).cumsum()).rename("sales")
    result = kf.fit(LEVEL + kf.models.seasonal(3) + kf.models.regression(X), z)
    parts, model = result.components(), result.model
    total = kf.kalman_smoother(model, z).mean @ model.H.T + model.measurement_offset
    close(sum(part.mean for part in parts.values()), total)
    assert parts["seasonal"].to_frame().index.equals(index)
    close(
        result.forecast(2, X[["b", "a"]][:2].reset_index(drop=True)).mean,
        result.forecast(2, X.to_numpy()[:2]).mean,
    )
    with pytest.raises(ValueError, match="needs regressors"):
        result.forecast(2)


INDEXES = {
    "months": pd.DatetimeIndex(pd.date_range("2001-01-31", periods=103, freq="ME").values),
    "business days": pd.bdate_range("2001-01-01", periods=103, tz="UTC"),
    "periods": pd.period_range("2001Q1", periods=103, freq="Q"),
    "years": pd.Index(np.arange(1871, 1974)),
}


@pytest.mark.parametrize("name", INDEXES)
def test_a_forecast_continues_the_index(name):
    index = INDEXES[name]
    found = kf.fit(LEVEL, pd.Series(Z, index[:100], name="flow")).forecast(3)
    frame = found.to_frame(0.9)
    assert frame.index.equals(index[100:]) and frame.columns.name == "flow"
    close(frame["upper"].to_numpy(), (found.mean + 1.6448536270 * found.std)[:, 0])


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.parametrize(
    "message, rows",
    [("not sorted", np.r_[1, 0, 2:100]), ("repeats", np.r_[0, :99]), ("skips", np.r_[:50, 52:102])],
)
def test_an_uneven_index_is_refused(name, message, rows):
    z = pd.Series(Z, INDEXES[name][rows])
    for call in lambda: kf.fit(LEVEL, z), lambda: kf.kalman_filter(NILE, z):
        with pytest.raises(ValueError, match=message):
            call()


def test_irregular_dates_and_a_forecast_at_given_ones():
    rng = np.random.default_rng(1)
    seconds = rng.integers(1, 9, 63).cumsum()
    dates = pd.Timestamp("2024-05-01") + pd.to_timedelta(seconds, "s")
    z = pd.DataFrame(rng.normal(size=(60, 2)).cumsum(0).cumsum(0), dates[:60], ["east", "north"])
    result = kf.fit(kf.models.constant_velocity(), z)
    model = kf.models.constant_velocity(times=seconds).model(result.params)
    frame, expected = result.forecast(times=dates[60:]).to_frame(), kf.forecast(model, z, 3)
    assert frame.index.equals(dates[60:])
    close(
        (frame["mean"][["east", "north"]].to_numpy(), frame["std"].to_numpy()),
        (expected.mean, expected.std),
    )
    with pytest.raises(ValueError, match="needs times"):
        result.forecast(3)
