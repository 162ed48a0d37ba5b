"""100,000 samples or queries. Times are for one EM iteration, or for one query."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxkf as kf
from bench.timing import Case

N, ITERATIONS = 100_000, 10
SHAPES = [(3, 5), (3, 20), (8, 10), (5, 7), (11, 13), (16, 5), (16, 20)]


def clusters(D, K, dtype):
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
    for D, K in SHAPES[chosen]:
        given = clusters(D, K, np.float64)
        peers = {"sklearn": lambda given=given: sklearn_em(*given)}
        yield Case("EM, float64", f"D={D} K={K}", our_em(*given), peers, 5, ITERATIONS)


def em32(chosen):
    for D, K in SHAPES[chosen]:
        x, start = clusters(D, K, np.float32)
        given = jnp.asarray(x), start
        peers = {"gmmx": lambda given=given: gmmx_em(*given)}
        yield Case("EM, float32", f"D={D} K={K}", our_em(*given), peers, 5, ITERATIONS, 1e-3)


def gmr_case(D, K, inputs):
    x, gmm = clusters(D, K, np.float64)
    t, columns = x[:, :inputs].copy(), tuple(range(inputs))

    def peer():
        import gmr

        model = gmr.GMM(K, priors=gmm.weights, means=gmm.means, covariances=gmm.covs)
        return lambda: model.predict(np.array(columns), t)

    # Ours computes the covariances too, which the peer leaves out.
    ours = lambda: kf.gmr(gmm, t, inputs=columns).mean  # noqa: E731
    return Case("GMR", f"D={D} K={K} inputs={inputs}", ours, {"gmr": peer}, 30, N)


def gmr(chosen):
    for shape in [(3, 5, 1), (4, 10, 1), (7, 20, 1), (8, 10, 3), (16, 5, 8)][chosen]:
        yield gmr_case(*shape)


SUITES = [em64, em32, gmr]
