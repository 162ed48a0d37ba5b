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
