"""What must hold for each covariance structure. Shapes are few, so that little is compiled."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from dense import close
from jax.test_util import check_grads

import jaxkf as kf

N, D, K = 300, 4, 2


class Kind:
    """One class, fitted to plain samples (N, D)."""

    def __init__(self, cls):
        self.cls, self.framed = cls, cls not in (kf.GMM, kf.PGMM)

    def arguments(self, x):
        if self.cls is kf.PGMM:
            return x, {"features": np.cos(np.arange(len(x)) * [[1], [2.3]]).T.astype(x.dtype)}
        return x[:, None] if self.framed else x, {}

    def start(self, x, K=K, weights=None):
        X, extra = self.arguments(x)
        extra |= {"n_factors": 2} if self.cls in (kf.TPMFA, kf.TPMPPCA) else {}
        weights = np.ones(len(x), x.dtype) if weights is None else weights
        return self.cls.init(X, K, sample_weights=weights, **extra)

    def fit(self, x, K=K, weights=None, start=None, **options):
        X, extra = self.arguments(x)
        weights = np.ones(len(x), x.dtype) if weights is None else weights
        start = self.start(x, K, weights) if start is None else start
        options = {"reg": max(1e-6, 100 * np.finfo(x.dtype).eps), "max_iter": 3000} | options
        return kf.em(start, X, sample_weights=weights, **extra, **options)

    def gmm(self, model):
        if self.cls is kf.PGMM:
            return model.adapt(np.zeros(2, model.maps.dtype))
        shape = model.means.shape[-1:]
        frames = kf.Frames([np.eye(*shape)], np.zeros((1, *shape)))
        return model.adapt(frames) if self.framed else model

    def log_prob(self, model, x):
        X, extra = self.arguments(x)
        return model.log_prob(X, **extra)


@pytest.fixture(
    scope="module",
    params=[kf.GMM, kf.TPGMM, kf.TPMFA, kf.TPMPPCA, kf.PGMM],
    ids=lambda cls: cls.__name__,
)
def kind(request):
    return Kind(request.param)


def clusters(seed=0, gap=3.0, first=N // 2):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(N, 2)) @ rng.normal(size=(2, D)) + 0.6 * rng.normal(size=(N, D))
    return x + gap * (np.arange(N) < first)[:, None]


def test_the_likelihood_never_falls(kind):
    for seed in range(5):
        history = kind.fit(clusters(seed, gap=1.5), reg=0).history
        assert len(history) > 2 and np.diff(history).min() > -1e-9


def test_weights(kind):
    close(np.sort(kind.fit(clusters(gap=50, first=30)).model.weights), np.array([0.1, 0.9]))


def test_whole_weights_equal_repeated_samples(kind):
    X, extra = kind.arguments(clusters())
    start, counts = kind.start(clusters()), np.tile([0.0, 1, 2], N // 3)
    rows, options = np.repeat(np.arange(N), counts.astype(int)), {"reg": 1e-6, "max_iter": 3000}
    extra_rows = {name: a[rows] for name, a in extra.items()}
    weighted = kf.em(start, X, sample_weights=counts, **extra, **options)
    close(weighted, kf.em(start, X[rows], sample_weights=np.ones(N), **extra_rows, **options))
    close(weighted.model, kf.em(start, X, sample_weights=counts * 1e-90, **extra, **options).model)


def test_units(kind):
    scale = np.full(D, 1e-4) if kind.cls is kf.TPMPPCA else np.array([1e3, 1e-4, 1e-4, 1])
    x, origin = clusters(), np.array([1e6, -3, 0.5, 0]) * scale**0.5 / 1e3
    plain, moved = kind.fit(x), kind.fit(x * scale + origin)
    assert plain.iterations == moved.iterations
    close(
        kind.gmm(moved.model).transform(np.diag(1 / scale), -origin / scale),
        kind.gmm(plain.model),
        1e-7,
    )


def test_far_from_the_data(kind):
    x = clusters()
    x[7, 1] += 50 * x[:, 1].std()
    gmm, t = kind.gmm(kind.fit(x).model), np.array([[20], [1e4]])
    assert np.isfinite(kf.gmr(gmm, t).cov).all()
    close(gmm.condition(t).weights.sum(-1), np.ones(2))


def test_tight_far_clusters_in_float32(kind):
    near, far = (kind.fit(x).model for x in (clusters(gap=50), np.float32(clusters(gap=1e4))))
    assert far.covs.dtype == np.float32
    variances = [np.sort(m.covs.diagonal(axis1=-2, axis2=-1), axis=0) for m in (far, near)]
    np.testing.assert_allclose(*variances, rtol=0.01)


DEGENERATE = {
    "fewer points than dimensions": np.tile(clusters()[[0, 1, 2, -1]], (N // 4, 1)),
    "a constant column": np.column_stack([clusters()[:, 1:], np.full(N, 1234.56)]),
    "one point": np.tile([0.1, 0.7, 3.3, -2.0], (N, 1)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_degenerate_data(kind, dtype):
    for name, x in DEGENERATE.items():
        result = kind.fit(x.astype(dtype))
        # Noise that is the same in every column is held up by the others.
        spared = kind.cls is kf.TPMPPCA and name == "a constant column"
        assert result.converged and result.collapsed.any() != spared, name
        assert np.isfinite(kind.log_prob(result.model, x.astype(dtype))).all(), name
        assert np.isfinite(kf.gmr(kind.gmm(result.model), x[:2, :1]).cov).all(), name


def test_em_stops_when_rounding_makes_it_go_in_circles():
    x = DEGENERATE["fewer points than dimensions"]
    fits = [Kind(kf.PGMM).fit(np.float32(x * scale)) for scale in np.linspace(1, 1.04, 40)]
    assert max(fit.iterations for fit in fits) < 300


def test_a_nan_sample(kind):
    x, weights = clusters(), np.ones(N)
    start, weights[41] = kind.start(x), 0
    expected, x[41, 2] = kind.fit(x, weights=weights), np.nan
    for call in (kind.start, lambda x: kind.fit(x, start=start), lambda x: kind.log_prob(start, x)):
        with pytest.raises(kf.NumericalError, match="X holds NaN or infinity at row 41"):
            call(x)
    close(kind.fit(x, weights=weights), expected)


def test_samples_have_the_mixtures_moments(kind):
    model = kind.fit(clusters(first=100)).model
    extra = {"features": np.zeros(2)} if kind.cls is kf.PGMM else {}
    x = model.sample(100_000, key=jax.random.key(0), **extra).reshape(-1, D)
    gmm = kind.gmm(model)
    gaps = gmm.means - (mean := gmm.weights @ gmm.means)
    cov = np.tensordot(gmm.weights, gmm.covs + gaps[:, :, None] * gaps[:, None], 1)
    close((x.mean(0), np.cov(x.T)), (mean, cov), 0.03)


def test_information_criteria(kind):
    result, (X, extra) = kind.fit(clusters()), kind.arguments(clusters())
    each = {kf.GMM: 14, kf.TPGMM: 14, kf.TPMFA: 14, kf.TPMPPCA: 4 + 7 + 1, kf.PGMM: 12 + 10}
    model, count = result.model, 1 + K * each[kind.cls]
    assert model.n_parameters == count
    close(model.aic(X, **extra), 2 * count - 2 * result.log_likelihood)
    close(model.bic(X, **extra), np.log(N) * count - 2 * result.log_likelihood)


def test_a_stream_gives_the_answer_in_memory(kind, monkeypatch):
    monkeypatch.setattr("jaxkf.core.tuning.STREAM_BLOCK_BYTES", 8 * D * 128)
    x, weights = clusters(), np.random.default_rng(0).uniform(size=N) * (np.arange(N) >= 130)
    X, extra = kind.arguments(x)
    arrays = {"X": X, "sample_weights": weights} | extra

    def chunks():
        for rows in np.split(np.arange(N), [7, 7, 200]):
            yield {name: a[rows] for name, a in arrays.items()}

    start = kind.start(x, weights=weights)
    close(kf.em(start, chunks, max_iter=3000), kind.fit(x, weights=weights))


@pytest.mark.slow
def test_derivatives_at_repeated_eigenvalues(kind):
    """Points on the axes have a multiple of the identity as their covariance."""
    x = np.concatenate([np.eye(D), -np.eye(D), 1.5 * np.eye(D), -1.5 * np.eye(D)])
    leaves, structure = jax.tree.flatten(kind.start(clusters(gap=1), K=K))

    @jax.jit
    def score(x, scale):
        start = jax.tree.unflatten(structure, [scale * leaf for leaf in leaves])
        X, extra = kind.arguments(x)
        result = kf.em(start, X, **extra, tol=None, max_iter=1)
        return (
            kind.log_prob(result.model, x[::-1]).sum()
            + kf.gmr(kind.gmm(result.model), x[0, :1]).mean.sum()
        )

    check_grads(score, (x, np.float64(1)), order=1, modes=["rev"], eps=1e-6, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_optax_trains_it_as_far_as_em(kind):
    x, optimizer = clusters(gap=5), optax.adam(0.02)
    tree = kf.trainable(jax.tree.map(lambda a: 1.2 * jnp.asarray(a), kind.start(x)))

    def loss(tree):
        return -kind.log_prob(kf.unwrap(tree), x).mean()

    def step(state, _):
        value, gradient = jax.value_and_grad(loss)(state[0])
        updates, memory = optimizer.update(gradient, state[1])
        return (eqx.apply_updates(state[0], updates), memory), value

    values = jax.lax.scan(step, (tree, optimizer.init(tree)), length=600)[1]
    assert values[0] > values[-1] + 0.1
    close(values[-1], -kind.fit(x).log_likelihood / N, 2e-3)
