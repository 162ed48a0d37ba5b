"""Whole jobs on NumPy and on JAX arrays. They pass with `jax_enable_x64` on and off."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.mixture import GaussianMixture

import jaxkf as kf

pytestmark = pytest.mark.slow

# Durbin and Koopman's estimates for the Nile, and its filtered level in 1970.
NOISE, LEVEL, LAST = 15098.5, 1469.2, 798.37
NILE = kf.StateSpaceModel(A=1.0, H=1.0, Q=LEVEL, R=NOISE, P0="diffuse")


@pytest.fixture(params=["NumPy", "JAX", "jit"])
def call(request):
    """Calls a job on arrays of one kind, and gives its results with the accuracy that is due."""

    def run(job, *arrays):
        if request.param == "NumPy":
            results = job(*arrays)
            assert all(a.dtype == np.float64 for a in jax.tree.leaves(results))
            assert not any(isinstance(a, jax.Array) for a in jax.tree.leaves(results))
            return results, 1e-4
        job = jax.jit(job) if request.param == "jit" else job
        results = job(*jax.tree.map(jnp.asarray, arrays))
        assert all(a.dtype == jnp.zeros(()).dtype for a in jax.tree.leaves(results))
        return results, 1e-4 if jax.enable_x64.value else 5e-3

    return run


def test_fit_and_forecast(call):
    def job(z):
        result = kf.fit(kf.models.local_level(), z)
        errors = result.std_errors["noise.variance"]
        return result.params["noise.variance"], errors, result.forecast(2).mean[1, 0]

    found, rtol = call(job, kf.datasets.nile())
    np.testing.assert_allclose(found, [NOISE, 3145.5, LAST], 10 * rtol)


def test_fit_of_a_function_that_reads_an_array(call):
    def job(z, R):
        build = lambda p: NILE.replace(Q=p["q"], R=R)  # noqa: E731
        result = kf.fit(build, z, params={"q": kf.Positive(1.0)})
        return result.params["q"], result.forecast(1).mean[0, 0]

    found, rtol = call(job, kf.datasets.nile(), np.full((1, 1), NOISE))
    np.testing.assert_allclose(found, [LEVEL, LAST], rtol)


class Walk(kf.models.Component):
    name = "walk"

    def parameters(self, z):
        return {"variance": kf.Positive(kf.models.step_variance(z)[0])}

    def block(self, p):
        return kf.models.Block(A=np.eye(1), Q=p["variance"] * np.eye(1), H=np.eye(1), diffuse=True)


@pytest.mark.parametrize("term", [kf.models.local_level(), Walk()], ids=["ready", "own"])
def test_fit_each(call, term):
    scales = np.array([1.0, 0.1, 30.0])
    job = lambda zs: kf.fit_each(term, zs).params["noise.variance"]  # noqa: E731
    found, rtol = call(job, scales[:, None, None] * kf.datasets.nile()[:, None])
    np.testing.assert_allclose(found, NOISE * scales**2, rtol)


def test_a_dated_fit_of_ones_own_term_is_saved_and_goes_on(tmp_path):
    z = pd.Series(kf.datasets.nile(), pd.period_range("1871", periods=100, freq="Y"))
    kf.save(tmp_path / "fit", kf.fit(Walk(), z))
    result = kf.load(tmp_path / "fit", spec=Walk())
    assert "walk.variance" in result.summary()
    np.testing.assert_allclose(result.forecast(3).to_frame().loc["1973", "mean"], LAST, 1e-4)
    np.testing.assert_allclose(result.components()["walk"].mean[-1], LAST, 1e-4)


def test_filter_smoother_and_online_steps_end_at_one_level(call):
    def job(z):
        state = kf.initial_state(jax.tree.map(lambda a: a + 0 * z[0], NILE))
        for t in range(-3, 0):
            state = kf.update(NILE, kf.predict(NILE, state), z[t])
        ends = kf.kalman_filter(NILE, z).mean[-1, 0], kf.kalman_smoother(NILE, z).mean[-1, 0]
        return *ends, state.mean[0] / kf.kalman_filter(NILE, z[-3:]).mean[-1, 0]

    found, rtol = call(job, kf.datasets.nile())
    np.testing.assert_allclose(found, [LAST, LAST, 1], rtol)


def test_training_by_gradient():
    z, optimizer = jnp.asarray(kf.datasets.nile()), optax.adamw(0.1, weight_decay=1e-6)
    tree = kf.trainable(NILE.replace(Q=jnp.asarray(1e3), R=jnp.asarray(1e4)), free=("Q", "R"))

    @jax.jit
    def step(tree, state):
        gradient = jax.grad(lambda tree: -kf.log_likelihood(kf.unwrap(tree), z))(tree)
        updates, state = optimizer.update(gradient, state, tree)
        return optax.apply_updates(tree, updates), state

    state = optimizer.init(tree)
    for _ in range(300):
        tree, state = step(tree, state)
    model = kf.unwrap(tree)
    assert model.A == 1 and model.H == 1
    np.testing.assert_allclose(np.ravel([model.R, model.Q]), [NOISE, LEVEL], 0.01)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_em_and_regression(call):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2)) @ [[1, 0.5], [0, 1]] + 4 * rng.integers(2, size=(400, 1))
    start = kf.GMM.init(x, n_components=2)
    precisions = np.linalg.inv(start.covs)
    options = {"weights_init": start.weights, "means_init": start.means, "max_iter": 5}
    peer = GaussianMixture(2, reg_covar=0, tol=0, precisions_init=precisions, **options).fit(x)

    def job(start, x):
        model = kf.em(start, x, reg=0, tol=None, max_iter=5).model
        return model.covs, kf.gmr(model, x[:5, :1], inputs=(0,)).mean

    (covs, means), rtol = call(job, start, x)
    np.testing.assert_allclose(covs, peer.covariances_, rtol)
    expected = kf.gmr(kf.GMM.from_sklearn(peer), x[:5, :1], inputs=(0,)).mean
    np.testing.assert_allclose(means, expected, rtol)


def test_learn_reproduce_and_track(call):
    demos, frames = kf.datasets.simulated_reaches(count=7)

    def job(skill, frames):
        path = skill.reproduce(frames, via=kf.Via(phase=[1.0], value=demos[6][-1:]))
        return path.mean, kf.track(path).position

    skill = kf.learn(demos[:6], frames[:6])
    (path, tracked), rtol = call(job, skill, frames[6])
    length = np.linalg.norm(demos[6][-1] - demos[6][0])
    np.testing.assert_allclose(path[-1], demos[6][-1], atol=rtol * length)
    assert np.sqrt(((path - demos[6]) ** 2).sum(1).mean()) < 2 * skill.held_out_error
    assert np.abs(tracked - path).max() < 0.05 * length
