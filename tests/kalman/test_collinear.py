"""Nearly collinear diffuse states: each number is right, still infinite, or a named failure."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from statsmodels.datasets import co2

import jaxkf as kf


def seasonal(period, harmonics):
    spec = kf.models.local_level() + kf.models.fourier(period, harmonics)
    return spec.model({"level.variance": 0, "fourier.variance": 0, "noise.variance": 1})


def series(T):
    return np.sin(np.arange(1.0, T + 1) ** 2)


def cast(tree, dtype):
    return jax.tree.map(lambda a: np.asarray(a, dtype), tree)


@functools.cache
@mpmath.workdps(150)
def regression(period, harmonics, T):
    """Recursive least squares from a variance of 1e60: innovations, variances, log-likelihoods."""
    model = seasonal(period, harmonics)
    A, h = (np.vectorize(mpmath.mpf)(np.asarray(a, float)) for a in (model.A, model.H[0]))
    wide, found = mpmath.mpf(10) ** 60, []
    x, P, total = 0 * h, wide * np.eye(len(h), dtype=object), 0
    for t, value in enumerate(series(T)):
        Ph = P @ h
        miss, C = value - h @ x, h @ Ph + 1
        x, P = x + Ph * (miss / C), P - np.outer(Ph, Ph / C)
        total -= (mpmath.log(C / wide if t < len(h) else 2 * mpmath.pi * C) + miss**2 / C) / 2
        found.append((miss, C if t >= len(h) else mpmath.inf, total))
        h = h @ A
    return np.array(found, float).T


def assert_right_or_infinite(miss, variance, expected, rtol, settled):
    finite = np.isfinite(variance)
    assert finite[settled:].all()
    np.testing.assert_allclose(variance[finite], expected[1][finite], rtol=rtol)
    scale = np.sqrt(variance[finite])
    np.testing.assert_allclose(1 + (miss - expected[0])[finite] / scale, 1, rtol=rtol)


def test_a_forecast_is_infinite_then_fails_then_is_right():
    model, z = seasonal(365.25, 10), series(150)
    ahead = lambda T: kf.forecast(model, np.where(np.arange(149) < 149 - T, np.nan, z[:149]), 1)  # noqa: E731
    assert ahead(12).std.item() == np.inf
    with pytest.raises(kf.NumericalError, match="precision.*collinear"):
        ahead(60)
    miss, variance, _ = regression(365.25, 10, 150)[:, -1]
    found = ahead(149)
    np.testing.assert_allclose(
        [found.mean.item(), found.cov.item()], [z[-1] - miss, variance], rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("T", [12, 60])
@pytest.mark.parametrize("verb", [kf.log_likelihood, kf.kalman_filter, kf.kalman_smoother])
def test_a_series_that_is_too_short_fails(verb, T, method):
    with pytest.raises(kf.NumericalError, match="precision.*collinear"):
        verb(seasonal(365.25, 10), series(T), method=method)


@pytest.mark.parametrize(
    "dtype, period, harmonics, rtol, settled",
    [
        (float, 365.25, 10, 1e-4, 135),
        (np.float32, 365.25, 2, 1e-2, 50),
        pytest.param(float, 8766, 2, 1e-4, 25, marks=pytest.mark.slow),
    ],
)
def test_early_innovations_are_right_or_infinite(dtype, period, harmonics, rtol, settled):
    expected = regression(period, harmonics, 150)
    found = kf.kalman_filter(*cast((seasonal(period, harmonics), series(150)), dtype))
    miss, variance = found.innovation.mean.ravel(), found.innovation.cov.ravel()
    assert_right_or_infinite(miss, variance, expected, rtol, settled)
    np.testing.assert_allclose(found.log_likelihood, expected[2, -1], rtol=rtol / 100)


def test_the_online_filter_carries_on_through_unresolved_steps():
    model, expected = seasonal(365.25, 10), regression(365.25, 10, 150)

    def step(state, z):
        state = kf.predict(model, state)
        miss, state = kf.innovation(model, state, z), kf.update(model, state, z)
        return state, (miss.mean[0], miss.cov[0, 0], miss.mahalanobis, state.log_likelihood)

    run = jax.jit(lambda z: jax.lax.scan(step, kf.initial_state(model), z))
    state, found = run(jnp.asarray(series(150)))
    miss, variance, distance, value = map(np.asarray, found)
    assert state.status.ok
    assert_right_or_infinite(miss, variance, expected, 1e-4, 135)
    np.testing.assert_allclose(1 + distance, 1 + np.abs(miss) / np.sqrt(variance), rtol=1e-4)
    given = np.isfinite(value)
    assert given[135:].all()
    np.testing.assert_allclose(value[given], expected[2][given], rtol=1e-5)


@pytest.mark.parametrize("dtype, rtol", [(float, 1e-10), (np.float32, 1e-5)])
def test_two_constants_measured_together_stay_diffuse(dtype, rtol):
    z, h = series(2000), np.array([1, 0.3])
    model = kf.StateSpaceModel(A=np.eye(2), H=h[None], Q=np.zeros((2, 2)), R=1.0, P0="diffuse")
    found = kf.kalman_filter(*cast((model, z), dtype))
    assert found.diffuse.all()
    np.testing.assert_allclose(
        found.innovation.cov[1:, 0, 0], 1 + 1 / np.arange(1, 2000), 10 * rtol
    )
    expected = 1999 * np.log(2 * np.pi) + np.log(2000 * h @ h) + 2000 * z.var()
    np.testing.assert_allclose(found.log_likelihood, -expected / 2, rtol=rtol)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [float, np.float32])
@pytest.mark.parametrize("data", ["daily", "weekly CO2"])
def test_ordinary_fits_are_not_stopped_by_their_first_steps(data, dtype):
    if data == "daily":
        spec, rng = (
            kf.models.local_level() + kf.models.fourier(365.25, 10),
            np.random.default_rng(0),
        )
        z = 3 * np.sin(np.arange(800) / 58.13) + rng.normal(size=800)
        z += 0.1 * rng.normal(size=800).cumsum()
    else:
        spec = kf.models.local_linear_trend() + kf.models.fourier(52.1775, 3)
        z = co2.load_pandas().data.to_numpy().ravel()
    result = kf.fit(spec, z.astype(dtype))
    residuals = np.ravel(result.residuals)
    assert (np.isfinite(residuals) == np.isfinite(z))[300:].all()
    np.testing.assert_allclose(np.nanstd(residuals), 1, rtol=0.05)
    assert np.isfinite(result.forecast(10).cov).all()
