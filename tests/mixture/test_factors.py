"""TP-MFA and TP-MPPCA against the printed equations, closed forms and scikit-learn."""

import re

import equations
import jax
import numpy as np
import pytest
from dense import close
from sklearn.decomposition import PCA, FactorAnalysis

import jaxkf as kf

STEPS = {kf.TPMFA: equations.mfa_step, kf.TPMPPCA: equations.mppca_step}
classes = pytest.mark.parametrize("cls", STEPS)


def low_rank(cls, seed, K=3, P=2, D=7, d=2, N=1500, spread=1.0):
    """A model's arrays, and samples drawn near it."""
    rng = np.random.default_rng(seed)
    means, loadings = spread * rng.normal(size=(K, P, D)), rng.normal(size=(K, P, D, d))
    noise = rng.uniform(0.3, 1, (K, P, D) if cls is kf.TPMFA else (K, P))
    chosen = rng.integers(K, size=N)
    X = means[chosen] + (loadings[chosen] @ rng.normal(size=(N, P, d, 1)))[..., 0]
    arrays = rng.dirichlet(np.full(K, 5)), means, loadings + 0.3, noise
    return arrays, X + 0.5 * rng.normal(size=X.shape)


@classes
@pytest.mark.parametrize("spread", [1.0, 1e5], ids=["overlapping", "far apart"])
def test_a_step_matches_the_equations(cls, spread):
    arrays, X = low_rank(cls, 0, spread=spread)
    model, covs = cls(*arrays), equations.factor_covs(*arrays[2:])
    h, log_likelihood = equations.e_step(*arrays[:2], covs, X)
    step = kf.em_step(model, X, reg=0)
    close((step.model, step.log_likelihood), (STEPS[cls](*arrays, X), log_likelihood))
    close(
        (model.covs, model.responsibilities(X), model.log_prob(X).sum()), (covs, h, log_likelihood)
    )


@classes
def test_the_factors_given_a_sample(cls):
    arrays, X = low_rank(cls, 1, N=5)
    _, means, loadings, noise = arrays
    B = loadings.mT @ np.linalg.inv(equations.factor_covs(loadings, noise))
    found = cls(*arrays).factors(X)
    close(found.mean, (B @ (X[:, None] - means)[..., None])[..., 0])
    close(found.cov, np.array([np.eye(2) - B @ loadings] * 5))


@classes
def test_adapt_is_that_of_the_full_covariances(cls):
    (weights, means, *rest), X = low_rank(cls, 2)
    A, b = np.random.default_rng(2).normal(size=(2, 7, 7)) + 3 * np.eye(7), X[0]
    expected = equations.product(means, equations.factor_covs(*rest), A, b)
    close(cls(weights, means, *rest).adapt(kf.Frames(A, b)), (weights, *expected))


def one_component(cls):
    X = low_rank(kf.TPMFA, 3, K=1, P=1, N=400)[1]
    return kf.em(cls.init(X, 1, n_factors=2), X, reg=0, tol=1e-14, max_iter=5000), X[:, 0]


def test_one_component_reaches_probabilistic_pca():
    result, x = one_component(kf.TPMPPCA)
    close(result.model.covs[0, 0], PCA(2).fit(x).get_covariance() * 399 / 400, 1e-5)


def test_one_component_reaches_factor_analysis():
    result, x = one_component(kf.TPMFA)
    peer = FactorAnalysis(2, tol=1e-10, max_iter=10_000, svd_method="lapack").fit(x)
    close(result.log_likelihood, peer.score_samples(x).sum())


@classes
def test_no_square_matrix_is_formed(cls):
    def fit(X):
        return kf.em(cls.init(X, 2, n_factors=3), X)

    program = jax.jit(fit).lower(np.zeros((50, 2, 211))).as_text()
    assert "x211x" in program and not re.search(r"211x(\d+x)*211x", program)


def test_few_samples_in_many_dimensions_favour_the_subspace_models():
    X = low_rank(kf.TPMFA, 4, D=24, N=400, spread=3)[1]
    train, test = X[:100], X[100:]

    def held_out(cls, **options):
        return kf.em(cls.init(train, 3, **options), train).model.log_prob(test).mean()

    assert held_out(kf.TPMPPCA, n_factors=2) > held_out(kf.TPGMM) + 20
