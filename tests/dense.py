"""A state-space model as one joint Gaussian: the answer that the recursions must give."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag

import jaxkf as kf

VARYING = ("A", "W", "Q", "H", "U", "R", "state_offset", "measurement_offset")


def random_model(seed, n=3, m=2, T=6, varying=(), w=2, u=3, gaps=0.25):
    """A stable model with non-square W and U, and a series with gaps."""
    rng = np.random.default_rng(seed)

    def draw(name, *shape):
        return rng.normal(size=(T,) * (name in varying) + shape)

    def covariance(name, k):
        root = draw(name, k, k + 2)
        return root @ root.swapaxes(-1, -2) / k

    A = draw("A", n, n)
    model = kf.StateSpaceModel(
        A=0.9 * A / np.linalg.norm(A, 2, axis=(-2, -1), keepdims=True),
        W=draw("W", n, w),
        Q=covariance("Q", w),
        H=draw("H", m, n),
        U=draw("U", m, u),
        R=covariance("R", u),
        x0=draw("x0", n),
        P0=covariance("P0", n),
        state_offset=draw("state_offset", n),
        measurement_offset=draw("measurement_offset", m),
    )
    z = 2 * rng.normal(size=(T, m))
    z[rng.random((T, m)) < gaps] = np.nan
    return model, z


def joint(model, T):
    """The mean and covariance of all T states followed by all T measurements."""

    def rows(name):
        a = getattr(model, name)
        return jnp.broadcast_to(a, (T, *a.shape[-(1 if "offset" in name else 2) :]))

    A, W, Q, H, U, R, c, d = map(rows, VARYING)
    n, w = W.shape[1:]
    sources = block_diag(model.P0, *Q)
    sources = (sources + sources.T) / 2
    mean, load, means, loads = model.x0, jnp.eye(n, len(sources)), [], []
    for t in range(T):
        mean = A[t] @ mean + c[t]
        load = A[t] @ load + W[t] @ jnp.eye(w, len(sources), n + t * w)
        means.append(mean)
        loads.append(load)
    mean, load, H = jnp.concatenate(means), jnp.concatenate(loads), block_diag(*H)
    cov = load @ sources @ load.T
    noise = block_diag(*(U @ (R + R.mT) @ U.mT / 2))
    return (
        jnp.concatenate([mean, H @ mean + d.ravel()]),
        jnp.block([[cov, cov @ H.T], [H @ cov, H @ cov @ H.T + noise]]),
    )


def log_likelihood(model, z, observed):
    mean, cov = joint(model, len(z))
    rows = len(mean) - z.size + np.flatnonzero(observed)
    return jax.scipy.stats.multivariate_normal.logpdf(z[observed], mean[rows], cov[rows][:, rows])


class Posterior:
    """The joint Gaussian given the measurements of the first `upto` steps."""

    def __init__(self, joint, z, upto):
        mean, cov = map(np.asarray, joint)
        (T, m), first = z.shape, len(mean) - z.size
        n, seen = first // T, np.flatnonzero(np.isfinite(z[:upto]))
        rows = first + seen
        gain = np.linalg.solve(cov[np.ix_(rows, rows)], cov[rows]).T
        mean, cov = mean + gain @ (z.ravel()[seen] - mean[rows]), cov - gain @ cov[rows]
        t = np.arange(T)
        self.states = cov[:first, :first].reshape(T, n, T, n)
        self.mean, self.cov = mean[:first].reshape(T, n), self.states[t, :, t]
        self.cross_cov = self.states[t[1:], :, t[:-1]]
        self.z_mean = mean[first:].reshape(T, m)
        self.z_cov = cov[first:, first:].reshape(T, m, T, m)[t, :, t]


def close(actual, expected, tol=1e-8, *, size=None):
    """Compare two pytrees, entry by entry, to the relative tolerance `tol`.

    An entry near zero is judged against the largest that is expected in its array, or against 1
    if that is less. An array of zeros has no size of its own, so its test must give a `size`.
    """
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        b = np.asarray(b, float)
        largest = np.abs(b).max(where=np.isfinite(b), initial=0) if size is None else size
        np.testing.assert_allclose(a, b, rtol=tol, atol=tol * min(largest, 1))
