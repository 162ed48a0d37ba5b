"""Calinon's (2016) equations in NumPy, one loop for each index, as they are printed."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal


def random_mixture(seed, K=3, P=2, D=3, N=200, spread=2.0):
    """Weights, means and covariances, and samples drawn near them."""
    rng = np.random.default_rng(seed)
    means, roots = spread * rng.normal(size=(K, P, D)), rng.normal(size=(K, P, D, D + 2))
    X = means[rng.integers(K, size=N)] + rng.normal(size=(N, P, D))
    return (rng.dirichlet(np.full(K, 5)), means, roots @ roots.swapaxes(-1, -2) / D), X


def e_step(weights, means, covs, X):
    """Eq. 49, and the log-likelihood."""
    K, P, _ = means.shape
    terms = np.empty((len(X), K))
    for i in range(K):
        densities = (multivariate_normal(means[i, j], covs[i, j]).logpdf(X[:, j]) for j in range(P))
        terms[:, i] = np.log(weights[i]) + sum(densities)
    total = logsumexp(terms, axis=1, keepdims=True)
    return np.exp(terms - total), total.sum()


def m_step(h, X):
    """Eqs. 50 to 52."""
    (N, P, D), K = X.shape, h.shape[1]
    means, covs = np.empty((K, P, D)), np.empty((K, P, D, D))
    for i, j in np.ndindex(K, P):
        means[i, j] = h[:, i] @ X[:, j] / h[:, i].sum()
        d = X[:, j] - means[i, j]
        covs[i, j] = (h[:, i] * d.T) @ d / h[:, i].sum()
    return h.sum(0) / N, means, covs


def em(model, X, iterations):
    """The model after some iterations, and the log-likelihood after each."""
    history = []
    for _ in range(iterations):
        model = m_step(e_step(*model, X)[0], X)
        history.append(e_step(*model, X)[1])
    return model, np.array(history)


def product(means, covs, A, b):
    """The product over frames, by summing precisions."""
    precisions = np.linalg.inv(A @ covs @ A.swapaxes(-1, -2))
    world = A @ means[..., None] + b[..., None]
    cov = np.linalg.inv(precisions.sum(1))
    return (cov @ (precisions @ world).sum(1))[..., 0], cov


def condition(weights, means, covs, t, inputs):
    """Eq. 70 for one query."""
    i, o = list(inputs), [c for c in range(means.shape[1]) if c not in inputs]
    parts = []
    for weight, mean, cov in zip(weights, means, covs, strict=True):
        slope = cov[np.ix_(o, i)] @ np.linalg.inv(cov[np.ix_(i, i)])
        h = weight * multivariate_normal(mean[i], cov[np.ix_(i, i)]).pdf(t)
        rest = cov[np.ix_(o, o)] - slope @ cov[np.ix_(i, o)]
        parts.append((h, mean[o] + slope @ (t - mean[i]), rest))
    h, means, covs = map(np.array, zip(*parts, strict=True))
    return h / h.sum(), means, covs


def gmr(*arguments):
    """Eqs. 71 and 75 for one query."""
    h, means, covs = condition(*arguments)
    mean = h @ means
    second = sum(w * (cov + np.outer(m, m)) for w, m, cov in zip(h, means, covs, strict=True))
    return mean, second - np.outer(mean, mean)


def factor_covs(loadings, noise):
    """Eq. 54; isotropic noise is (K, P)."""
    noise = noise if noise.ndim == 3 else noise[..., None]
    return loadings @ loadings.swapaxes(-1, -2) + noise[..., None] * np.eye(loadings.shape[-2])


def mfa_step(weights, means, loadings, noise, X):
    """Eqs. 57 to 63."""
    covs, d = factor_covs(loadings, noise), loadings.shape[-1]
    weights, means, S = m_step(e_step(weights, means, covs, X)[0], X)
    new, psi = np.empty_like(loadings), np.empty_like(noise)
    for at in np.ndindex(means.shape[:2]):
        B = loadings[at].T @ np.linalg.inv(covs[at])
        new[at] = S[at] @ B.T @ np.linalg.inv(np.eye(d) - B @ loadings[at] + B @ S[at] @ B.T)
        psi[at] = np.diag(S[at] - new[at] @ B @ S[at])
    return weights, means, new, psi


def mppca_step(weights, means, loadings, noise, X):
    """Eqs. 64 to 68."""
    D, d = loadings.shape[-2:]
    weights, means, S = m_step(e_step(weights, means, factor_covs(loadings, noise), X)[0], X)
    new, sigma = np.empty_like(loadings), np.empty_like(noise)
    for at in np.ndindex(noise.shape):
        L = loadings[at]
        inverse = np.linalg.inv(L.T @ L + np.eye(d) * noise[at])
        new[at] = S[at] @ L @ np.linalg.inv(np.eye(d) * noise[at] + inverse @ L.T @ S[at] @ L)
        sigma[at] = np.trace(S[at] - S[at] @ L @ inverse @ new[at].T) / D
    return weights, means, new, sigma


def pgmm_terms(weights, maps, covs, x, features):
    """The logarithm of the numerator of eq. 76, (N, K)."""
    Q = np.column_stack([features, np.ones(len(x))])
    parts = zip(weights, maps, covs, strict=True)
    return np.array(
        [np.log(w) + multivariate_normal(cov=C).logpdf(x - Q @ Z.T) for w, Z, C in parts]
    ).T


def pgmm_step(weights, maps, covs, x, features):
    """Eqs. 76 to 80."""
    terms, Q = (
        pgmm_terms(weights, maps, covs, x, features),
        np.column_stack([features, np.ones(len(x))]),
    )
    h = np.exp(terms - logsumexp(terms, axis=1, keepdims=True))
    maps, covs = np.empty_like(maps), np.empty_like(covs)
    for i in range(len(weights)):
        maps[i] = (h[:, i] * x.T) @ Q @ np.linalg.inv((h[:, i] * Q.T) @ Q)
        residuals = x - Q @ maps[i].T
        covs[i] = (h[:, i] * residuals.T) @ residuals / h[:, i].sum()
    return h.sum(0) / len(x), maps, covs
