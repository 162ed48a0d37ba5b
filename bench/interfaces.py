"""Every feature through every interface. Times are for one call, or one member of a `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkf as kf
from bench.kalman import problem
from bench.mixture import clusters
from bench.timing import Case

MEMBERS = 7


def state_space(n, m, T):
    (A, H, Q, R), z = problem(n, m, T, gaps=0.02)
    model, key = kf.StateSpaceModel(A=A, H=H, Q=Q, R=R, P0=np.eye(n)), jax.random.key(0)
    shape, given = f"n={n} m={m} T={T:,}", (model, z)
    yield "log_likelihood", shape, kf.log_likelihood, given
    yield "kalman_filter", shape, lambda model, z: kf.kalman_filter(model, z).mean, given
    yield "kalman_smoother", shape, lambda model, z: kf.kalman_smoother(model, z).mean, given
    yield "forecast", shape, lambda model, z: kf.forecast(model, z, 21).mean, given
    yield "simulate", shape, lambda model: kf.simulate(model, T, key=key)[1], (model,)
    yield "sample_posterior", shape, lambda model, z: kf.sample_posterior(model, z, key=key), given
    yield "predict, update", f"n={n} m={m}", online_step, (model, z[0])
    continuous, dt = (A - np.eye(n), Q), np.linspace(0.5, 2, T)
    yield (
        "discretize",
        f"n={n} T={T:,}",
        lambda c: kf.discretize(c[0], None, c[1], dt)[1],
        (continuous,),
    )


def online_step(model, row):
    return kf.update(model, kf.predict(model, kf.initial_state(model)), row).mean


def fits(T):
    spec, z = kf.models.local_linear_trend(), np.cumsum(problem(2, 1, T)[1])
    yield "fit", f"local linear trend, T={T:,}", lambda z: kf.fit(spec, z).log_likelihood, (z,)


def mixtures(D, K, N):
    x, gmm = clusters(D, K, np.float64, N)
    shape, key = f"D={D} K={K} N={N:,}", jax.random.key(0)
    yield "em_step", shape, lambda gmm, x: kf.em_step(gmm, x).model.means, (gmm, x)
    yield "em", shape, lambda gmm, x: kf.em(gmm, x, tol=None, max_iter=5).model.means, (gmm, x)
    yield "log_prob", shape, kf.GMM.log_prob, (gmm, x)
    yield "sample", shape, lambda gmm: gmm.sample(N, key=key), (gmm,)
    yield "gmr", shape, lambda gmm, t: kf.gmr(gmm, t).mean, (gmm, x[:, :1])


def framed(D, K, N, P=3):
    X = clusters(P * D, K, np.float64, N)[0].reshape(N, P, D)
    shape, features = f"D={D} K={K} P={P} N={N:,}", X[:, 1, :2]
    step = lambda model, X: kf.em_step(model, X).model.means  # noqa: E731
    for cls, options in (
        (kf.TPMFA, {"n_factors": 2}),
        (kf.TPMPPCA, {"n_factors": 2}),
        (kf.TPGMM, {}),
    ):
        model = cls.init(X, K, **options)
        yield f"em_step of a {cls.__name__}", shape, step, (model, X)
    turns = np.linalg.qr(np.random.default_rng(0).normal(size=(N // 10, P, D, D)))[0]
    given = model, kf.Frames(turns, X[: N // 10])
    yield "adapt", f"D={D} K={K} P={P} T={N // 10:,}", lambda m, f: m.adapt(f).means, given
    given = kf.PGMM.init(X[:, 0], K, features=features), X[:, 0], features
    step = lambda model, x, features: kf.em_step(model, x, features=features).model.maps  # noqa: E731
    yield "em_step of a PGMM", f"D={D} K={K} N={N:,}", step, given


def movements(steps):
    demos, frames = kf.datasets.simulated_reaches(count=3)
    skill, shape = kf.learn(demos[:2], frames[:2]), f"{steps:,} steps"
    yield "reproduce", shape, lambda skill, f: skill.reproduce(f, steps).mean, (skill, frames[2])
    yield "track", shape, lambda path: kf.track(path).position, (skill.reproduce(frames[2], steps),)


def case(name, shape, function, given, dtype):
    """The first argument is the one that is differentiated; all of them are batched."""
    held = jax.tree.map(lambda a: np.asarray(a, dtype if a.dtype.kind == "f" else None), given)
    placed = jax.device_put(held)
    stacked = jax.tree.map(lambda a: jnp.stack([a] * MEMBERS), placed)
    jitted, batched = jax.jit(function), jax.jit(jax.vmap(function))
    gradient = jax.jit(jax.grad(lambda *given: function(*given).sum(), allow_int=True))
    interfaces = {
        "JAX": (lambda: function(*placed), 1),
        "jit": (lambda: jitted(*placed), 1),
        "vmap": (lambda: batched(*stacked), MEMBERS),
        "grad": (lambda: gradient(*placed), 1),
    }
    if name == "fit":
        del interfaces["grad"]
    return Case(
        f"`{name}`, {np.dtype(dtype)}", shape, lambda: function(*held), {}, interfaces=interfaces
    )


def interfaces(chosen):
    small, large = ((3, 2, 101), (3, 3, 301), 51), ((9, 5, 5003), (7, 9, 50_021), 2001)
    combinations = [(small, np.float32), (small, float), (large, np.float32), (large, float)]
    for (sizes, counts, steps), dtype in combinations[chosen]:
        kinds = state_space(*sizes), fits(sizes[2]), mixtures(*counts), framed(*counts)
        for features in *kinds, movements(steps):
            yield from (case(*feature, dtype) for feature in features)


SUITES = [interfaces]
