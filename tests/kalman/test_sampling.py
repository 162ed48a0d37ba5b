"""Random paths have the moments of the joint Gaussian, across time too."""

import dense
import jax
import numpy as np
import pytest
from dense import VARYING, close, random_model
from jax.test_util import check_grads
from models import CV, UNIT

import jaxkf as kf

KEY, DRAWS = jax.random.key(0), 20_000


def has_moments(draws, mean, cov):
    """Each sample moment must lie within 5 standard errors."""
    draws, std = draws.reshape(DRAWS, -1), np.sqrt(np.diag(cov).clip(0)) + 1e-6
    assert (np.abs(draws.mean(0) - mean.ravel()) < 5 * std / DRAWS**0.5).all()
    assert (np.abs(np.cov(draws.T) - cov) < 5 * np.outer(std, std) * (2 / DRAWS) ** 0.5).all()


@pytest.mark.parametrize("varying", [(), VARYING])
def test_simulate(varying):
    model, _ = random_model(0, T=4, varying=varying)
    x, z = jax.vmap(lambda key: kf.simulate(model, 4, key=key))(jax.random.split(KEY, DRAWS))
    has_moments(np.hstack([x.reshape(DRAWS, -1), z.reshape(DRAWS, -1)]), *dense.joint(model, 4))


def test_simulate_from_a_start():
    model = CV.replace(Q=np.zeros((2, 2)), P0="diffuse")
    with pytest.raises(ValueError, match="start="):
        kf.simulate(model, 2, key=KEY)
    states, _ = kf.simulate(model, 2, key=KEY, start=[1, 2])
    assert type(states) is np.ndarray and states.tolist() == [[3, 2], [5, 2]]
    first = model.replace(P0=kf.Prior(diffuse=True, at="first"))
    assert kf.simulate(first, 2, key=KEY, start=[1, 2])[0].tolist() == [[1, 2], [3, 2]]


@pytest.mark.parametrize("exact", [False, True])
def test_posterior(exact):
    model, z = random_model(1, T=5, varying=VARYING)
    model = model.replace(U=(not exact) * model.U)
    expected = dense.Posterior(dense.joint(model, 5), z, 5)
    draws = kf.sample_posterior(model, z, key=KEY, samples=DRAWS)
    has_moments(draws, expected.mean, expected.states.reshape(15, 15))


@pytest.mark.slow
@pytest.mark.parametrize("prior", [{"diffuse": True}, {"stationary": True, "at": "first"}])
def test_posterior_has_the_smoothers_moments(prior):
    model, z = random_model(2, T=5)
    model = model.replace(P0=kf.Prior(**prior), x0=None)
    draws, smoothed = (
        kf.sample_posterior(model, z, key=KEY, samples=DRAWS),
        kf.kalman_smoother(model, z),
    )
    cross = smoothed.cross_cov[0]
    has_moments(
        draws[:, :2],
        smoothed.mean[:2],
        np.block([[smoothed.cov[0], cross.T], [cross, smoothed.cov[1]]]),
    )


def test_an_unknown_state_cannot_be_drawn():
    with pytest.raises(kf.NumericalError, match="diffuse state unknown"):
        kf.sample_posterior(UNIT.replace(P0="diffuse"), [None], key=KEY)


@pytest.mark.slow
def test_derivatives():
    model, z = random_model(3, n=2, T=3, gaps=0)

    @jax.jit
    def draws(A, root):
        moved = model.replace(A=A, Q=root @ root.T)
        return kf.simulate(moved, 3, key=KEY)[1], kf.sample_posterior(moved, z, key=KEY)

    check_grads(draws, (model.A, np.linalg.cholesky(model.Q)), order=1, modes=["rev"])
    close(draws(model.A, np.linalg.cholesky(model.Q))[0], kf.simulate(model, 3, key=KEY)[1])
