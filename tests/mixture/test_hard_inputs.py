"""Inputs on which mixture libraries go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from dense import close
from equations import random_mixture

import jaxkf as kf

precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def fit(x, K, phase=None, **options):
    weights = options.get("sample_weights")
    return kf.em(kf.GMM.init(x, n_components=K, phase=phase, sample_weights=weights), x, **options)


def curve():
    t = np.tile(np.linspace(0, 2, 101), 3)
    noise = 0.05 * np.random.default_rng(0).normal(size=(len(t), 2))
    return np.column_stack([t, np.column_stack([np.sin(2 * t), t**2]) + noise])


def test_frames_that_scale():
    gmm = kf.TPGMM([1], np.zeros((1, 1, 2)), [[np.eye(2)]]).adapt(
        kf.Frames([2 * np.eye(2)], [[0, 0]])
    )
    close(gmm.covs[0], 4 * np.eye(2))


@precisions
def test_far_from_the_data(dtype):
    x = curve().astype(dtype)
    x[7, 1] += 50 * x[:, 1].std()
    gmm, t = fit(x, 4, phase=x[:, 0]).model, np.array([[20], [1e4]], dtype)
    found = kf.gmr(gmm, t)
    assert np.isfinite(found.mean).all() and (np.linalg.eigvalsh(found.cov) > 0).all()
    close(gmm.condition(t).weights.sum(-1), np.ones(2), 1e-6)
    close(gmm.responsibilities(x).sum(-1), np.ones(len(x)), 1e-6)


@pytest.mark.parametrize("origin", [0, 1e8])
def test_spread_between_components(origin):
    gmm = kf.GMM([0.5, 0.5], [[0, origin - 1], [0, origin + 1]], [np.diag([1, 0.01])] * 2)
    close(kf.gmr(gmm, [0.3]).cov, np.array([[1.01]]))


@pytest.mark.parametrize("by_phase", [True, False])
def test_units(by_phase):
    x, scale, origin = curve(), np.array([1e3, 1e-4, 1e-4]), np.array([1e6, -3, 0.5])
    plain, moved = (fit(a, 4, phase=a[:, 0] if by_phase else None) for a in (x, x * scale + origin))
    assert plain.iterations == moved.iterations
    close(moved.model.weights, plain.model.weights)
    close((moved.model.means - origin) / scale, plain.model.means)
    close(moved.model.covs / np.outer(scale, scale), plain.model.covs)
    close(moved.log_likelihood + len(x) * np.log(scale).sum(), plain.log_likelihood)


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("gap", [30, 300, 1e4])
def test_tight_far_clusters_in_float32(as_array, gap):
    x = np.random.default_rng(1).normal(size=(2, 20_000, 2)) + [[[0]], [[gap]]]
    x = x.astype(np.float32)
    broad = kf.GMM(*map(np.float32, ([0.5, 0.5], [[0, 0], [gap, gap]], [np.eye(2) * gap] * 2)))
    samples = as_array(x.reshape(-1, 2))
    for result in fit(samples, 2), kf.em(broad, samples, tol=None, max_iter=1):
        assert result.model.covs.dtype == np.float32 and not result.collapsed.any()
        covs = result.model.covs[np.argsort(result.model.means[:, 0])]
        close(covs, np.array([np.cov(part.T, bias=True) for part in x]), 2e-3)


DEGENERATE = {
    "10 points in 13 dimensions": (np.random.default_rng(2).normal(size=(10, 13)), 2),
    "a constant column": (np.column_stack([curve(), np.full(303, 1234.56)]), 3),
    "2 points repeated": (np.tile([[0.1, 0.7], [3.3, -2.0]], (500, 1)), 5),
    "one row": (np.array([[1.0, 2.0]]), 2),
}


@pytest.mark.slow
@precisions
@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_data(name, dtype):
    x, K = DEGENERATE[name]
    x = x.astype(dtype)
    result = fit(x, K)
    assert result.converged and result.collapsed.all()
    assert np.isfinite(result.model.log_prob(x)).all()
    close(result.model.weights @ result.model.means, x.astype(float).mean(0), 1e-4)
    assert np.isfinite(kf.gmr(result.model, x[:, :1]).cov).all()


def test_a_constant_column_changes_nothing_else():
    x, K = DEGENERATE["a constant column"]
    wide, narrow = fit(x, K).model, fit(x[:, :3], K).model
    close((wide.weights, wide.means[:, :3], wide.covs[:, :3, :3]), narrow)
    assert (wide.means[:, 3] == 1234.56).all()


def test_without_reg_a_collapse_is_a_failure():
    with pytest.raises(kf.NumericalError, match="reg above 0"):
        fit(*DEGENERATE["a constant column"], reg=0)


def test_weights():
    x = np.random.default_rng(3).normal(size=(100, 2)) + 20 * (np.arange(100) < 10)[:, None]
    close(np.sort(fit(x, 2).model.weights), np.array([0.1, 0.9]))


def test_a_nan_sample():
    x, weights = curve(), np.ones(303)
    start, x[41, 2], weights[41] = fit(x, 3).model, np.nan, 0
    for call in (lambda: fit(x, 3), lambda: kf.em(start, x), lambda: start.log_prob(x)):
        with pytest.raises(kf.NumericalError, match="X holds NaN or infinity at row 41"):
            call()
    close(fit(x, 3, sample_weights=weights), fit(np.delete(x, 41, axis=0), 3))


def test_rigid_motion():
    model, X = random_mixture(4)
    rng, model = np.random.default_rng(4), kf.TPGMM(*model)
    A, b, turn = (
        rng.normal(size=(2, 2, 2)),
        rng.normal(size=(2, 2)),
        np.array([[0.6, -0.8], [0.8, 0.6]]),
    )
    path, moved = (
        kf.gmr(model.adapt(frames.with_time()), X[:, 0, :1])
        for frames in (kf.Frames(A, b), kf.Frames(turn @ A, b @ turn.T + [5, -7]))
    )
    close(moved, (path.mean @ turn.T + [5, -7], turn @ path.cov @ turn.T))


def test_two_ways_round():
    t, side = np.tile(np.linspace(0, 1, 100), 6), np.repeat([1, -1] * 3, 100)
    y = side * np.sin(np.pi * t) + 0.03 * np.random.default_rng(5).normal(size=600)
    middle = fit(np.column_stack([t, y]), 8).model.condition([0.5])
    up, between, down = middle.log_prob([[1.0], [0.0], [-1.0]])
    assert min(up, down) > between + 50
    assert 0.3 < middle.weights[middle.means[:, 0] > 0].sum() < 0.7
    assert abs(middle.mode()) > 0.8 and abs(middle.sample(500, key=jax.random.key(0))).min() > 0.5


def test_data_as_users_hold_it():
    x = np.round(100 * curve())
    expected = fit(x, 3)
    for held in (x.tolist(), x.astype(int), pd.DataFrame(x).astype("Int64"), np.asfortranarray(x)):
        found = fit(held, 3)
        assert type(found.model.means) is np.ndarray
        close(found, expected, 1e-12)


GMM = kf.GMM([0.5, 0.5], np.zeros((2, 3)), [np.eye(3)] * 2)
TPGMM = kf.TPGMM([1.0], np.zeros((1, 1, 3)), [[np.eye(3)]])
FRAMES = kf.Frames([np.eye(2)], np.zeros((1, 2)))
BAD = {
    r"means must have shape \(2, D\)": lambda: kf.GMM([1, 1], np.zeros((3, 2)), np.eye(2)),
    r"covs must have shape \(1, 2, 2\)": lambda: kf.GMM([1], np.zeros((1, 2)), np.eye(2)),
    r"X must have shape \(N, 3\)": lambda: kf.em(GMM, np.zeros((3, 9))),
    r"X must have shape \(N, P, D\)": lambda: kf.TPGMM.init(curve(), n_components=2),
    "X has no rows": lambda: kf.em(GMM, np.zeros((0, 3))),
    "n_components": lambda: kf.GMM.init(curve(), n_components=0),
    "phase must have shape": lambda: kf.GMM.init(curve(), n_components=2, phase=[0, 1]),
    "TPMFA.init needs n_factors": lambda: kf.TPMFA.init(curve()[:, None], 2),
    "n_factors must be at most": lambda: kf.TPMFA.init(curve()[:, None], 2, n_factors=4),
    "GMM takes no features": lambda: kf.em(GMM, curve(), features=curve()),
    "PGMM needs features": lambda: kf.em(kf.PGMM([1], np.ones((1, 3, 2)), [np.eye(3)]), curve()),
    r"noise must have shape \(1, 1\)": lambda: kf.TPMPPCA([1], [[[0]]], [[[[1]]]], [[[1]]]),
    "noise must be finite and above": lambda: kf.TPMPPCA([1], [[[0]]], [[[[1]]]], [[0]]).log_prob(
        [[0]]
    ),
    "reg must be": lambda: kf.em(GMM, curve(), reg=-1),
    "sample_weights must be": lambda: kf.em(GMM, curve(), sample_weights=curve()[:, 1]),
    "^weights must be": lambda: kf.gmr(kf.GMM([-1, 2], GMM.means, GMM.covs), [0]),
    "covs is not symmetric": lambda: kf.em(kf.GMM([1], [[0] * 3], [np.tri(3)]), curve()),
    "covs is not positive": lambda: kf.gmr(kf.GMM(GMM.weights, GMM.means, -GMM.covs), [0]),
    r"t\[:, None\]": lambda: kf.gmr(GMM, np.arange(5)),
    "inputs must be distinct": lambda: kf.gmr(GMM, [0, 0], inputs=(1, 1)),
    "query holds NaN or infinity at row 1": lambda: kf.gmr(GMM, [[0], [None]]),
    "adapt": lambda: kf.gmr(TPGMM, [0]),
    "with_time": lambda: TPGMM.adapt(FRAMES),
    "b must have shape": lambda: kf.Frames([np.eye(2)], np.zeros(2)),
    "frames.A is singular": lambda: kf.Frames([[[0.1, 0.3], [0.2, 0.6]]], [[0, 0]]).to_local(
        [[1, 1]]
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_errors_name_the_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
