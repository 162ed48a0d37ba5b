"""The online filter against the scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import VARYING, close, random_model
from models import NILE, UNIT

import jaxkf as kf

PRIORS = {
    "proper": np.eye(3),
    "stationary": "stationary",
    "diffuse": "diffuse",
    "mixed": kf.Prior(np.eye(3), diffuse=[True, False, True]),
    "first": kf.Prior(np.eye(3), diffuse=[False, True, False], at="first"),
}


def scanned(model, z):
    def step(state, z):
        state = kf.update(model, kf.predict(model, state), z)
        return state, state

    return jax.lax.scan(step, kf.initial_state(model), z)


@pytest.mark.parametrize("prior", PRIORS)
def test_each_call_matches_the_scan(prior):
    model, z = random_model(0, varying=VARYING)
    model = model.replace(P0=PRIORS[prior])
    expected, state = kf.kalman_filter(model, z), kf.initial_state(model)
    shapes = jax.tree.map(np.shape, state)
    for t, row in enumerate(z):
        state = kf.predict(model, state)
        close((state.mean, state.cov), (expected.predicted.mean[t], expected.predicted.cov[t]))
        found = kf.innovation(model, state, row)
        close((found.mean, found.cov), (expected.innovation.mean[t], expected.innovation.cov[t]))
        if np.isfinite(found.cov).all():
            seen = np.isfinite(row)
            v = found.mean[seen]
            close(found.mahalanobis**2, v @ np.linalg.solve(found.cov[seen][:, seen], v))
        state = kf.update(model, state, row)
        close((state.mean, state.cov), (expected.mean[t], expected.cov[t]))
        assert state.step == t and jax.tree.map(np.shape, state) == shapes
    close(state.log_likelihood, expected.log_likelihood)
    with pytest.raises(kf.NumericalError, match="no row at step 6"):
        kf.predict(model, state)


def test_two_sensors_of_different_sizes_equal_one_joint_measurement():
    model, z = random_model(1, m=3, gaps=0)
    model = model.replace(U=None, R=kf.Diagonal([1, 2, 3]), measurement_offset=None)
    other, state = model.replace(A=np.eye(3)), kf.initial_state(model)
    for row in z:
        state = kf.predict(other, state, A=model.A)
        state = kf.update(other, state, row[:2], H=model.H[:2], R=kf.Diagonal([1, 2]))
        state = kf.update(other, state, row[2], H=model.H[2:], R=3)
    expected = kf.kalman_filter(model, z)
    close((state.mean, state.log_likelihood), (expected.mean[-1], expected.log_likelihood))


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["proper", "diffuse"])
def test_gradient_in_a_batch(prior):
    model, z = random_model(2)
    model, series = model.replace(P0=PRIORS[prior]), np.stack([z, z[::-1]])

    def gradient(f):
        return jax.jit(jax.grad(lambda model: jax.vmap(f, (None, 0))(model, series).sum()))(model)

    close(gradient(lambda *a: scanned(*a)[0].log_likelihood), gradient(kf.log_likelihood), size=1)


def test_a_float64_state_goes_on_in_float32():
    z = kf.datasets.nile()
    with jax.enable_x64(False):
        _, states = scanned(NILE, jnp.asarray(z))
    assert states.mean.dtype == np.float32
    close(states.mean, kf.kalman_filter(NILE, z).mean, 1e-6)


def test_a_failure_names_its_step_and_stays():
    _, states = scanned(UNIT, np.array([1, 2, np.inf, 3]))
    assert states.status.ok.tolist() == [True, True, False, False]
    assert "z holds infinity at step 2" in states.status.message and np.isnan(states.mean[3])


def test_errors_name_the_cause():
    state = kf.initial_state(UNIT)
    with pytest.raises(ValueError, match=r"z must have shape \(1,\)"):
        kf.update(UNIT, state, [1, 2])
    with pytest.raises(ValueError, match="can replace A, W, Q, state_offset; got R"):
        kf.predict(UNIT, state, R=1)
