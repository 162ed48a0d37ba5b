"""Inputs on which Kalman filters go wrong, with their exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close
from models import CV, CV_Z, NILE, UNIT
from scipy.linalg import block_diag
from statsmodels.datasets import co2

import jaxkf as kf

NAN = np.nan


def digits(actual, expected, places):
    np.testing.assert_allclose(np.squeeze(actual), expected, rtol=0, atol=0.6 * 10.0**-places)


def slope(build, z, method, at=1.0):
    return jax.jit(jax.value_and_grad(lambda s: kf.log_likelihood(build(s), z, method=method)))(at)


def test_the_prior_comes_before_the_first_prediction(method):
    result = kf.kalman_filter(UNIT.replace(A=2, x0=1), [3], method=method)
    digits([result.mean[0, 0], result.cov[0, 0, 0]], [17 / 6, 5 / 6], 12)


def test_part_of_a_row_missing(method):
    model = UNIT.replace(H=[[1], [1]], R=[[1, 0.5], [0.5, 2]])
    result = kf.kalman_filter(model, [[1, NAN]], method=method)
    digits([result.mean[0, 0], result.cov[0, 0, 0]], [2 / 3, 2 / 3], 12)
    digits(result.log_likelihood, -1.6349113442, 10)


def test_gradient_across_a_gap(method):
    value, gradient = slope(lambda q: UNIT.replace(Q=q), [1, NAN, 2], method)
    digits(value, -3.4459156119, 10)
    digits(gradient, -0.21900826, 8)


def test_nothing_measured(method):
    assert slope(lambda q: UNIT.replace(Q=q), [NAN] * 3, method) == (0, 0)
    digits(kf.log_likelihood(UNIT, [1, NAN, 2, NAN, NAN], method=method), -3.4459156119, 10)


def test_time_index(method):
    model = UNIT.replace(Q=np.reshape([1, 10, 100], (3, 1, 1)))
    result = kf.kalman_filter(model, [1, 2, 3], method=method)
    digits(result.mean, [0.66666667, 1.88571429, 2.98906644], 8)


def test_two_pi_for_each_element(method):
    eye = np.eye(2)
    model = kf.StateSpaceModel(A=eye, H=eye, R=eye, Q=eye / 2, P0=kf.Diagonal([0.5, 0.5]))
    digits(kf.log_likelihood(model, [[0, 0]], method=method), -2.5310242470, 10)


def test_exact_measurements():
    def build(q):
        return CV.replace(R=0, Q=q * np.diag([0, 1]))

    digits(slope(build, CV_Z, "sequential"), [-4.8061217439, 1 / 6], 10)
    with pytest.raises(kf.NumericalError, match='method="sequential"'):
        kf.log_likelihood(build(1), CV_Z, method="parallel")


def test_known_start(method):
    found = slope(lambda q: CV.replace(P0=np.zeros((2, 2)), Q=q * np.diag([0, 1])), CV_Z, method)
    digits(found, [-6.6715363705, 1.0625], 10)


def test_far_origin(method):
    digits(kf.log_likelihood(CV.replace(x0=[1e8, 0]), CV_Z + 1e8, method=method), -5.647617, 6)


def test_stiff_in_float32():
    d, eye = 2.0**-13, np.eye(3)
    model = kf.StateSpaceModel(
        A=eye, P0=eye, Q=0 * eye, H=[[1, 1, 1], [1, 1, 1 + d]], R=d**2 * np.eye(2)
    )
    result = kf.kalman_filter(jax.tree.map(jnp.float32, model), jnp.zeros((1, 2), jnp.float32))
    assert result.cov.dtype == np.float32
    close(np.diag(result.cov[0]), np.array([0.62501145, 0.62501145, 0.49998474]), 3e-3)


def test_float32_cannot_hold_it(method):
    model = UNIT.replace(x0=4e6, Q=1e-6, R=1e-6)
    z = 4e6 + 1e-3 * np.random.default_rng(0).normal(size=20)
    with pytest.raises(kf.NumericalError, match="precision.*origin.*float64"):
        kf.log_likelihood(model, jnp.float32(z), method=method)
    assert np.isfinite(kf.log_likelihood(model, z, method=method))


def test_large_prior(method):
    digits(
        kf.log_likelihood(NILE.replace(P0=1e7), kf.datasets.nile(), method=method), -641.5856428, 7
    )


@pytest.mark.parametrize("s", [1, 1e-7, 1e3])
def test_diffuse_start_in_any_units(s, method):
    model = NILE.replace(Q=NILE.Q * s**2, R=NILE.R * s**2)
    result = kf.kalman_filter(model, s * kf.datasets.nile(), method=method)
    digits(result.log_likelihood + 99 * np.log(s), -632.5456251, 7)
    digits(result.mean[-1] / s, 798.370293, 6)


def test_long_diffuse_phase(method):
    angles = 2 * np.pi * np.arange(1, 4) / 52.1775
    turns = [[[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in angles]
    model = kf.StateSpaceModel(
        A=block_diag(CV.A, *turns),
        H=[[1, 0] * 4],
        Q=kf.Diagonal([1e-2, 1e-7] + [1e-5] * 6),
        R=0.1,
        P0="diffuse",
    )
    digits(kf.log_likelihood(model, co2.load_pandas().data, method=method), -950.3675077, 7)


def test_late_regressor(method):
    regressor = np.where(np.arange(60) < 40, 0, np.sin(np.arange(60)))
    H = np.column_stack([np.ones(60), regressor])[:, None]
    model = kf.StateSpaceModel(A=np.eye(2), H=H, Q=np.diag([1, 0]), R=1, P0="diffuse")
    z = np.random.default_rng(0).normal(size=60).cumsum()
    result = kf.kalman_filter(model, z, method=method)
    assert result.diffuse.tolist() == [[False, t < 40] for t in range(60)]
    level = kf.kalman_filter(UNIT.replace(P0="diffuse"), z[:40])
    close((result.mean[:40, :1], result.cov[:40, :1, :1]), (level.mean, level.cov))


def test_gap_after_convergence(method):
    z = np.random.default_rng(0).normal(size=600).cumsum()
    z[400:420] = NAN
    x, P, expected = 0, 1, 0
    for value in z:
        P += 1
        if not np.isnan(value):
            expected -= 0.5 * (np.log(2 * np.pi * (P + 1)) + (value - x) ** 2 / (P + 1))
            x, P = x + P / (P + 1) * (value - x), P / (P + 1)
    digits(kf.log_likelihood(UNIT, z, method=method), expected, 10)


def test_curvature_at_the_steady_state(method):
    def f(s):
        model = UNIT.replace(P0=0.001, Q=s * 1e-6 / 0.999)
        return kf.log_likelihood(model, np.sin(np.arange(1, 2001)), method=method)

    value, first, second = jax.jit(lambda s: (*jax.value_and_grad(f)(s), jax.hessian(f)(s)))(1.0)
    digits(value, -2339.1474906, 7)
    digits([first, second], [-0.37698534, 0.10534328], 8)


def test_unit_root(method):
    model = UNIT.replace(A=0.999999, P0="stationary")
    found = kf.kalman_filter(model, [0], method=method).predicted.cov
    close(found.item() * (1 - 0.999999**2), 1.0, 1e-9)
    with pytest.raises(kf.NumericalError, match="unit or explosive root"):
        kf.kalman_filter(model.replace(A=1), [0], method=method)


def test_stationary_mean(method):
    model = UNIT.replace(A=0.5, state_offset=1, P0="stationary")
    predicted = kf.kalman_filter(model, [0], method=method).predicted
    digits([predicted.mean.item(), predicted.cov.item()], [2, 4 / 3], 12)
