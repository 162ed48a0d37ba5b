"""The sizes that an accelerator is for. A CPU takes small ones, to show that they run."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxkf as kf
from bench import fitting, framed, mixture
from bench.batches import batch
from bench.kalman import (
    LIKELIHOODS,
    dynamax_model,
    dynamax_parallel,
    our_likelihood,
    our_model,
    problem,
    with_gradient,
)
from bench.timing import Case, accelerated, in_precision


def scaled(count):
    return count if accelerated() else count // 100


def tolerance(dtype):
    return 1e-6 if dtype is float else 1e-2


def models(n, m, T, dtype, target=2):
    work = f"`vmap` of the gradient, {scaled(10_000):,} models, {np.dtype(dtype)}"
    return batch(work, n, m, target, True, scaled(10_000), T, dtype)


def one_series(n, m, T, dtype):
    """dynamax's faster filter on a GPU is its parallel one."""
    T = T if accelerated() else min(T, 100)
    given = jax.tree.map(lambda a: a.astype(dtype), problem(n, m, T))
    contender = lambda likelihood: in_precision(with_gradient(likelihood), given)  # noqa: E731
    peers = {"dynamax": functools.partial(contender, dynamax_parallel)}
    if T <= 10_000:
        peers["(dynamax, sequential)"] = functools.partial(contender, LIKELIHOODS["dynamax"])
    work, shape = f"likelihood and gradient, {np.dtype(dtype)}", f"n={n} m={m} T={T:,}"
    return Case(work, shape, contender(our_likelihood), peers, 2, T, tolerance(dtype))


def smoothers(n, m, T, dtype):
    (arrays, z), B = problem(n, m, T), scaled(10_000)
    arrays = tuple(np.linspace(0.8, 1, B)[:, None, None] * a for a in arrays)
    given = jax.tree.map(lambda a: jnp.asarray(a, dtype), (arrays, jnp.tile(z, (B, 1, 1))))

    def ours(arrays, z):
        smoothed = kf.kalman_smoother(our_model(*arrays), z)
        return smoothed.mean, smoothed.cov

    def dynamax(arrays, z):
        from dynamax.linear_gaussian_ssm import lgssm_smoother

        smoothed = lgssm_smoother(dynamax_model(*arrays), z)
        return smoothed.smoothed_means, smoothed.smoothed_covariances

    contender = lambda function: in_precision(jax.jit(jax.vmap(function)), given)  # noqa: E731
    work, shape = f"`vmap` of the smoother, {B:,} models, {np.dtype(dtype)}", f"n={n} m={m} T={T}"
    peers = {"dynamax": functools.partial(contender, dynamax)}
    return Case(work, shape, contender(ours), peers, 2, B * T, tolerance(dtype))


def em(D, K, N):
    return next(mixture.em32(slice(None), [(D, K, scaled(N))]))


def on_two_cores():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])
    jax.config.update("jax_platforms", "cpu")


def maxima(family, zs):
    return kf.fit_each(getattr(fitting, family)[0], zs, throw=False).log_likelihood


def fit_each(name, family, count, on_cpu):
    """The peer is jaxkf itself, in a process that has two CPU cores and some of the series."""
    count, on_cpu = scaled(count), scaled(on_cpu)
    zs = fitting.simulated(*getattr(fitting, family)[:2], count, 200)

    def peer():
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), on_two_cores)
        return lambda: process.submit(maxima, family, zs[:on_cpu]).result()

    work, ours = f"`fit_each`, {count:,} series", lambda: maxima(family, zs)[:on_cpu]
    return Case(work, f"{name}, T=200", ours, {"(two CPU cores)": peer}, 50, count, 1e-4, on_cpu)


def situations():
    return list(framed.situations(slice(None), scaled(100_000)))[-1]


ROWS = [
    (models, 4, 2, 1000, np.float32, 20),
    (models, 4, 2, 1000, float, 20),
    (models, 7, 3, 250, float),
    (models, 13, 1, 250, np.float32),
    (smoothers, 4, 2, 200, np.float32),
    (one_series, 4, 2, 1000, np.float32),
    (one_series, 4, 2, 1_000_000, np.float32),
    (one_series, 32, 24, 1000, np.float32),
    (em, 8, 10, 10_000_000),
    (em, 3, 20, 100_000),
    (fit_each, "local level", "LEVEL", 100_000, 4000),
    (fit_each, "trend and season", "SEASON", 10_000, 128),
    (situations,),
]


def accelerator(chosen):
    for make, *arguments in ROWS[chosen]:
        yield make(*arguments)


SUITES = [accelerator]
