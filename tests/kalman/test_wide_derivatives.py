"""Derivatives of the smoother where its usual pass cancels, against differences in 120 digits."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jaxkf as kf

EYE = np.eye(2)
CV = {
    "A": np.array([[1.0, 1], [0, 1]]),
    "H": np.array([[1.0, 0]]),
    "Q": 0.1 * EYE,
    "R": np.eye(1),
    "P0": EYE,
    "z": np.sin(np.arange(20.0)),
}
GAP = np.where((np.arange(200) < 3) | (np.arange(200) > 194), np.sin(np.arange(200.0)), np.nan)


def moments(arrays, method="sequential", **fixed):
    arrays = arrays | fixed
    z = arrays.pop("z")
    found = kf.kalman_smoother(kf.StateSpaceModel(**arrays), z, method=method)
    return found.mean, found.cov, found.cross_cov


forward_mode = jax.jit(lambda arrays, moved: jax.jvp(moments, (arrays,), (moved,)))


def precise_moments(arrays, moved, step, first=None):
    """De Jong's smoother, which is also smooth at singular covariances, a step along `moved`."""
    A, H, Q, R, P, z = (
        mpmath.matrix(np.nan_to_num(arrays[k]).tolist()) + step * mpmath.matrix(moved[k].tolist())
        for k in CV
    )
    x, P, kept = mpmath.zeros(2, 1), A * P * A.T + Q if first is None else first, []
    for t, seen in enumerate(np.isfinite(arrays["z"])):
        precision, miss = int(seen) / (H * P * H.T + R)[0], z[t] - (H * x)[0]
        K = P * H.T * precision
        x, P = x + K * miss, P - K * H * P
        kept.append((x, P, A - A * K * H, precision, miss))
        x, P = A * x, A * P * A.T + Q
    r, N, found = mpmath.zeros(2, 1), mpmath.zeros(2), []
    for x, P, F, precision, miss in kept[::-1]:
        cov = P - P * A.T * N * A * P
        found.insert(0, [a.tolist() for a in (x + P * A.T * r, cov, A * cov - Q * N * A * P)])
        r, N = H.T * precision * miss + F.T * r, H.T * precision * H + F.T * N * F
    mean, cov, cross = (np.array(a, object) for a in zip(*found, strict=True))
    return mean[..., 0], cov, cross[:-1]


@mpmath.workdps(120)
def precise_slopes(arrays, moved, first=None):
    step = mpmath.mpf(10) ** -30
    low, high = (precise_moments(arrays, moved, s, first) for s in (-step, step))
    return [((b - a) / (2 * step)).astype(float) for a, b in zip(low, high, strict=True)]


def direction(arrays, name):
    moved = {k: np.zeros_like(a) for k, a in arrays.items()}
    step = np.random.default_rng(0).normal(size=moved[name].shape)
    return moved | {name: step @ step.T if name in ("Q", "R", "P0") else step}


def assert_slopes(found, expected, values, rtol):
    """Each array is judged at its own size, or at that of the moments if it is nearly zero."""
    least = 0.01 * max(np.abs(a).max() for a in values)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * max(np.abs(b).max(), least))


@pytest.mark.parametrize(
    "dtype, width, rtol", [(np.float32, 1e4, 1e-3), (np.float32, 1e7, 5e-3), (float, 1e10, 1e-9)]
)
@pytest.mark.parametrize(
    "shape, change",
    [
        (EYE, {}),
        (EYE, {"Q": np.diag([0, 0.1]), "R": np.zeros((1, 1))}),
        (np.diag([0.0, 1]), {"Q": 0 * EYE}),
    ],
    ids=["regular", "singular Q and R", "singular P0 and Q"],
)
def test_wide_prior(dtype, width, rtol, shape, change):
    arrays = CV | change | {"P0": width * shape}
    for name in CV:
        moved = direction(arrays, name)
        values, found = forward_mode(*jax.tree.map(lambda a: a.astype(dtype), (arrays, moved)))
        assert_slopes(found, precise_slopes(arrays, moved), values, rtol)


@pytest.mark.parametrize(
    "dtype, method, width",
    [
        (np.float32, "sequential", 1e4),
        pytest.param(float, "parallel", 1e4, marks=pytest.mark.slow),
    ],
)
def test_reverse_mode_in_a_batch_of_wide_and_narrow_priors(dtype, method, width):
    arrays = jax.tree.map(lambda a: a.astype(dtype), CV)
    slope = jax.grad(lambda R, P0: moments(arrays, method, R=R, P0=P0)[1][0, 1, 1])
    priors, moved = np.array([width * EYE, EYE], dtype), direction(CV, "R") | {"R": np.eye(1)}
    found = jax.jit(jax.vmap(slope, (None, 0)))(arrays["R"], priors).ravel()
    expected = [precise_slopes(CV | {"P0": P0}, moved)[1][0, 1, 1] for P0 in priors]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    np.testing.assert_allclose(found[0], 0.0553, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, method, rtol", [(np.float32, "sequential", 1e-3), (float, "parallel", 1e-9)]
)
def test_long_gap_after_a_diffuse_start(dtype, method, rtol):
    arrays = CV | {"z": GAP}
    jvp = jax.jit(lambda a, b: jax.jvp(lambda a: moments(a, method, P0="diffuse"), (a,), (b,)))
    for name in ("A", "H", "Q", "R", "z"):
        moved = direction(arrays, name)
        values, found = jvp(*jax.tree.map(lambda a: a.astype(dtype), (arrays, moved)))
        assert_slopes(found, precise_slopes(arrays, moved, 1e25 * mpmath.eye(2)), values, rtol)


@pytest.mark.slow
def test_second_derivative_inside_a_scan():
    arrays = CV | {"P0": 1e10 * EYE}
    moved = direction(arrays, "A")

    def variance(s):
        step = lambda s, _: (moments(arrays, A=CV["A"] + s * moved["A"])[1][0, 1, 1], None)  # noqa: E731
        return jax.lax.scan(step, s, length=1)[0]

    with mpmath.workdps(120):
        h = mpmath.mpf(10) ** -25
        low, middle, high = (precise_moments(arrays, moved, s)[1][0, 1, 1] for s in (-h, 0, h))
        expected = float((low - 2 * middle + high) / h**2)
    np.testing.assert_allclose(jax.jit(jax.hessian(variance))(jnp.zeros(())), expected, rtol=1e-7)
