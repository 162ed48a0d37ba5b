"""Mixtures with frames, beside NumPy versions of the equations, as no package has them."""

import jax
import numpy as np

import jaxkf as kf
from bench import mixture, recorded
from bench.timing import Case, writing

ITERATIONS = 50


def local_samples(demos, frames):
    timed = (np.column_stack([np.linspace(0, 1, len(x)), x]) for x in demos)
    return np.concatenate([f.with_time().to_local(x) for x, f in zip(timed, frames, strict=True)])


def numpy_step(weights, means, covs, X):
    """Eqs. 49 to 52 for X (P, N, D), with no loop."""
    W = np.linalg.inv(np.linalg.cholesky(covs))
    white = (X - means[:, :, None]) @ W.mT
    log_scale = np.log(weights) + np.log(W.diagonal(axis1=-2, axis2=-1)).sum((1, 2))
    logits = log_scale[:, None] - 0.5 * np.einsum("kpnd,kpnd->kn", white, white)
    h = np.exp(logits - logits.max(0))
    h /= h.sum(0)
    share = h / h.sum(1, keepdims=True)
    means = (share @ X).swapaxes(0, 1)
    d = X - means[:, :, None]
    return h.mean(1), means, (d * share[:, None, :, None]).mT @ d


def numpy_factor_step(weights, means, loadings, noise, X):
    """Eqs. 57 to 63."""
    D, d = loadings.shape[-2:]
    covs = loadings @ loadings.mT + noise[..., None] * np.eye(D)
    weights, means, S = numpy_step(weights, means, covs, X)
    B = np.linalg.solve(covs, loadings).mT
    new = S @ B.mT @ np.linalg.inv(np.eye(d) - B @ loadings + B @ S @ B.mT)
    return weights, means, new, (S - new @ (B @ S)).diagonal(axis1=-2, axis2=-1)


def iteration(work, shape, start, X, step, count, target):
    frames_first = X.swapaxes(0, 1).copy()

    def ours():
        return kf.em(start, X, reg=0, tol=None, max_iter=count).model.means

    def theirs():
        arrays = jax.tree.leaves(start)
        for _ in range(count):
            arrays = step(*arrays, frames_first)
        return arrays[1]

    return Case(work, shape, ours, {"(NumPy)": lambda: theirs}, target, count)


def tpgmm(chosen):
    for name, demos, frames, _ in recorded.demonstrations(recorded.NAMES[chosen]):
        X = local_samples(demos, frames)
        start = kf.TPGMM.init(X, 5, phase=X[:, 0, 0])
        yield iteration(
            "TP-GMM iteration", f"{name}, N={len(X)} K=5", start, X, numpy_step, ITERATIONS, 10
        )


def low_rank(D, N, seed=0, K=4, P=2, d=5):
    """Simulated samples from a TP-MFA."""
    rng = np.random.default_rng(seed)
    means, loadings = rng.normal(size=(K, P, D)), rng.normal(size=(K, P, D, d))
    model = kf.TPMFA(np.ones(K), means, loadings, rng.uniform(0.2, 0.6, (K, P, D)))
    return model.sample(N, key=jax.random.key(seed))


def tpmfa(chosen):
    for D, target in [(400, None), (200, 10), (100, None)][chosen]:
        X = low_rank(D, 5000)
        start, shape = kf.TPMFA.init(X, 4, n_factors=5), f"D={D} d=5 K=4 P=2 N=5,000"
        yield iteration("TP-MFA iteration", shape, start, X, numpy_factor_step, 10, target)


def skills(chosen):
    count = 1000
    X = np.stack([local_samples(*kf.datasets.simulated_reaches(4, seed=i)) for i in range(count)])
    starts = jax.vmap(lambda X: kf.TPGMM.init(X, 5, phase=X[:, 0, 0]))(X)
    members = [
        (jax.tree.map(lambda a, i=i: a[i], starts), jax.device_put(X[i])) for i in range(count)
    ]
    for name, options in ("to convergence", {}), ("20 iterations", {"tol": None, "max_iter": 20}):
        fit = jax.jit(lambda start, X, options=options: kf.em(start, X, **options).model.means)
        together = jax.jit(jax.vmap(fit))
        yield Case(
            f"1,000 skills under `vmap`, {name}",
            "N=400 K=5 P=2 D=3",
            lambda together=together: together(starts, X),
            {"(one compiled fit)": lambda fit=fit: lambda: np.array([fit(*m) for m in members])},
            1,
            count,
        )


def situations(chosen, count=10_000):
    looped, t = 100, np.linspace(0, 1, 200)[:, None]
    X = local_samples(*kf.datasets.simulated_reaches(5))
    model = kf.em(kf.TPGMM.init(X, 6, phase=X[:, 0, 0]), X).model
    _, frames = kf.datasets.simulated_reaches(count, steps=2, seed=1)
    frames = jax.vmap(kf.Frames.with_time)(jax.tree.map(lambda *a: np.stack(a), *frames))
    A, b = np.asarray(frames.A[:looped]), np.asarray(frames.b[:looped])

    def peer():
        import gmr

        def path(A, b):
            precisions = np.linalg.inv(A @ model.covs @ A.mT)
            covs = np.linalg.inv(precisions.sum(1))
            pulls = np.matvec(precisions, np.matvec(A, model.means) + b).sum(1)
            means = np.matvec(covs, pulls)
            return gmr.GMM(6, priors=model.weights, means=means, covariances=covs).predict([0], t)

        return lambda: np.array(list(map(path, A, b)))

    for name, part in ("means", lambda path: path.mean), ("with covariances", lambda path: path):
        paths = jax.jit(jax.vmap(lambda f, part=part: part(kf.gmr(model.adapt(f), t))))
        written = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(paths.eval_shape(frames)))
        yield Case(
            f"`adapt` and GMR under `vmap`, {name}",
            f"{count:,} situations of 200 steps, K=6 D=3; {written / 1e6:.0f} MB out",
            lambda paths=paths: paths(frames),
            {"gmr": peer},
            30,
            count,
            peer_units=looped,
            comparable=lambda paths=paths: jax.tree.leaves(paths(frames))[0][:looped],
            interfaces={"writing alone": (writing(paths, frames), count)},
        )


def memory(chosen):
    for N in [100_000, 10_000_000][chosen]:
        x, start = mixture.clusters(4, 8, np.float64, N)
        given = start, jax.device_put(x), jax.numpy.ones(N)
        fit = jax.jit(lambda start, x, w: kf.em(start, x, sample_weights=w, tol=None, max_iter=3))
        size = fit.lower(*given).compile().memory_analysis().temp_size_in_bytes
        shape = f"D=4 K=8 N={N:,}; {size / 1e6:.1f} MB"
        yield Case("EM, with weights", shape, lambda fit=fit, given=given: fit(*given), {}, units=3)


SUITES = [tpgmm, tpmfa, skills, situations, memory]
