"""Frames, their product and regression, against the printed equations."""

import equations
import jax
import numpy as np
import pytest
from dense import close
from equations import random_mixture
from jax.test_util import check_grads

import jaxkf as kf


def random_frames(seed, *lead, D=3):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(*lead, D, D)) + 2 * np.eye(D), rng.normal(size=(*lead, D))


def stacked(rows):
    return tuple(map(np.array, zip(*rows, strict=True)))


@pytest.mark.parametrize("P, D", [(1, 1), (2, 3), (4, 12)])
def test_product(P, D):
    (weights, means, covs), _ = random_mixture(0, P=P, D=D)
    A, b = random_frames(0, P, D=D)
    gmm = kf.TPGMM(weights, means, covs).adapt(kf.Frames(A, b))
    close(gmm, (weights, *equations.product(means, covs, A, b)))


@pytest.mark.parametrize("D, inputs", [(2, (0,)), (5, (3, 1)), (14, tuple(range(1, 13)))])
def test_regression(D, inputs):
    (weights, means, covs), X = random_mixture(1, P=1, D=D, N=12)
    model, t = (weights, means[:, 0], covs[:, 0]), X[:, 0, inputs]
    gmm = kf.GMM(*model)
    close(kf.gmr(gmm, t, inputs=inputs), stacked(equations.gmr(*model, q, inputs) for q in t))
    expected = stacked(equations.condition(*model, q, inputs) for q in t)
    close(gmm.condition(t, inputs=inputs), expected)


def test_queries_take_any_leading_axes():
    (weights, means, covs), _ = random_mixture(2, P=1)
    model = weights, means[:, 0], covs[:, 0]
    t = np.random.default_rng(2).normal(size=(7, 4001, 1))
    found = kf.gmr(kf.GMM(*model), t)
    for at in [(0, 0), (3, 77), (6, 4000)]:
        close((found.mean[at], found.cov[at]), equations.gmr(*model, t[at], (0,)))
    close(kf.gmr(kf.GMM(*model), t[0, 0]), (found.mean[0, 0], found.cov[0, 0]))


def test_moving_frames_match_row_for_row_and_situations_batch():
    model, X = random_mixture(3, N=5)
    (A, b), tpgmm, t = random_frames(3, 5, 2), kf.TPGMM(*model), X[:, 0, :1]
    frames = kf.Frames(A, b)
    close((A @ frames.to_local(X[:, 0])[..., None])[..., 0] + b, X[:, [0, 0]])
    expected = stacked(
        equations.gmr(model[0], *equations.product(*model[1:], A[i], b[i]), t[i], (0,))
        for i in range(5)
    )
    close(kf.gmr(tpgmm.adapt(frames), t), expected)
    close(jax.vmap(lambda frames, t: kf.gmr(tpgmm.adapt(frames), t))(frames, t), expected)
    close(tpgmm.adapt(kf.Frames(A[0], b)), tpgmm.adapt(kf.Frames(A[[0] * 5], b)))


@pytest.mark.slow
def test_derivatives_through_adapt_and_gmr():
    (weights, means, covs), X = random_mixture(4, K=2, N=3)

    @jax.jit
    def path(means, roots, A, b, t):
        found = kf.gmr(kf.TPGMM(weights, means, roots @ roots.mT).adapt(kf.Frames(A, b)), t)
        return found.mean, found.cov

    point = means, np.linalg.cholesky(covs), *random_frames(4, 2), X[:, 0, :1]
    check_grads(path, point, order=2, modes=["rev"], eps=1e-6, atol=1e-5, rtol=1e-5)


def test_a_tight_frame_leaves_the_loose_directions_their_digits():
    """One frame fixes a slanted direction 1e9 times more tightly than the other knows it."""
    turn = np.array([[0.6, -0.8], [0.8, 0.6]])
    model = kf.TPGMM([1], [[[1, 3], [0, 0]]], [[np.diag([1e-18, 1]), np.eye(2)]])
    gmm = model.adapt(kf.Frames([turn, np.eye(2)], np.zeros((2, 2))))
    close(gmm.means[0], turn @ [1, 1.5], 1e-6)
    close(gmm.covs[0], turn @ np.diag([0, 0.5]) @ turn.T, 1e-6)
    assert np.isfinite(gmm.log_prob(gmm.means))
