"""The EM loop takes a model that is no mixture, and a new covariance structure is one subclass."""

import jax
import jax.numpy as jnp
import numpy as np
from dense import close
from sklearn.mixture import GaussianMixture

import jaxkf as kf
from jaxkf.core.status import first_failure
from jaxkf.mixture import loop
from jaxkf.mixture.base import Mixture


class NoisyLevels:
    """z = x + v with x ~ N(0, q) and v ~ N(0, 1). The model is the variance q."""

    def e_step(self, q, z):
        gain = q / (q + 1)
        log_likelihood = jax.scipy.stats.norm.logpdf(z, scale=jnp.sqrt(q + 1)).sum()
        return loop.Expectation(log_likelihood, ((gain * z) ** 2).mean() + gain)

    def m_step(self, q, second_moment):
        return second_moment


def test_the_loop_fits_a_model_that_is_no_mixture():
    z, problem = 3 * np.random.default_rng(0).normal(size=50), NoisyLevels()
    state = loop.begin(problem, jnp.ones(()), z, 100, jnp.zeros(()), first_failure())
    state = loop.run(problem, state, z)
    assert state.converged
    close(state.model, (z**2).mean() - 1, 1e-3)


class DiagonalGMM(Mixture):
    """A mixture with `means` (K, D) and a variance for each column, `noise` (K, D)."""

    means: jax.Array
    noise: jax.Array

    def _log_densities(self, cache, x):
        std = jnp.sqrt(self.noise)[..., None]
        return jax.scipy.stats.norm.logpdf(x, self.means[..., None], std).sum(1)

    def _maximize(self, statistics, ridge):
        return statistics.mean, ridge.apply(jnp.linalg.diagonal(statistics.cov))

    def _has_full_rank(self, statistics, ridge):
        variances = jnp.linalg.diagonal(statistics.cov)
        return (variances > ridge.negligible(variances)).all((1, 2))

    @classmethod
    def _initial(cls, partition, samples, ridge, n_factors):
        noise = jnp.tile(ridge.variances, (partition.K, 1))
        whole = cls(jnp.ones(partition.K, noise.dtype), jnp.zeros_like(noise), noise)
        return whole._refit(partition, samples, ridge)

    def _draw(self, key, components, features):
        std = jnp.sqrt(self.noise)[components]
        return self.means[components] + std * jax.random.normal(key, std.shape, std.dtype)

    def _component_parameters(self, D):
        return 2 * D


def test_a_new_structure_gets_em_and_the_public_methods():
    x = np.random.default_rng(0).normal(size=(200, 2)) + 6 * (np.arange(200) < 50)[:, None]
    start = DiagonalGMM.init(x, n_components=2)
    result = kf.em(start, x, reg=0, tol=1e-12)
    peer = GaussianMixture(
        2, covariance_type="diag", reg_covar=0, tol=1e-12, means_init=start.means
    )
    peer.fit(x)
    close(result.model, (peer.weights_, peer.means_, peer.covariances_), 1e-5)
    close(result.model.bic(x), peer.bic(x))
    close(kf.em(start, lambda: [x], reg=0, tol=1e-12), result)
    assert result.model.sample(3, key=jax.random.key(0)).shape == (3, 2)
