"""Plain mixtures. Times are for one EM iteration, or for one query of 100,000."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxkf as kf
from bench.timing import Case

N, ITERATIONS = 100_000, 10
# The gmr package gives covariances one query at a time, so it gets only this many.
LOOPED = 200
SHAPES = [
    (3, 5, 30_000),
    (3, 20, N),
    (8, 10, N),
    (5, 7, 1_000_000),
    (11, 13, N),
    (16, 5, N),
    (16, 20, 30_000),
]


def clusters(D, K, dtype, N=N):
    """Simulated clusters with random covariances, and a start for EM."""
    rng = np.random.default_rng(D + K)
    means, roots = 3 * rng.normal(size=(K, D)), rng.normal(size=(K, D, 2 * D)) / (2 * D) ** 0.5
    x = np.concatenate(
        [m + rng.normal(size=(N // K + 1, 2 * D)) @ r.T for m, r in zip(means, roots, strict=True)]
    )
    x = rng.permutation(x)[:N].astype(dtype)
    return x, kf.GMM.init(x, n_components=K)


def our_em(x, start):
    return lambda: kf.em(start, x, reg=0, tol=None, max_iter=ITERATIONS).model.means


def sklearn_em(x, start):
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore", ConvergenceWarning)
    peer = GaussianMixture(
        len(start.weights),
        tol=0,
        reg_covar=0,
        max_iter=ITERATIONS,
        init_params="random_from_data",
        weights_init=start.weights,
        means_init=start.means,
        precisions_init=np.linalg.inv(start.covs),
    )
    return lambda: peer.fit(x).means_


def gmmx_em(x, start):
    from gmmx import EMFitter, GaussianMixtureModelJax

    fitter = EMFitter(max_iter=ITERATIONS, tol=-1.0, reg_covar=0.0)
    with jax.enable_x64(False):
        peer = GaussianMixtureModelJax.from_squeezed(start.means, start.covs, start.weights)

    def run():
        with jax.enable_x64(False):
            return fitter.fit(x, peer).gmm.means

    return run


def em64(chosen):
    for D, K, N in SHAPES[chosen]:
        given = clusters(D, K, np.float64, N)
        peers = {"sklearn": lambda given=given: sklearn_em(*given)}
        yield Case("EM, float64", f"D={D} K={K} N={N:,}", our_em(*given), peers, 10, ITERATIONS)


def em32(chosen, shapes=SHAPES):
    for D, K, N in shapes[chosen]:
        x, start = clusters(D, K, np.float32, N)
        given = jnp.asarray(x), start
        peers = {"gmmx": lambda given=given: gmmx_em(*given)}
        yield Case(
            "EM, float32", f"D={D} K={K} N={N:,}", our_em(*given), peers, 5, ITERATIONS, 1e-3
        )


def gmr_cases(D, K, inputs):
    x, gmm = clusters(D, K, np.float64)
    t, columns = x[:, :inputs].copy(), np.arange(inputs)

    def peer():
        import gmr

        return gmr.GMM(K, priors=gmm.weights, means=gmm.means, covariances=gmm.covs)

    def their_means():
        model = peer()
        return lambda: model.predict(columns, t)

    def their_moments():
        model = peer()

        def run():
            found = [model.condition(columns, query).to_mvn() for query in t[:LOOPED]]
            return np.array([f.mean for f in found]), np.array([f.covariance for f in found])

        return run

    shape = f"D={D} K={K} inputs={inputs}"
    means = jax.jit(lambda gmm, t: kf.gmr(gmm, t, inputs=columns).mean)
    yield Case("GMR, means (`predict`)", shape, lambda: means(gmm, t), {"gmr": their_means}, 30, N)
    yield Case(
        "GMR, means and covariances (`condition`)",
        shape,
        lambda: kf.gmr(gmm, t, inputs=columns),
        {"gmr": their_moments},
        30,
        N,
        peer_units=LOOPED,
        comparable=lambda: kf.gmr(gmm, t[:LOOPED], inputs=columns),
    )


def gmr(chosen):
    for shape in [(3, 5, 1), (4, 10, 1), (8, 10, 3), (7, 20, 1)][chosen]:
        yield from gmr_cases(*shape)


SUITES = [em64, em32, gmr]
