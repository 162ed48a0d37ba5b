"""Fitting a model's own arrays, or the parameters of a function."""

import dense
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close
from models import UNIT
from scipy.optimize import minimize

import jaxkf as kf

LEVEL = UNIT.replace(P0="diffuse")
PUBLISHED = [15098.52, 1469.18]


@pytest.mark.parametrize("s", [1, 1e-7, 1e3, 1e20])
@pytest.mark.parametrize("start", [{}, {"Q": 0}, {"Q": 1e10, "R": 1e-3}])
def test_nile_from_any_start_in_any_units(s, start):
    result = kf.fit(LEVEL.replace(**start), s * kf.datasets.nile(), free=("Q", "R"))
    assert result.converged
    np.testing.assert_allclose(
        [result.model.R / s**2, result.model.Q / s**2], PUBLISHED, atol=0.006
    )


def test_nile_in_float32():
    result = kf.fit(LEVEL, jnp.float32(kf.datasets.nile()), free=("Q", "R"))
    assert result.converged and result.model.R.dtype == np.float32
    np.testing.assert_allclose([result.model.R, result.model.Q], PUBLISHED, rtol=2e-3)


def test_a_function_of_constrained_and_plain_parameters():
    def build(p):
        return LEVEL.replace(Q=p["ratio"] * jnp.exp(p["log_r"]), R=jnp.exp(p["log_r"]))

    result = kf.fit(build, kf.datasets.nile(), params={"ratio": kf.Positive(1), "log_r": 0})
    np.testing.assert_allclose([result.model.R, result.model.Q], PUBLISHED, atol=0.006)
    close(result.params["log_r"], np.log(result.model.R))


def test_full_covariances_with_columns_in_different_units():
    """With no state to speak of, the optimum is the sample mean and covariance."""
    units = np.array([1e-6, 1, 1e5])
    z = (np.random.default_rng(0).normal(size=(200, 3)) @ np.tri(3).T + 3) * units
    model = UNIT.replace(H=np.zeros((3, 1)), R=np.eye(3))
    fitted = kf.fit(model, z, free=("R", "measurement_offset")).model
    close(fitted.measurement_offset / units, (z / units).mean(0), 1e-6)
    close(fitted.R / np.outer(units, units), np.cov((z / units).T, bias=True), 1e-6)


def test_all_four_matrices():
    """A, W, H and U are not identified, so the likelihood and the predictions judge the fit."""
    eye = np.eye(2)
    truth = kf.StateSpaceModel(
        A=[[0.9, 0.3], [-0.2, 0.8]],
        W=[[0.5, 0], [0.2, 0.4]],
        H=[[1, 0.5], [-0.3, 1]],
        U=[[0.4, 0], [0.1, 0.3]],
        Q=eye,
        R=eye,
        P0="stationary",
    )
    z, new = (kf.simulate(truth, 2000, key=jax.random.key(i))[1] for i in (1, 2))
    start = truth.replace(A=0.5 * eye, W=eye, H=eye, U=eye)
    result = kf.fit(start, z, free=("A", "W", "H", "U"))
    # Twice the gain over the truth is χ² with 10 degrees of freedom.
    assert result.converged and 0 < 2 * (result.log_likelihood - kf.log_likelihood(truth, z)) < 30
    ours, best = (
        np.mean(kf.kalman_filter(m, new).innovation.mean ** 2) for m in (result.model, truth)
    )
    assert ours < 1.01 * best


def test_a_fixed_entry_stays_and_the_optimum_is_a_dense_optimizers():
    model, z = dense.random_model(0, n=2, m=1, T=15, gaps=0.1)
    model = model.replace(H=[[1, 0.3]])
    result = kf.fit(model, z, free={"H": [[False, True]]})
    assert result.model.H[0, 0] == 1
    value = jax.jit(
        lambda h: -dense.log_likelihood(model.replace(H=[[1, h[0]]]), z, np.isfinite(z))
    )
    peer = minimize(value, [0.3], jac=jax.jit(jax.grad(value)), tol=1e-10)
    close((result.model.H[0, 1], result.log_likelihood), (peer.x[0], -peer.fun), 1e-6)


def test_steps_back_from_a_unit_root():
    z = np.random.default_rng(3).normal(size=300).cumsum() + 0.5 * np.arange(300)
    result = kf.fit(UNIT.replace(A=0.1, R=0, P0="stationary"), z, free=("A", "Q"))
    assert result.converged and 0.999 < result.model.A < 1


def test_a_network_among_the_parameters():
    t, rng = np.linspace(-1, 1, 400)[:, None], np.random.default_rng(4)
    z = np.exp(1.5 * t) * rng.normal(size=t.shape)
    network = eqx.nn.MLP(1, 1, width_size=1, depth=0, key=jax.random.key(0))
    model = UNIT.replace(H=0)
    result = kf.fit(
        lambda f: model.replace(R=kf.Diagonal(jnp.exp(jax.vmap(f)(t)))), z, params=network
    )
    assert abs(result.params.layers[0].weight.item() - 3) < 0.3


def test_under_vmap_with_a_bad_series():
    z = kf.datasets.nile()
    series = np.stack([z, 2 * z, np.where(z > 1200, np.inf, z)])
    result = jax.vmap(lambda z: kf.fit(LEVEL, z, free=("Q", "R")))(series)
    assert result.converged.tolist() == [True, True, False]
    close(result.model.R, np.array([1, 4, np.nan]) * PUBLISHED[0], 1e-6)


def test_warns_if_it_stops_early():
    with pytest.warns(kf.ConvergenceWarning, match="max_iter"):
        assert not kf.fit(LEVEL, kf.datasets.nile(), free=("Q", "R"), max_iter=1).converged


def test_says_that_it_has_no_derivative():
    with pytest.raises(TypeError, match="fit has no derivative"):
        jax.grad(lambda z: kf.fit(LEVEL, z, free="Q").log_likelihood)(kf.datasets.nile())


@pytest.mark.parametrize(
    "message, spec, options",
    [
        ("free must name", LEVEL, {"free": ("q",)}),
        ("with free=", LEVEL, {}),
        ("P0 cannot be free", LEVEL, {"free": "P0"}),
        ("Q: .*not negative", LEVEL.replace(Q=-1), {"free": "Q"}),
        ("R is not positive semidefinite", LEVEL.replace(R=-1), {"free": "Q"}),
        ("build must return", lambda p: p, {"params": 1.0}),
    ],
)
def test_errors_name_the_cause(message, spec, options):
    with pytest.raises(ValueError, match=message):
        kf.fit(spec, kf.datasets.nile(), **options)
