"""The filter, the likelihood and their derivatives against one joint Gaussian."""

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import VARYING, close, random_model
from jax.flatten_util import ravel_pytree
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

import jaxkf as kf

MODELS = {
    "constant": {},
    "varying": {"varying": VARYING},
    "wide": {"n": 2, "m": 11, "u": 12, "w": 3, "T": 4, "varying": ("H",)},
    "tall": {"n": 18, "m": 1, "u": 1, "w": 5, "T": 3},
}


@pytest.mark.parametrize("name", MODELS)
def test_filter(name, method):
    model, z = random_model(1, **MODELS[name])
    result = kf.kalman_filter(model, z, method=method)
    joint = jax.jit(dense.joint, static_argnums=1)(model, len(z))
    for t in range(len(z)):
        before, after = dense.Posterior(joint, z, t), dense.Posterior(joint, z, t + 1)
        close((result.mean[t], result.cov[t]), (after.mean[t], after.cov[t]))
        close((result.predicted.mean[t], result.predicted.cov[t]), (before.mean[t], before.cov[t]))
        close(result.innovation.mean[t], z[t] - before.z_mean[t])
        close(result.innovation.cov[t], before.z_cov[t])
        moved = result.gain[t] @ np.nan_to_num(result.innovation.mean[t])
        close(moved, after.mean[t] - before.mean[t])
        assert not result.gain[t][:, np.isnan(z[t])].any()
    expected = jax.jit(lambda model: dense.log_likelihood(model, z, np.isfinite(z)))(model)
    close(result.log_likelihood, expected)


@pytest.mark.parametrize("name", MODELS)
def test_value_and_gradient_for_every_array(name, method):
    model, z = random_model(2, **MODELS[name])
    observed = np.isfinite(z)
    ours = jax.value_and_grad(lambda *a: kf.log_likelihood(*a, method=method), (0, 1))
    theirs = jax.value_and_grad(lambda *a: dense.log_likelihood(*a, observed), (0, 1))
    close(jax.jit(ours)(model, z), jax.jit(theirs)(model, z))


@pytest.mark.slow
@pytest.mark.parametrize("varying", [(), VARYING])
def test_hessian_for_every_array(varying):
    model, z = random_model(3, n=2, T=3, w=1, varying=varying)
    flat, unravel = ravel_pytree((model, z))
    ours = jax.hessian(lambda v: kf.log_likelihood(*unravel(v)))
    theirs = jax.hessian(lambda v: dense.log_likelihood(*unravel(v), np.isfinite(z)))
    close(jax.jit(ours)(flat), jax.jit(theirs)(flat))


@pytest.mark.slow
def test_derivatives_of_the_moments(method):
    model, z = random_model(4, T=4, varying=("A", "R"), gaps=0)
    direction = random_model(5, T=4, varying=("A", "R"), gaps=0)

    def ours(model, z):
        result = kf.kalman_filter(model, z, method=method)
        return result.mean[-1], result.cov[-1]

    def theirs(model, z):
        mean, cov = dense.joint(model, 4)
        gain = jnp.linalg.solve(cov[12:, 12:], cov[12:, 9:12]).T
        return mean[9:12] + gain @ (z.ravel() - mean[12:]), cov[9:12, 9:12] - gain @ cov[12:, 9:12]

    def derivatives(f):
        total = lambda *a: sum(jnp.sin(part).sum() for part in f(*a))  # noqa: E731
        return jax.jvp(f, (model, z), direction), jax.grad(total, (0, 1))(model, z)

    close(*(jax.jit(derivatives, static_argnums=0)(f) for f in (ours, theirs)))


def test_likelihood_matches_statsmodels():
    model, z = random_model(6, n=4, m=3, T=500)
    peer = KalmanFilter(k_endog=3, k_states=4, k_posdef=2, tolerance=0)
    peer.bind(z.copy())
    peer["transition"], peer["selection"], peer["state_cov"] = model.A, model.W, model.Q
    peer["design"], peer["obs_cov"] = model.H, model.U @ model.R @ model.U.T
    peer["state_intercept"], peer["obs_intercept"] = model.state_offset, model.measurement_offset
    peer.initialize_known(
        model.A @ model.x0 + model.state_offset,
        model.A @ model.P0 @ model.A.T + model.W @ model.Q @ model.W.T,
    )
    close(kf.log_likelihood(model, z), peer.loglike(), 1e-11)
