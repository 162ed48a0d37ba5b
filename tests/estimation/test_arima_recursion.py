"""The recursion for ARIMA models without gaps gives the filter's answers, or leaves them to it."""

import jax
import numpy as np
import pytest
from dense import close

import jaxkf as kf
from jaxkf.estimation import reduced

M, rng = kf.models, np.random.default_rng(1)
X = rng.normal(size=(65, 2))
WALK = rng.normal(size=60).cumsum() + X[:60] @ [1.0, -2.0] + 0.3 * np.arange(60)
VALUES = {
    "sarima.ar": np.array([0.5, -0.3]),
    "sarima.ma": np.array([-0.9]),
    "sarima.seasonal_ar": np.array([0.4]),
    "sarima.seasonal_ma": np.array([-1.0]),
    "sarima.variance": 2.0,
    "sarima.constant": 0.7,
}


@pytest.mark.parametrize(
    "order, seasonal, rows",
    [
        ((2, 1, 1), (1, 1, 1, 4), 9),
        pytest.param((2, 0, 0), None, 40, marks=pytest.mark.slow),
        pytest.param((0, 2, 1), (0, 0, 1, 5), 50, marks=pytest.mark.slow),
        pytest.param((0, 1, 0), None, 2, marks=pytest.mark.slow),
    ],
)
def test_every_answer_is_the_filters(order, seasonal, rows):
    spec = M.sarima(order, seasonal, constant=True)._to_spec(None)
    z = np.r_[WALK[:rows], [np.nan] * 3][:, None]
    values = {name: VALUES[name] for name in spec.initial_params(jax.numpy.asarray(z[None]))}
    recursion, build = spec.recursion(z[None]), lambda values: spec.build(values, None)

    @jax.jit
    def ours(values, z):
        gradient = jax.value_and_grad(lambda values: recursion.evaluate(build(values), z)[0])
        forecast = recursion.forecast(build(values), z, np.array(rows), 7)
        return gradient(values), forecast, recursion.residuals(build(values), z)[0]

    @jax.jit
    def filtered(values, z):
        gradient = jax.value_and_grad(lambda values: kf.log_likelihood(build(values), z))
        innovation = kf.kalman_filter(build(values), z).innovation
        residuals = jax.numpy.where(innovation.std < np.inf, innovation.mean, np.nan)
        return gradient(values), kf.forecast(build(values), z[:rows], 7), residuals / innovation.std

    close(ours(values, z), filtered(values, z), 1e-9, size=1)


def job(fit, spec, z, method):
    result = fit(spec, z, method=method)
    past, future = (X[:60], X[60:]) if "regression.coefficients" in result.params else (None, None)
    forecast = result.forecast(5, future)
    paths = forecast.mean, forecast.cov, forecast.state.mean, forecast.state.cov, result.residuals
    return result.params, result.std_errors, result.apply(z, past).log_likelihood, paths


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit, spec, z",
    [
        (kf.fit, M.sarima((1, 1, 0), (0, 0, 1, 3), constant=True) + M.regression(X[:60]), WALK),
        (kf.fit_each, M.sarima((0, 1, 1)), [WALK, WALK[:31], WALK[20:] * 1e4]),
        (kf.fit, M.sarima((0, 1, 1)), [WALK, np.r_[WALK[:31], np.nan]]),
    ],
    ids=["regressors", "each", "a missing last row"],
)
def test_a_fit_is_the_same_as_by_the_filter(fit, spec, z):
    assert spec._to_spec(None).recursion(WALK[None, :, None])
    close(job(fit, spec, z, "auto"), job(fit, spec, z, "sequential"), 1e-5, size=1)


@pytest.mark.slow
def test_the_filter_takes_over_near_a_unit_root():
    z, spec = WALK + 1e5, M.sarima((1, 0, 0))
    result = kf.fit(spec, z)
    recursion = reduced.by_recursion(result._task).method
    assert not recursion.evaluate(result.model, jax.numpy.asarray(z[:, None]))[1].ok
    assert result.converged
    close(result.log_likelihood, kf.fit(spec, z, method="sequential").log_likelihood, 1e-8)
    close(result.forecast(3).mean, kf.forecast(result.model, z, 3).mean, 1e-12)


def test_other_models_and_series_are_left_to_the_filter():
    z, arima = WALK[None, :, None], M.sarima((1, 1, 1))
    assert not arima._to_spec(None).recursion(np.where(np.arange(60)[:, None] == 7, np.nan, z))
    assert not (arima + M.seasonal(4))._to_spec(None).recursion(z)
    assert not arima._to_spec({"sarima.ar": kf.Fixed(np.array([1.1]))}).recursion(z)
