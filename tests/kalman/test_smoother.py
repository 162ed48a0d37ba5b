"""The smoother and forecasts against one joint Gaussian, and against 150-digit arithmetic."""

import dense
import jax
import jax.numpy as jnp
import numpy as np
import precise
import pytest
from dense import VARYING, close, random_model
from models import CV, NILE, UNIT

import jaxkf as kf
from jaxkf.kalman import smoother

joint = jax.jit(dense.joint, static_argnums=1)


def moments(result):
    return result.mean, result.cov, result.cross_cov


def matches_dense(model, z, method, tol=1e-8):
    expected = dense.Posterior(joint(model, len(z)), z, len(z))
    close(moments(kf.kalman_smoother(model, z, method=method)), moments(expected), tol)


@pytest.mark.parametrize(
    "shape",
    [{}, {"varying": VARYING}, {"T": 1}, {"n": 2, "m": 9, "u": 10}, {"n": 18, "m": 1, "T": 3}],
    ids=["constant", "varying", "one step", "wide", "tall"],
)
def test_matches_dense(shape, method):
    matches_dense(*random_model(0, **shape), method)


@pytest.mark.slow
@pytest.mark.parametrize("name", VARYING)
def test_each_array_varying_alone(name, method):
    matches_dense(*random_model(1, n=2, m=1, T=3, w=1, u=1, varying=(name,), gaps=0), method)


def test_through_the_steady_state_and_a_gap(method):
    model, z = random_model(2, n=2, m=1, T=601, gaps=0)
    z[300:320] = np.nan
    Q, R = model.W @ model.Q @ model.W.T, model.U @ model.R @ model.U.T
    plain = kf.StateSpaceModel(A=model.A, H=model.H, Q=Q, R=R, x0=model.x0, P0=model.P0)
    start = plain.A @ plain.x0, plain.A @ plain.P0 @ plain.A.T + plain.Q
    close(
        moments(kf.kalman_smoother(plain, z, method=method)),
        precise.smooth(plain, z, *start)[2],
        1e-11,
    )


def test_singular_predicted_covariance(method):
    """An ARMA(2, 2) measured exactly, whose lagged states become known."""
    model, z = random_model(3, m=1, T=30, w=1, u=1, gaps=0.1)
    A = [[0.5, 1, 0], [-0.3, 0, 1], [0, 0, 0]]
    matches_dense(model.replace(A=A, W=[[1], [0.2], [0.1]], H=[[1, 0, 0]], R=[[0]]), z, method)


def test_both_backward_passes_agree(monkeypatch):
    def spoiled(self, at, part, r, e, smoothed):
        """The usual pass gives zeros and reports it, so that only the other can give the answer."""
        cov, cross, cancelled = part
        return 0 * smoothed, 0 * cov, 0 * cross, jnp.ones_like(cancelled)

    monkeypatch.setattr(smoother.Smoother, "from_r", spoiled)
    jax.clear_caches()
    model, z = random_model(4, varying=VARYING)
    matches_dense(model, z, "sequential", 1e-12)
    matches_dense(model.replace(U=0 * model.U, P0=0 * model.P0), z, "sequential")
    jax.clear_caches()


TRACK = kf.StateSpaceModel(
    A=[[1, 1, 0.5], [0, 1, 1], [0, 0, 1]], H=[[1, 0, 0]], Q=1e-3 * np.eye(3), R=0.01, P0="diffuse"
)
TRACK_Z = np.where(np.isin(np.arange(25), [0, 2, 11, 12]), np.nan, np.sin(np.arange(25) / 3))


@pytest.mark.parametrize("dtype, size, tol", [(np.float64, 1e7, 1e-6), (np.float32, 1e4, 1e-3)])
def test_a_large_prior_cancels_nothing(dtype, size, tol):
    model = TRACK.replace(P0=kf.Prior(size * np.eye(3), at="first"))
    found = kf.kalman_smoother(*jax.tree.map(dtype, (model, TRACK_Z)))
    for a, b in zip(
        moments(found), precise.smooth(model, TRACK_Z, np.zeros(3), model.P0.cov)[2], strict=True
    ):
        assert a.dtype == dtype and np.abs(a - b).max() < tol * np.abs(b).max()


@pytest.mark.slow
def test_diffuse_is_the_limit_of_a_growing_prior(method):
    value, filtered, smoothed = precise.smooth(TRACK, TRACK_Z, np.zeros(3), np.eye(3), range(3))
    found = kf.kalman_smoother(TRACK, TRACK_Z, method=method)
    close((found.log_likelihood, moments(found)), (value, smoothed))
    found = kf.kalman_filter(TRACK, TRACK_Z, method=method)
    assert (found.diffuse == (filtered[1].diagonal(axis1=1, axis2=2) > 1e20)).all()
    close((found.mean[4:], found.cov[4:]), (filtered[0][4:], filtered[1][4:]))


def test_a_mixed_prior():
    """A diffuse level, a stationary AR(1) and a bias with a known prior, measured exactly."""
    prior = kf.Prior(
        kf.Diagonal([9, 9, 2]), diffuse=[True, False, False], stationary=[False, True, False]
    )
    model = kf.StateSpaceModel(
        A=np.diag([1, 0.6, 0.9]), H=[[1, 1, 1]], Q=np.diag([0.1, 1, 0]), R=0, P0=prior
    )
    expected = precise.smooth(model, TRACK_Z, np.zeros(3), np.diag([0, 1 / 0.64, 2 * 0.81]), [0])
    found = kf.kalman_smoother(model, TRACK_Z)
    close((found.log_likelihood, moments(found)), expected[::2])


def test_a_state_that_is_never_pinned_down_is_reported():
    model = kf.StateSpaceModel(
        A=np.eye(3), H=[[1, 0, 0], [0, 1, 1]], Q=np.eye(3), R=np.eye(2), P0="diffuse"
    )
    z = np.column_stack([TRACK_Z, TRACK_Z])
    found, level = (
        kf.kalman_smoother(model, z),
        kf.kalman_smoother(UNIT.replace(P0="diffuse"), TRACK_Z),
    )
    assert (found.diffuse == [False, True, True]).all()
    close((found.mean[:, :1], found.cov[:, :1, :1], found.cross_cov[:, :1, :1]), moments(level))
    ahead = kf.forecast(model, z, 2)
    assert np.isfinite(ahead.cov).all() and (ahead.state.diffuse == [False, True, True]).all()


@pytest.mark.parametrize("s", [1, 1e-7, 1e3])
def test_nile(s, method):
    model, z = NILE.replace(Q=NILE.Q * s**2, R=NILE.R * s**2), s * kf.datasets.nile()
    assert abs(kf.kalman_smoother(model, z, method=method).mean[0, 0] / s - 1111.668319) < 6e-7
    assert (abs(kf.forecast(model, z, 5, method=method).mean / s - 798.370293) < 6e-7).all()


@pytest.mark.slow
def test_derivatives(method):
    model, z = random_model(5, n=2, T=3, varying=("A", "R"), gaps=0)

    def theirs(model, z):
        mean, cov = dense.joint(model, 3)
        gain = jnp.linalg.solve(cov[6:, 6:], cov[6:, :6]).T
        cov = cov[:6, :6] - gain @ cov[6:, :6]
        return mean[:2] + gain[:2] @ (z.ravel() - mean[6:]), cov[:2, :2], cov[2:4, :2]

    def ours(model, z):
        return [a[0] for a in moments(kf.kalman_smoother(model, z, method=method))]

    def gradient(f):
        return jax.jit(jax.grad(lambda *a: sum(jnp.sin(b).sum() for b in f(*a)), (0, 1)))(model, z)

    close(gradient(ours), gradient(theirs))


@pytest.mark.slow
def test_second_derivatives_of_a_diffuse_model_in_a_batch():
    def total(q):
        found = kf.kalman_smoother(CV.replace(Q=q * np.eye(2), P0="diffuse"), TRACK_Z[:6])
        return found.log_likelihood + (found.mean**2).sum() + (found.cov**2).sum()

    q = np.array([1 - 1e-3, 1, 1 + 1e-3])
    low, middle, high = jax.jit(jax.vmap(total))(q)
    slope, curvature = jax.jit(lambda q: jax.jvp(jax.grad(total), (q,), (1.0,)))(1.0)
    close((slope, curvature), ((high - low) / 2e-3, (high - 2 * middle + low) / 1e-6), 1e-5)


@pytest.mark.parametrize("varying", [(), VARYING])
def test_forecast(varying, method):
    model, z = random_model(6, T=7, varying=varying)
    expected, found = (
        dense.Posterior(joint(model, 7), z, 4),
        kf.forecast(model, z[:4], 3, method=method),
    )
    close((found.mean, found.cov), (expected.z_mean[4:], expected.z_cov[4:]))
    close(found.state, (expected.mean[4:], expected.cov[4:]))


def test_forecast_says_how_many_rows_it_needs():
    with pytest.raises(ValueError, match="must have 5 rows for 3 measured and 2 future steps"):
        kf.forecast(UNIT.replace(Q=np.ones((3, 1, 1))), [1, 2, 3], 2)
