"""What a plain mixture offers: marginals, maps, its mode, and conversion."""

import jax
import numpy as np
import pytest
from dense import close
from equations import random_mixture
from jax.test_util import check_grads
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture

import jaxkf as kf


def plain(seed, **shape):
    (weights, means, covs), X = random_mixture(seed, P=1, **shape)
    return kf.GMM(weights, means[:, 0], covs[:, 0]), X[:, 0]


def density(gmm, x):
    parts = zip(gmm.weights, gmm.means, gmm.covs, strict=True)
    return sum(w * multivariate_normal(mean, cov).pdf(x) for w, mean, cov in parts)


def test_one_frame_is_the_plain_model():
    gmm, x = plain(0)
    framed = kf.em(kf.TPGMM(gmm.weights, gmm.means[:, None], gmm.covs[:, None]), x[:, None]).model
    close((framed.weights, framed.means[:, 0], framed.covs[:, 0]), kf.em(gmm, x).model)


def test_the_joint_is_the_marginal_times_the_conditional():
    gmm, x = plain(1, D=4, N=6)
    given = x[:, [3, 1]]
    parts = (
        gmm.marginal([3, 1]).log_prob(given),
        gmm.condition(given, (3, 1)).log_prob(x[:, [0, 2]]),
    )
    close(sum(parts), np.log(density(gmm, x)))


def test_a_linear_map_changes_the_density_by_its_determinant():
    gmm, x = plain(2)
    moved = gmm.transform(x[:3], x[3])
    close(density(moved, x @ x[:3].T + x[3]) * abs(np.linalg.det(x[:3])), density(gmm, x))
    close(gmm.transform(np.eye(3)[[2, 0]]), gmm.marginal([2, 0]))


@pytest.mark.parametrize("seed", range(8))
def test_the_mode_is_the_highest_point(seed):
    gmm, _ = plain(seed, K=4, D=2, spread=1)
    grid = np.mgrid[-4:4:200j, -4:4:200j].reshape(2, -1).T
    best = minimize(lambda x: -np.log(density(gmm, x)), grid[density(gmm, grid).argmax()], tol=1e-9)
    close(gmm.mode(), best.x, 1e-5)


def test_a_mode_where_components_cross():
    covs = np.array([np.diag([1, 1e-4]), np.diag([1e-4, 1])] * 2)
    gmm = kf.GMM([1, 1, 0, 0], [[1.0, 0], [0, 1], [5, 5], [6, 6]], covs)
    close(gmm.mode(), np.zeros(2), 1e-3, size=1)


def test_the_modes_derivative():
    gmm, _ = plain(3, K=4, D=2, spread=1)
    mode = jax.jit(lambda means: kf.GMM(gmm.weights, means, gmm.covs).mode())
    check_grads(mode, (gmm.means,), order=1, modes=["rev"])


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_conversion_keeps_the_density(covariance_type):
    _, x = plain(4)
    peer = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(x)
    gmm = kf.GMM.from_sklearn(peer)
    close(gmm.log_prob(x), peer.score_samples(x))
    back = gmm.to_sklearn()
    close(
        (back.score_samples(x), back.predict_proba(x)), (gmm.log_prob(x), gmm.responsibilities(x))
    )
    close((gmm.bic(x), gmm.aic(x)), (back.bic(x), back.aic(x)))
    assert back.sample(5)[0].shape == (5, 3) and back.fit(x).score(x) >= peer.score(x) - 1e-6
