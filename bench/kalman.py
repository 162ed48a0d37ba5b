"""One series of 10,000 steps in float64. Times are for one step."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

import jaxkf as kf
from bench.timing import Case, in_precision, writing

T = 10_000
SHAPES = [(1, 1), (4, 2), (13, 1), (2, 1), (3, 5), (6, 3), (9, 4), (17, 3), (24, 6), (32, 8)]
FEW_SHAPES = [(1, 1), (4, 2), (13, 1), (7, 3), (19, 4), (32, 8)]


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

    # Its prior is on the first measured step, and it wants zero inputs spelled out.
    (m, n), (A0, Q0) = H.shape[-2:], (A[0], Q[0]) if A.ndim > 2 else (A, Q)
    inputs = jnp.zeros(n), jnp.zeros((n, 0)), jnp.zeros(m), jnp.zeros((m, 0))
    return make_lgssm_params(jnp.zeros(n), A0 @ A0.T + Q0, A, Q, H, R, *inputs)


def dynamax_filter(arrays, z):
    from dynamax.linear_gaussian_ssm import lgssm_filter

    found = lgssm_filter(dynamax_model(*arrays), z)
    return found.marginal_loglik, found.filtered_means, found.filtered_covariances


def dynamax_parallel(arrays, z):
    from dynamax.linear_gaussian_ssm import parallel_lgssm_filter

    return parallel_lgssm_filter(dynamax_model(*arrays), z).marginal_loglik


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


def cuthbert_likelihood(arrays, z):
    from cuthbert import filter
    from cuthbert.gaussian import kalman

    (A, H, Q, R), (m, n) = arrays, arrays[1].shape
    dynamics, noise = (A, jnp.zeros(n), jnp.linalg.cholesky(Q)), jnp.linalg.cholesky(R)
    peer = kalman.build_filter(
        jnp.zeros(n), jnp.eye(n), lambda _: dynamics, lambda y: (H, jnp.zeros(m), noise, y)
    )
    return filter(peer, z, peer.init_prepare()).log_normalizing_constant[-1]


def odd_case(n, m, dtype, gaps=0.0, steps=2001):
    given, holed = jax.tree.map(
        lambda a: a.astype(dtype), (problem(n, m, steps), problem(n, m, steps, gaps))
    )
    likelihoods = LIKELIHOODS | ({} if gaps else {"cuthbert": cuthbert_likelihood})
    peers = {
        name: lambda f=f: in_precision(with_gradient(f), given) for name, f in likelihoods.items()
    }
    ours = with_gradient(our_likelihood)
    return Case(
        f"likelihood and gradient, {np.dtype(dtype)}" + ", gaps" * (gaps > 0),
        f"n={n} m={m} T={steps:,}",
        in_precision(ours, holed),
        peers,
        2,
        steps,
        1e-6 if dtype is float else 1e-2,
        comparable=in_precision(ours, given),
    )


def odd(chosen):
    """Both precisions, with more measurements than states too."""
    for n, m in [(11, 2), (7, 9), (3, 2)][chosen]:
        yield from (odd_case(n, m, dtype) for dtype in (float, np.float32))
    for n, m in [(13, 1), (5, 2), (27, 6)][chosen]:
        yield odd_case(n, m, np.float32, gaps=0.05)


def gaps(chosen):
    """Ours has 5% of the entries missing. These two peers take no gaps, so theirs has none."""
    for n, m in SHAPES[chosen]:
        yield gradient_case("likelihood and gradient, gaps", n, m, 2, gaps=0.05)


def steady(chosen):
    for n, m in SHAPES[chosen]:
        yield gradient_case("likelihood and gradient, no gaps", n, m, 10)


def varying_case(n, m):
    """Every matrix has a time axis. Of the peers, only dynamax takes that."""
    arrays, z = problem(n, m)
    arrays = tuple(jnp.tile(a, (T, 1, 1)) for a in arrays)

    ours = functools.partial(with_gradient(our_likelihood), arrays, z)
    peers = {"dynamax": lambda: functools.partial(with_gradient(LIKELIHOODS["dynamax"]), arrays, z)}
    return Case("likelihood and gradient, time-varying", f"n={n} m={m}", ours, peers, 2, T)


def varying(chosen):
    for n, m in FEW_SHAPES[chosen]:
        yield varying_case(n, m)


def statsmodels_run(arrays, z, smooth):
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    A, H, Q, R = map(np.asarray, arrays)
    peer = KalmanSmoother(k_endog=len(H), k_states=len(A))
    peer.bind(np.array(z))
    peer["transition"], peer["design"], peer["state_cov"], peer["obs_cov"] = A, H, Q, R
    peer["selection"] = np.eye(len(A))
    peer.initialize_known(np.zeros(len(A)), A @ A.T + Q)
    peer.set_smoother_output(
        0, smoother_state=True, smoother_state_cov=True, smoother_state_autocov=True
    )

    def run():
        found, kind = (peer.smooth(), "smoothed") if smooth else (peer.filter(), "filtered")
        return getattr(found, f"{kind}_state").T, getattr(found, f"{kind}_state_cov").T

    return run


def moments_case(n, m, smooth, steps=T, diagonal=False):
    """Each library returns all that its call returns; the means and covariances are compared."""
    (A, H, Q, R), z = problem(n, m, steps)
    arrays = A, H, Q, jnp.diag(R.diagonal()) if diagonal else R
    model = our_model(A, H, Q, kf.Diagonal(R.diagonal()) if diagonal else R)
    function = kf.kalman_smoother if smooth else kf.kalman_filter

    def ours():
        found = function(model, z)
        return found.mean, found.cov

    def dynamax():
        from dynamax.linear_gaussian_ssm import lgssm_filter, lgssm_smoother

        run = jax.jit(lgssm_smoother if smooth else lgssm_filter)
        given = dynamax_model(A, H, Q, R.diagonal() if diagonal else R)
        kind = "smoothed" if smooth else "filtered"
        return lambda: operator.attrgetter(f"{kind}_means", f"{kind}_covariances")(run(given, z))

    def kalman_py():
        from kalman_py import KalmanFilter

        peer = KalmanFilter(*map(np.asarray, arrays), np.zeros(n), np.eye(n))

        def run():
            found = peer.filter(z, backend="jax")
            return operator.attrgetter("means", "covs")(peer.smooth(found) if smooth else found)

        return run

    peers = {
        "dynamax": dynamax,
        "kalman_py": kalman_py,
        "statsmodels": lambda: statsmodels_run(arrays, z, smooth),
    }
    work = ("smoother" if smooth else "filter") + ", diagonal R" * diagonal
    shape = f"n={n} m={m}" + f" T={steps:,}" * (steps != T)
    floor = {} if smooth else {"writing alone": (writing(function, model, z), steps)}
    return Case(work, shape, ours, peers, 2, steps, interfaces=floor)


def filters(chosen):
    for n, m in FEW_SHAPES[chosen]:
        yield moments_case(n, m, smooth=False)


def smoothers(chosen):
    for n, m in FEW_SHAPES[chosen]:
        yield moments_case(n, m, smooth=True)


def online_cases(n, m, steps=1000):
    arrays, z = problem(n, m, steps)
    model, z = our_model(*arrays), np.asarray(z)

    def loop(step, state):
        for row in z:
            state = step(state, row)
        return state.mean

    def filterpy():
        from filterpy.kalman import KalmanFilter

        def run():
            peer = KalmanFilter(n, m)
            peer.F, peer.H, peer.Q, peer.R = map(np.asarray, arrays)
            for row in z:
                peer.predict()
                peer.update(row)
            return peer.x

        return run

    def bare(state, row):
        return kf.update(model, kf.predict(model, state), row)

    empty = jax.jit(lambda state, row: jax.tree.map(lambda a: a + row[0].astype(a.dtype), state))
    floor = {"an empty program": (functools.partial(loop, empty, kf.initial_state(model)), steps)}
    for name, step in {"jitted": jax.jit(bare), "bare": bare}.items():
        ours = functools.partial(loop, step, kf.initial_state(model))
        peers, work = {"filterpy": filterpy}, f"online step, {name}"
        yield Case(work, f"n={n} m={m}", ours, peers, 2, steps, interfaces=floor)


def online(chosen):
    for n, m in FEW_SHAPES[chosen][:3]:
        yield from online_cases(n, m)


def length(chosen):
    """Time, and the working memory that XLA reserves, should grow no faster than T."""
    for n, m, steps in [(4, 2, 10**4), (4, 2, 10**5), (4, 2, 10**6), (97, 1, 35_000)][chosen]:
        given, run = problem(n, m, steps, gaps=0.05), with_gradient(our_likelihood)
        case = Case(
            "likelihood and gradient, gaps", "", functools.partial(run, *given), {}, units=steps
        )
        memory = run.lower(*given).compile().memory_analysis().temp_size_in_bytes
        jax.clear_caches()
        case.shape = f"n={n} m={m} T={steps:,}; {memory / 1e6:.0f} MB"
        yield case


SUITES = [gaps, steady, odd, varying, filters, smoothers, online, length]
