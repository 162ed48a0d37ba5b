"""The likelihood and its gradient for many series, or many measurements. Times are for one step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxkf as kf
from bench.kalman import LIKELIHOODS, moments_case, our_likelihood, problem, with_gradient
from bench.timing import Case, in_precision

SHAPES = [(2, 1), (4, 2), (6, 3), (3, 5), (5, 1)]


def batch(work, n, m, target, own_models, B=1000, T=200, dtype=float):
    arrays, z = problem(n, m, T + B)
    z = z[np.arange(B)[:, None] + np.arange(T)]
    if own_models:
        arrays = tuple(np.linspace(0.8, 1, B)[:, None, None] * a for a in arrays)
    given = jax.tree.map(lambda a: jnp.asarray(a, dtype), (arrays, z))

    def contender(likelihood):
        return in_precision(
            jax.jit(jax.vmap(with_gradient(likelihood), (0 if own_models else None, 0))), given
        )

    peers = {
        name: functools.partial(contender, LIKELIHOODS[name]) for name in ("dynamax", "kalman_py")
    }
    shape, tolerance = f"n={n} m={m} T={T:,}", 1e-6 if dtype is float else 1e-2
    return Case(work, shape, contender(our_likelihood), peers, target, B * T, tolerance)


def models(chosen):
    for n, m in SHAPES[chosen]:
        yield batch("`vmap` of the gradient, 1,000 models", n, m, 4, own_models=True)


def series(chosen):
    for n, m in SHAPES[chosen]:
        yield batch("`vmap` of the gradient, 1,000 series of one model", n, m, 2, own_models=False)


def panel_case(gaps, T=2000):
    (A, H, Q, R), z = problem(5, 100, T)
    holed, arrays = problem(5, 100, T, gaps)[1], (A, H, Q, R.diagonal())

    def gradient(likelihood, declare):
        def value(arrays, z):
            A, H, Q, r = arrays
            return likelihood((A, H, (Q + Q.T) / 2, declare(r)), z)

        return jax.jit(jax.value_and_grad(value))

    ours = gradient(our_likelihood, kf.Diagonal)
    peers = {
        "dynamax": lambda: functools.partial(
            gradient(LIKELIHOODS["dynamax"], jnp.asarray), arrays, z
        ),
        "kalman_py": lambda: functools.partial(
            gradient(LIKELIHOODS["kalman_py"], jnp.diag), arrays, z
        ),
    }
    work = f"likelihood and gradient, diagonal R, {'gaps' if gaps else 'no gaps'}"
    return Case(
        work,
        f"n=5 m=100 T={T:,}",
        lambda: ours(arrays, holed),
        peers,
        2,
        T,
        comparable=lambda: ours(arrays, z),
    )


def panel(chosen):
    for gaps in 0.0, 0.05:
        yield panel_case(gaps)
    for smooth in False, True:
        yield moments_case(5, 100, smooth, steps=2000, diagonal=True)


SUITES = [models, series, panel]
