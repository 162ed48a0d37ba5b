"""Fits on default settings, beside statsmodels and rustima. Times are for one series."""

import warnings

import jax
import numpy as np

import jaxkf as kf
from bench.timing import Case

# The peers' time grows with the number of series, so they get only this many.
LOOPED = 24


def structural(z, **options):
    """statsmodels' model, with the exact diffuse start that ours has."""
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    return UnobservedComponents(z, use_exact_diffuse=True, **options)


def sarimax(z, order, seasonal=(0, 0, 0, 0), **options):
    """On the differenced series, which gives our likelihood."""
    from statsmodels.tsa.statespace.sarimax import SARIMAX

    return SARIMAX(z, order=order, seasonal_order=seasonal, simple_differencing=True, **options)


def optimum(peer, start=None):
    """The log-likelihood at statsmodels' estimate, less its 2π terms for diffuse states.

    Like ours, this fit computes no standard errors and no smoothed states.
    """
    with warnings.catch_warnings(action="ignore"):
        params = peer.fit(start, includes_fixed=True, disp=False, return_params=True)
        value = peer.loglike(params, includes_fixed=True)
    diffuse = np.trace(peer.ssm.initialization(model=peer.ssm)[1])
    return value + diffuse * np.log(2 * np.pi) / 2


def simulated(spec, params, count, steps, seed=0):
    model = spec.model(params)
    start = np.zeros(len(model.A)) if np.any(model.P0.diffuse) else None
    draw = jax.vmap(lambda key: kf.simulate(model, steps + 50, key=key, start=start)[1])
    return np.asarray(draw(jax.random.split(jax.random.key(seed), count)))[:, 50:]


LEVEL = (
    kf.models.local_level(),
    {"level.variance": 0.2, "noise.variance": 1},
    lambda z: structural(z, level="llevel"),
)
SEASON = (
    kf.models.local_linear_trend() + kf.models.seasonal(12),
    {
        "trend.level_variance": 0.3,
        "trend.slope_variance": 0.01,
        "seasonal.variance": 0.1,
        "noise.variance": 1,
    },
    lambda z: structural(z, level="lltrend", seasonal=12),
)
AIRLINE = (
    kf.models.sarima((0, 1, 1), (0, 1, 1, 12)),
    {"sarima.ma": [-0.4], "sarima.seasonal_ma": [-0.6], "sarima.variance": 1},
    lambda z, **options: sarimax(z, (0, 1, 1), (0, 1, 1, 12), **options),
)
CO2 = (
    kf.models.local_linear_trend() + kf.models.fourier(52.1775, 3),
    None,
    lambda z: structural(z, level="lltrend", freq_seasonal=[{"period": 52.1775, "harmonics": 3}]),
)


def concentrated(family, z):
    """statsmodels' maximum when its filter estimates the scale, which is its faster way."""
    if family is AIRLINE:
        return optimum(family[2](z, concentrate_scale=True))
    peer = family[2](z)
    peer.ssm.filter_concentrated = True
    # The other variances are then ratios to that of the noise.
    with peer.fix_params({"sigma2.irregular": 1}):
        return optimum(peer, np.ones(peer.k_params))


def rustima_airlines(zs):
    import rustima

    options = {"simple_differencing": True, "concentrate_scale": True}
    fits = rustima.sarimax_batch_fit([z.ravel() for z in zs], (0, 1, 1), (0, 1, 1, 12), **options)
    return np.array([fit["loglike"] for fit in fits])


def fit_peers(family, zs):
    peers = {
        "statsmodels": lambda: lambda: np.array([optimum(family[2](z)) for z in zs]),
        "(concentrated)": lambda: lambda: np.array([concentrated(family, z) for z in zs]),
    }
    return peers | ({"rustima": lambda: lambda: rustima_airlines(zs)} if family is AIRLINE else {})


def each_case(name, family, steps, target):
    spec, params, _ = family
    zs = simulated(spec, params, 1000, steps)
    return Case(
        "fit_each, 1,000 series",
        f"{name}, T={steps}",
        lambda: kf.fit_each(spec, zs).log_likelihood[:LOOPED],
        fit_peers(family, zs[:LOOPED]),
        target,
        units=len(zs),
        peer_units=LOOPED,
        tolerance=1e-3,
    )


def fit_each(chosen):
    cases = [
        ("trend and season", SEASON, 200, 10),
        ("local level", LEVEL, 200, 50),
        ("airline", AIRLINE, 144, 10),
    ]
    for case in cases[chosen]:
        yield each_case(*case)


def air_passengers():
    from statsmodels.tsa.statespace.tests.results.results_sarimax import air2_stationary

    return np.log(air2_stationary["data"])


def fit_case(name, family, z):
    spec, peers = family[0], fit_peers(family, [z])
    # On CO2, statsmodels' test for the end of the diffuse phase fails, and its value with it.
    tolerance = np.inf if family is CO2 else 1e-4
    return Case("fit", name, lambda: kf.fit(spec, z).log_likelihood, peers, 2, tolerance=tolerance)


def fit(chosen):
    cases = [
        ("CO2", CO2, kf.datasets.co2),
        ("Nile", LEVEL, kf.datasets.nile),
        ("airline", AIRLINE, air_passengers),
    ]
    for name, family, load in cases[chosen]:
        yield fit_case(name, family, load())


SUITES = [fit, fit_each]
