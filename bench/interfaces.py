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


def mixtures(D, K, N):
    x, gmm = clusters(D, K, np.float64, N)
    shape, key = f"D={D} K={K} N={N:,}", jax.random.key(0)
    yield "em_step", shape, lambda gmm, x: kf.em_step(gmm, x).model.means, (gmm, x)
    yield "log_prob", shape, kf.GMM.log_prob, (gmm, x)
    yield "sample", shape, lambda gmm: gmm.sample(N, key=key), (gmm,)
    yield "gmr", shape, lambda gmm, t: kf.gmr(gmm, t).mean, (gmm, x[:, :1])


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
    return Case(
        f"`{name}`, {np.dtype(dtype)}", shape, lambda: function(*held), {}, interfaces=interfaces
    )


def interfaces(chosen):
    small, large = ((3, 2, 101), (3, 3, 301), 51), ((9, 5, 5003), (7, 9, 50_021), 2001)
    combinations = [(small, np.float32), (small, float), (large, np.float32), (large, float)]
    for (sizes, counts, steps), dtype in combinations[chosen]:
        for features in state_space(*sizes), mixtures(*counts), movements(steps):
            yield from (case(*feature, dtype) for feature in features)


SUITES = [interfaces]
