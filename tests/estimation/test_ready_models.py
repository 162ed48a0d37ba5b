"""The ready models against statsmodels and published fits."""

import dataclasses

import jax
import numpy as np
import pytest
from dense import close
from statsmodels.tsa.statespace.sarimax import SARIMAX
from statsmodels.tsa.statespace.structural import UnobservedComponents
from statsmodels.tsa.statespace.tests.results.results_sarimax import air2_stationary
from statsmodels.tsa.statespace.varmax import VARMAX

import jaxkf as kf
from jaxkf import models
from jaxkf.kalman.solvers.sequential import Sequential

RNG = np.random.default_rng(0)
X, Z = RNG.normal(size=(80, 2)), RNG.normal(size=80).cumsum()
AIR = np.log(air2_stationary["data"])
AIRLINE = models.sarima((0, 1, 1), (0, 1, 1, 12))


def structural(**options):
    return UnobservedComponents(Z, use_exact_diffuse=True, **options)


# Our model, its parameters in the order that the peer takes them, and the peer.
PAIRS = {
    "trend and seasons": (
        models.local_linear_trend() + models.seasonal(4) + models.fourier(7.5, 2),
        {
            "noise.variance": 1,
            "trend.level_variance": 0.5,
            "trend.slope_variance": 0.1,
            "seasonal.variance": 0.2,
            "fourier.variance": 0.3,
        },
        lambda: structural(
            level="lltrend", seasonal=4, freq_seasonal=[{"period": 7.5, "harmonics": 2}]
        ),
    ),
    "regression": (
        models.local_level() + models.regression(X),
        {"noise.variance": 1, "level.variance": 0.5, "regression.coefficients": [0.3, -1]},
        lambda: structural(level="llevel", exog=X),
    ),
    "sarima": (
        models.sarima((2, 1, 1), (1, 1, 1, 4)),
        {
            "sarima.ar": [0.5, -0.2],
            "sarima.ma": [0.3],
            "sarima.seasonal_ar": [0.4],
            "sarima.seasonal_ma": [-0.6],
            "sarima.variance": 2,
        },
        lambda: SARIMAX(Z, order=(2, 1, 1), seasonal_order=(1, 1, 1, 4), simple_differencing=True),
    ),
    "drift": (
        models.sarima((0, 1, 1), constant=True),
        {"sarima.constant": 0.7, "sarima.ma": [0.3], "sarima.variance": 2},
        lambda: SARIMAX(Z, order=(0, 1, 1), trend="c", simple_differencing=True),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_likelihood_matches_statsmodels(name):
    spec, params, peer = PAIRS[name]
    found = peer().filter(np.hstack(list(params.values())))
    diffuse = found.filter_results.initial_diffuse_state_cov
    expected = found.llf + (0 if diffuse is None else np.trace(diffuse)) * np.log(2 * np.pi) / 2
    close(kf.log_likelihood(spec.model(params), Z), expected, 1e-7)


def test_var_matches_statsmodels():
    z = X + 0.5 * np.roll(X[:, ::-1], 1, axis=0)
    ours, peer = kf.fit(models.var(2, constant=False), z), VARMAX(z, order=(2, 0), trend="n")
    root = np.linalg.cholesky(ours.params["var.covariance"])[np.tril_indices(2)]
    at_ours = np.r_[np.hstack(ours.params["var.ar"]).ravel(), root]
    close(ours.log_likelihood, peer.loglike(at_ours))
    assert np.abs(peer.score(at_ours)).max() < 1e-4


def test_a_cycle_has_a_damped_cosine_for_its_autocovariance():
    params = {
        "cycle.frequency": 0.7,
        "cycle.damping": 0.9,
        "cycle.variance": 1,
        "noise.variance": 0,
    }
    smoothed = kf.kalman_smoother(models.cycle().model(params), [None] * 2)
    close((smoothed.cov[0, 0, 0], smoothed.cross_cov[0, 0, 0]), (1.0, 0.9 * np.cos(0.7)))


@pytest.mark.parametrize(
    "make, k", [(models.constant_velocity, 2), (models.constant_acceleration, 3)]
)
def test_motion_is_the_discretized_integrator(make, k):
    times, q = np.array([5, 5.3, 5.3, 7]), np.array([0.5, 2])
    model = make(2, times=times).model({"motion.spectral_density": q, "noise.variance": [1, 1]})
    F, L = np.kron(np.eye(k, k=1), np.eye(2)), np.eye(2 * k)[:, -2:]
    close((model.A, model.Q), kf.discretize(F, L, np.diag(q), np.diff(times, prepend=5)))


def test_all_harmonics_span_a_fixed_season():
    def smoothed(season, name):
        params = {"noise.variance": 1, "level.variance": 1, f"{name}.variance": 0}
        return kf.forecast((models.local_level() + season).model(params), Z, 4).mean

    close(smoothed(models.fourier(4, 2), "fourier"), smoothed(models.seasonal(4), "seasonal"))


@pytest.mark.parametrize("s", [1, 1e-7, 1e3])
def test_nile(s):
    p = kf.fit(models.local_level(), s * kf.datasets.nile() + 1e4 * s).params
    found = np.array([p["noise.variance"], p["level.variance"]]) / s**2
    np.testing.assert_allclose(found, [15098.52, 1469.18], atol=0.006)


def test_co2():
    result = kf.fit(models.local_linear_trend() + models.fourier(52.1775, 3), kf.datasets.co2())
    assert abs(result.log_likelihood + 947.610154) < 6e-7
    names = "noise.variance", "trend.level_variance", "trend.slope_variance", "fourier.variance"
    found = [result.params[name] for name in names]
    np.testing.assert_allclose(found, [0.090895, 0.012845, 4.125e-8, 1.0436e-5], rtol=1.3e-4)


def test_airline():
    result, names = kf.fit(AIRLINE, AIR), ("sarima.ma", "sarima.seasonal_ma")
    found = np.hstack(
        [result.log_likelihood, *map(result.params.get, names), *map(result.std_errors.get, names)]
    )
    np.testing.assert_allclose(found, [244.6965, -0.4018, -0.5569, 0.0896, 0.0731], atol=6e-5)
    close(kf.log_likelihood(result.model, AIR), result.log_likelihood)
    assert result.n_observations == 131


def test_sarima_uses_the_measurements_around_a_gap():
    z = np.where(np.arange(80) % 7 == 3, np.nan, Z)
    result = kf.fit(models.sarima((0, 1, 0)), z)
    seen = np.flatnonzero(np.isfinite(z))
    close(result.params["sarima.variance"], np.mean(np.diff(z[seen]) ** 2 / np.diff(seen)), 1e-6)


def test_regression_alone_is_least_squares():
    result, (expected, (squares,), *_) = kf.fit(models.regression(X), Z), np.linalg.lstsq(X, Z)
    close(
        result.params, {"noise.variance": squares / 80, "regression.coefficients": expected}, 1e-6
    )
    errors = np.sqrt(squares / 80 * np.diag(np.linalg.inv(X.T @ X)))
    close(result.std_errors["regression.coefficients"], errors, 1e-6)
    close(result.forecast(regressors=X[:3]).mean[:, 0], X[:3] @ expected, 1e-6)


def test_a_drifting_coefficient_is_followed():
    slope = np.linspace(-2, 2, 80)
    result = kf.fit(models.regression(X[:, 0], drifting=True), slope * X[:, 0] + 0.1 * X[:, 1])
    assert np.abs(result.components()["regression"].mean[:, 0] - slope * X[:, 0]).max() < 0.3


def test_a_component_of_ones_own_with_a_fixed_parameter():
    class Decay(models.Component):
        name = "decay"

        def parameters(self, z):
            return {
                "rate": kf.Bounded(0.5, -1, 1),
                "variance": kf.Positive(models.step_variance(z)),
            }

        def block(self, p):
            return models.Block(p["rate"] * np.eye(1), p["variance"] * np.eye(1), np.eye(1), False)

    ours = kf.fit(Decay(), Z, params={"noise.variance": kf.Fixed(0)})
    close(ours.log_likelihood, kf.fit(models.sarima((1, 0, 0)), Z).log_likelihood)
    assert ours.n_parameters == 2 and "fixed" in ours.summary()


def test_a_second_fit_from_a_new_spec_compiles_nothing(caplog):
    def fit(seed):
        rng = np.random.default_rng(seed)
        spec = models.local_level() + models.regression(rng.normal(size=50))
        kf.fit(spec, rng.normal(size=50).cumsum(), max_iter=100 + seed).summary()

    with jax.log_compiles():
        fit(0)
        assert "Compiling" in caplog.text
        caplog.clear()
        fit(1)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    "message, call",
    [
        ("use fit_each", lambda: kf.fit(models.local_level(), X)),
        ("z is constant", lambda: kf.fit(models.local_level(), np.ones(100))),
        ("too few measurements", lambda: kf.fit(models.local_level(), np.full(100, np.nan))),
        ("regressors must have 79 rows", lambda: kf.fit(models.regression(X), Z[1:])),
        ("regressors hold NaN", lambda: models.regression([1, None])),
        ("sorted", lambda: models.constant_velocity(times=[1, 0])),
        ("twice harmonics", lambda: models.fourier(5, 3)),
        ("params names 'q'", lambda: kf.fit(models.local_level(), Z, params={"q": kf.Fixed(1)})),
    ],
)
def test_errors_name_the_cause(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_sum_reaches_the_solver_in_blocks_and_the_user_dense():
    seen = []

    @dataclasses.dataclass(frozen=True)
    class Spy(Sequential):
        def solve(self, query, steps, start):
            seen.append([[block.shape[0] for block in a.blocks] for a in (steps.A, steps.Q.cov)])
            return super().solve(query, steps, start)

    z = kf.datasets.nile()[:30]
    result = kf.fit(kf.models.local_level() + kf.models.seasonal(3), z, method=Spy())
    assert seen
    assert all(sizes == [[1, 2], [1, 2]] for sizes in seen)
    close(result.model.A, np.array([[1, 0, 0], [0, -1, -1], [0, 1, 0]]))
    close(kf.log_likelihood(result.model, z), result.log_likelihood)


def test_a_block_of_the_wrong_shape_names_its_component():
    class Lopsided(kf.models.Component):
        name = "lopsided"

        def parameters(self, z):
            return {"variance": kf.Positive(1.0)}

        def block(self, p):
            return kf.models.Block(A=np.eye(2), Q=p["variance"] * np.eye(1), H=np.eye(1, 2))

    with pytest.raises(ValueError, match=r"block of lopsided needs .* got \(2, 2\), \(1, 1\)"):
        kf.fit(kf.models.local_level() + Lopsided(), kf.datasets.nile())
