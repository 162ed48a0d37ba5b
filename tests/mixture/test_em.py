"""EM against the printed equations and scikit-learn, and under JAX's transformations."""

import equations
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close
from equations import random_mixture
from jax.test_util import check_grads
from sklearn.mixture import GaussianMixture

import jaxkf as kf


def arrays(model):
    return model.weights, model.means, model.covs


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"K": 1, "P": 1, "D": 1},
        {"K": 4, "P": 3, "D": 12, "N": 3001, "spread": 0.3},
        {"N": 20_011, "spread": 1e5},
    ],
    ids=["small", "scalar", "chunked", "far apart"],
)
def test_matches_the_equations(shape):
    start, X = random_mixture(0, **shape)
    result = kf.em(kf.TPGMM(*start), X, reg=0, tol=None, max_iter=4)
    model, history = equations.em(start, X, 4)
    close((arrays(result.model), result.history), (model, history))
    close(result.log_likelihood, history[-1])
    close(result.model.log_prob(X).sum(), history[-1])
    close(result.model.responsibilities(X), equations.e_step(*model, X)[0])
    assert result.iterations == 4 and not result.collapsed.any()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_matches_scikit_learn():
    x = random_mixture(1, K=4, P=1, D=5, N=1000, spread=1)[1][:, 0]
    start = kf.GMM.init(x, n_components=4)
    ours = kf.em(start, x, reg=0, tol=None, max_iter=15)
    peer = GaussianMixture(
        4,
        tol=0,
        reg_covar=0,
        max_iter=15,
        weights_init=start.weights,
        means_init=start.means,
        precisions_init=np.linalg.inv(start.covs),
    ).fit(x)
    close(arrays(ours.model), (peer.weights_, peer.means_, peer.covariances_))
    close(ours.model.log_prob(x), peer.score_samples(x))


@pytest.mark.parametrize("seed", range(5))
def test_likelihood_never_falls_and_stops_at_tol(seed):
    start, X = random_mixture(seed, spread=0.7)
    result = kf.em(kf.TPGMM(*start), X, reg=0, tol=1e-6)
    gains = np.diff(result.history) / len(X)
    assert result.converged and len(result.history) == result.iterations
    assert (gains[:-1] > 1e-6).all() and -1e-12 < gains[-1] <= 1e-6


def test_warns_if_it_stops_early():
    start, X = random_mixture(0, spread=0.7)
    with pytest.warns(kf.ConvergenceWarning, match="max_iter"):
        assert not kf.em(kf.TPGMM(*start), X, max_iter=2).converged


def test_reg_is_a_share_of_each_components_variance():
    start, X = random_mixture(2)
    plain, ridged = (kf.em(kf.TPGMM(*start), X, reg=r, tol=None, max_iter=1) for r in (0, 0.25))
    close(ridged.model.covs, plain.model.covs * (1 + 0.25 * np.eye(3)))


def test_init_by_phase_takes_the_moments_of_equal_spans():
    _, X = random_mixture(3)
    phase = np.random.default_rng(3).permutation(np.linspace(5, 7, len(X)))
    weights, means, covs = equations.m_step(np.eye(4)[np.digitize(phase, [5.5, 6, 6.5])], X)
    found = kf.TPGMM.init(X, n_components=4, phase=phase)
    close(arrays(found), (weights, means, covs * (1 + 1e-6 * np.eye(3))))


def test_init_finds_separate_clusters_with_any_key():
    (_, means, _), X = random_mixture(4, K=6, N=600, spread=30)
    for key in (None, jax.random.key(1), jax.random.PRNGKey(2)):
        found = kf.TPGMM.init(X, n_components=6, key=key).means
        assert (np.abs(found[:, None] - means).max((2, 3)).min(0) < 0.5).all()


def test_whole_weights_equal_repeated_samples():
    _, X = random_mixture(5)
    counts = np.random.default_rng(5).integers(4, size=len(X))

    def fit(X, weights=None):
        start = kf.TPGMM.init(X, n_components=3, sample_weights=weights)
        return kf.em(start, X, sample_weights=weights)

    close(fit(X, counts), fit(X.repeat(counts, axis=0)))


def test_members_of_a_batch_stop_as_they_would_alone():
    X = np.stack([random_mixture(i, spread=s)[1] for i, s in enumerate([0.7, 2, 1e5, 1])])
    X[3, 17, 0, 1] = np.nan

    def fit(X):
        return kf.em(kf.TPGMM.init(X, n_components=3), X, max_iter=300)

    batch = jax.jit(jax.vmap(fit))(X)
    assert batch.status.ok.tolist() == [True, True, True, False]
    assert "row 17" in batch.status.message and jnp.isnan(batch.model.means[3]).all()
    for i in range(3):
        alone = fit(X[i])
        assert batch.iterations[i] == alone.iterations
        close(jax.tree.map(lambda a, i=i: a[i], batch.model), alone.model)
        close(batch.history[i, -1], alone.log_likelihood)


def test_a_bad_member_leaves_the_gradient_of_a_shared_start_whole():
    (weights, means, covs), X = random_mixture(7, N=60)
    X = X.reshape(3, 20, 2, 3)
    X[1, 5, 0, 0] = np.nan

    @jax.jit
    @jax.grad
    def gradient(means, X, counted):
        fit = jax.vmap(lambda X: kf.em(kf.TPGMM(weights, means, covs), X, tol=None, max_iter=1))
        return jnp.where(counted, fit(X).log_likelihood, 0).sum()

    counted = np.array([True, False, True])
    found = gradient(means, X, counted)
    assert np.isfinite(found).all()
    close(found, gradient(means, np.nan_to_num(X), counted))


def test_more_starts_escape_a_poor_one():
    (weights, means, covs), X = random_mixture(8, spread=10)
    poor = kf.TPGMM(weights, means[[0, 0, 0]], covs[[0, 0, 0]])
    alone, several = kf.em(poor, X), kf.em(poor, X, n_init=4)
    close(several.starts[0], alone.log_likelihood)
    assert several.log_likelihood == several.starts.max() > alone.log_likelihood + 100
    close(several.log_likelihood, kf.em(kf.TPGMM(weights, means, covs), X).log_likelihood, 1e-6)


@pytest.mark.parametrize("spread", [1.0, 3e3])
def test_derivatives_of_a_fixed_number_of_iterations(spread):
    (weights, means, covs), X = random_mixture(6, K=2, D=2, N=30, spread=spread)

    @jax.jit
    def fitted(means, X):
        return kf.em(kf.TPGMM(weights, means, covs), X, tol=None, max_iter=2).model.covs

    check_grads(fitted, (means, X), order=1, atol=1e-5, rtol=1e-5)


def test_says_that_a_derivative_needs_a_fixed_number_of_iterations():
    start, X = random_mixture(0)
    with pytest.raises(TypeError, match="tol=None"):
        jax.grad(lambda X: kf.em(kf.TPGMM(*start), X).log_likelihood)(X)
