"""Continuous-time models, and a car tracked from its GPS fixes (comma.ai, comma2k19)."""

import jax
import numpy as np
import pytest
from dense import close
from jax.test_util import check_grads
from models import CV
from scipy.integrate import quad_vec
from scipy.interpolate import make_smoothing_spline
from scipy.linalg import expm

import jaxkf as kf

VELOCITY = np.array([[0, 1], [0, 0]]), np.array([[0], [1]])


def test_matches_quadrature():
    rng, dt = np.random.default_rng(0), np.array([0, 1e-3, 0.4, 3])
    F, L, q = rng.normal(size=(3, 3)), rng.normal(size=(3, 2)), np.array([[2, 0.5], [0.5, 1]])
    for A, Q, h in zip(*kf.discretize(F, L, q, dt), dt, strict=True):
        integral = quad_vec(lambda s: expm(F * s) @ L @ q @ L.T @ expm(F * s).T, 0, h, epsrel=1e-13)
        close((A, Q), (expm(F * h), integral[0]), 1e-11)


@pytest.mark.parametrize("dtype, tol", [(np.float64, 1e-13), (np.float32, 1e-5)])
def test_fast_and_slow_states_together(dtype, tol):
    rates = np.array([1e6, 20, 1e-6])
    A, Q = kf.discretize(dtype(np.diag(-rates)), None, dtype(np.eye(3)), 1.5)
    np.testing.assert_allclose(np.diag(A), np.exp(-1.5 * rates), rtol=tol)
    np.testing.assert_allclose(np.diag(Q), -np.expm1(-3 * rates) / (2 * rates), rtol=tol)


def test_two_steps_with_a_gap_between_equal_one(method):
    def filtered(dt, z):
        A, Q = kf.discretize([[0, 1], [-2, -0.3]], VELOCITY[1], 0.7, dt)
        found = kf.kalman_filter(CV.replace(A=A, Q=Q), z, method=method)
        return found.mean[-1], found.cov[-1], found.log_likelihood

    close(filtered([0.3, 0.7], [None, 2]), filtered(1.0, [2]), 1e-13)


def test_derivatives():
    run = jax.jit(lambda F, q, dt: kf.discretize(F, VELOCITY[1], q, dt))
    check_grads(
        run, (np.array([[0, 1], [-2, -0.3]]), 0.7, np.array([0.01, 2.0])), order=2, modes=["rev"]
    )


@pytest.mark.parametrize(
    "message, q, dt",
    [("dt is negative at step 1", 1, [1, -1]), (r"q must have shape \(1, 1\)", np.eye(2), 1)],
)
def test_errors_name_the_cause(message, q, dt):
    with pytest.raises(ValueError, match=message):
        kf.discretize(*VELOCITY, q, dt)


@pytest.mark.slow
def test_a_car_through_an_outage(recorded):
    drive = recorded("drive")
    t, fixes = drive["t"] - drive["t"][0], drive["position"]
    outage = (t >= 25) & (t < 30)
    z, eye = np.where(outage[:, None], np.nan, fixes), np.eye(3)

    def build(p):
        F, L = (np.kron(a, eye) for a in VELOCITY)
        A, Q = kf.discretize(F, L, p["q"] * eye, np.diff(t, prepend=0))
        return kf.StateSpaceModel(A=A, Q=Q, H=np.eye(3, 6), R=p["r"] * eye, P0="diffuse")

    fitted = kf.fit(build, z, params={"q": kf.Positive(1), "r": kf.Positive(1)})
    path = kf.kalman_smoother(fitted.model, z)
    q, r = fitted.params["q"], fitted.params["r"]
    # This smoother is a cubic smoothing spline (Wahba, 1978).
    spline = make_smoothing_spline(t[~outage], (fixes - fixes[0])[~outage], lam=r / q)
    close((path.mean[:, :3] - fixes[0], path.mean[:, 3:]), (spline(t), spline(t, 1)), 1e-6)

    miss = (path.mean[:, :3] - fixes)[outage]
    assert (np.abs(miss) < 3 * np.sqrt(path.std[outage, :3] ** 2 + r)).all()
    line = np.column_stack([np.interp(t, t[~outage], c[~outage]) for c in fixes.T])
    errors = {
        "speed, m/s": np.linalg.norm(path.mean[:, 3:], axis=1) - drive["speed"],
        "outage, m": np.linalg.norm(miss, axis=1),
        "outage by a straight line, m": np.linalg.norm(line - fixes, axis=1)[outage],
        "outage as the smoother expects, m": np.linalg.norm(path.std[outage, :3], axis=1),
    }
    for name, error in errors.items():
        print(f"{name}: RMS {np.sqrt(np.mean(error**2)):.2f}, at most {np.abs(error).max():.2f}")
    assert np.sqrt(np.mean(errors["speed, m/s"] ** 2)) < 0.5


def test_the_gradient_over_many_steps_of_very_different_lengths():
    dt, n = np.geomspace(1e-3, 1e4, 301), 5
    noise = lambda rate: kf.discretize(-rate * np.eye(n), None, np.eye(n), dt)[1][:, 0, 0]  # noqa: E731
    value, pull_back = jax.vjp(noise, 0.7)
    expected = -np.expm1(-1.4 * dt) / 1.4
    np.testing.assert_allclose(value, expected, rtol=1e-12)
    slope = (dt * np.exp(-1.4 * dt) - expected) / 0.7
    np.testing.assert_allclose(pull_back(np.ones(301))[0], slope.sum(), rtol=1e-10)
