"""One series of 10,000 steps in float64. Times are for one step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxkf as kf
from bench.timing import Case

T = 10_000
SHAPES = [(1, 1), (4, 2), (13, 1), (2, 1), (3, 5), (6, 3), (9, 4), (17, 3), (24, 6), (32, 8)]


def problem(n, m, steps=T, gaps=0.0):
    """The arrays A, H, Q and R of a stable model, and a simulated series."""
    rng = np.random.default_rng(n)
    A, H = 0.95 * np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=(m, n))
    W, U = rng.normal(size=(n, n + 1)) / (2 * n**0.5), rng.normal(size=(m, m + 2)) / m**0.5
    x, z = np.zeros(n), rng.normal(size=(steps, m + 2)) @ U.T
    for t, w in enumerate(rng.normal(size=(steps, n + 1)) @ W.T):
        x = A @ x + w
        z[t] += H @ x
    z[rng.random(z.shape) < gaps] = np.nan
    return tuple(map(jnp.asarray, (A, H, W @ W.T, U @ U.T))), jnp.asarray(z)


def our_model(A, H, Q, R):
    return kf.StateSpaceModel(A=A, H=H, Q=Q, R=R, P0=jnp.eye(A.shape[-1]))


def dynamax_model(A, H, Q, R):
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    # Its prior is on the first measured step.
    return make_lgssm_params(jnp.zeros(len(A)), A @ A.T + Q, A, Q, H, R)


def dynamax_filter(arrays, z):
    from dynamax.linear_gaussian_ssm import lgssm_filter

    found = lgssm_filter(dynamax_model(*arrays), z)
    return found.marginal_loglik, found.filtered_means, found.filtered_covariances


def kalman_py_result(arrays, z):
    # Its public class converts the matrices to NumPy, so cannot be differentiated.
    from kalman_py.backends.jax_backend import _kalman_filter

    n = len(arrays[0])
    return _kalman_filter(*arrays, jnp.zeros(n), jnp.eye(n), z, square_root=False)


def our_likelihood(arrays, z):
    return kf.log_likelihood(our_model(*arrays), z)


LIKELIHOODS = {
    "dynamax": lambda *given: dynamax_filter(*given)[0],
    "kalman_py": lambda *given: kalman_py_result(*given).log_likelihood,
}


def with_gradient(likelihood):
    """The value and its gradient for A, H, Q and R. The peers' is not symmetric in Q and R."""

    def symmetric(arrays, z):
        A, H, Q, R = arrays
        return likelihood((A, H, (Q + Q.mT) / 2, (R + R.mT) / 2), z)

    return jax.jit(jax.value_and_grad(symmetric))


def gradient_case(work, n, m, target, gaps=0.0):
    (arrays, z), holed = problem(n, m), problem(n, m, gaps=gaps)[1]
    ours = with_gradient(our_likelihood)
    peers = {
        name: lambda f=f: functools.partial(with_gradient(f), arrays, z)
        for name, f in LIKELIHOODS.items()
    }
    return Case(
        work,
        f"n={n} m={m}",
        lambda: ours(arrays, holed),
        peers,
        target,
        units=T,
        comparable=lambda: ours(arrays, z),
    )


def gaps(chosen):
    """Ours has 5% of the entries missing. The peers take no gaps, and get the whole series."""
    for n, m in SHAPES[chosen]:
        yield gradient_case("likelihood and gradient, gaps", n, m, 2, gaps=0.05)


def steady(chosen):
    for n, m in SHAPES[chosen]:
        yield gradient_case("likelihood and gradient, no gaps", n, m, 10)


SUITES = [gaps, steady]
