"""The parametric GMM against the printed equations, and where they are singular."""

import equations
import numpy as np
import pytest
from dense import close
from scipy.special import logsumexp

import jaxkf as kf


def situations(seed, K=3, D=2, q=3, N=3000, slope=1.0):
    rng = np.random.default_rng(seed)
    maps, features = rng.normal(size=(K, D, q + 1)), rng.normal(size=(N, q)) + 2
    maps[..., :q] *= slope
    Q = np.column_stack([features, np.ones(N)])
    x = (maps[rng.integers(K, size=N)] @ Q[..., None])[..., 0] + rng.normal(size=(N, D))
    return (rng.dirichlet(np.full(K, 5)), maps, np.array([np.eye(D) + 0.3] * K)), x, features


def test_a_step_matches_the_equations():
    arrays, x, features = situations(0)
    model, density = kf.PGMM(*arrays), logsumexp(equations.pgmm_terms(*arrays, x, features), 1)
    step = kf.em_step(model, x, features=features, reg=0)
    close(step.model, equations.pgmm_step(*arrays, x, features))
    close((model.log_prob(x, features=features), step.log_likelihood), (density, density.sum()))
    close(model.adapt(features[:4]).log_prob(x[:4]), density[:4])
    close(model.adapt(features[0]).log_prob(x[:4]), model.log_prob(x[:4], features=features[0]))


def test_float32_keeps_a_small_residual_beside_a_large_trend():
    _, x, features = situations(1, K=1, slope=1e4)
    Q = np.column_stack([features, np.ones(len(x))])
    expected = np.cov((x - Q @ np.linalg.lstsq(Q, x)[0]).T, bias=True)
    x, features = np.float32(x), np.float32(features)
    result = kf.em(kf.PGMM.init(x, 1, features=features), x, features=features)
    close(result.model.covs[0], expected, 1e-2)


def test_too_few_situations_take_the_least_norm_map():
    rng = np.random.default_rng(2)
    features = np.repeat(rng.normal(size=(3, 5)) * [1, 10, 100, 1e-3, 0] + 7, 40, axis=0)
    x, std = rng.normal(size=(120, 2)), np.append(features.std(0)[:4], 1)
    slope = np.linalg.lstsq((features - features.mean(0)) / std, x - x.mean(0), rcond=1e-9)[0].T
    close(kf.PGMM.init(x, 1, features=features).maps[0, :, :5] * std, slope)
    start = kf.PGMM([1], rng.normal(size=(1, 2, 6)), [np.eye(2)])
    close(kf.em_step(start, x, features=features).model.maps[0, :, :5] * std, slope)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_four_situations_with_more_features_are_reproduced(recorded, dtype):
    data = recorded("calinon_data02")
    t, paths = data["t"], data["x"]
    seen = np.concatenate([data["b"], data["A"][..., 1]], -1).reshape(4, 8).astype(dtype)
    x = np.concatenate([t[..., None], paths], -1).reshape(-1, 3).astype(dtype)
    features = seen.repeat(t.shape[1], axis=0)
    model = kf.em(kf.PGMM.init(x, 6, phase=x[:, 0], features=features), x, features=features).model
    found = np.array([kf.gmr(model.adapt(q), t[0, :, None]).mean for q in seen])
    assert np.sqrt(((found - paths) ** 2).mean()) < 0.15 * paths.std(0).mean()
