"""Whether fits can be trusted: optima beside statsmodels', and the coverage of intervals.

Run `python -m bench.trust`. The series are simulated, but for the row of real ones.
"""

import argparse
import warnings

import jax
import numpy as np
import statsmodels.api as sm
from statsmodels.tsa.statespace.initialization import Initialization
from statsmodels.tsa.statespace.mlemodel import MLEModel

import jaxkf as kf
from bench.fitting import (
    AIRLINE,
    LEVEL,
    SEASON,
    air_passengers,
    optimum,
    sarimax,
    simulated,
    structural,
)
from jaxkf import models

STEPS, SHORT = 120, 1e-4
X = np.random.default_rng(0).normal(size=(STEPS + 50, 2))


def with_cycle(z):
    """statsmodels starts a damped cycle diffuse and bounds its period; ours does neither."""
    peer = structural(
        z,
        level="llevel",
        cycle=True,
        stochastic_cycle=True,
        damped_cycle=True,
        cycle_period_bounds=(2, 1e6),
    )
    start = Initialization(3)
    start.set(0, "diffuse")
    start.set((1, 3), "stationary")
    peer.ssm.initialize(start)
    return peer


class Motion(MLEModel):
    """statsmodels has no such model, so this is how its users would write one."""

    def __init__(self, z, k):
        super().__init__(z, k_states=k, k_posdef=k, initialization="diffuse")
        A, self.Q = kf.discretize(np.eye(k, k=1), np.eye(k)[:, -1:], 1, 1)
        self["design"], self["transition"], self["selection"] = np.eye(1, k), A, np.eye(k)

    @property
    def start_params(self):
        return np.var(np.diff(self.endog[:, 0], self.k_states)) * np.array([0.1, 0.1])

    def transform_params(self, roots):
        return roots**2

    def untransform_params(self, variances):
        return variances**0.5

    def update(self, params, **options):
        q, r = super().update(params, **options)
        self["state_cov"], self["obs_cov", 0, 0] = q * self.Q, r


def families():
    """By name: the model to simulate, its parameters, the peer, and the model to fit if other."""
    level, motion = LEVEL[1], {"motion.spectral_density": [0.1], "noise.variance": 1}
    arma = {
        "sarima.ar": [0.9, -0.3],
        "sarima.ma": [0.4],
        "sarima.variance": 1,
        "sarima.constant": 5,
    }
    var = {
        "var.ar": [[[0.6, 0.2], [-0.1, 0.4]]],
        "var.covariance": [[1, 0.3], [0.3, 2]],
        "var.mean": [1, -1],
    }
    return {
        "local level": LEVEL,
        "trend and season": SEASON,
        "level and fourier": (
            LEVEL[0] + models.fourier(7.5, 2),
            level | {"fourier.variance": 0.02},
            lambda z: structural(
                z, level="llevel", freq_seasonal=[{"period": 7.5, "harmonics": 2}]
            ),
        ),
        "level and cycle": (
            LEVEL[0] + models.cycle(),
            level | {"cycle.frequency": 0.6, "cycle.damping": 0.9, "cycle.variance": 4},
            with_cycle,
        ),
        "level and regression": (
            LEVEL[0] + models.regression(X),
            level | {"regression.coefficients": [2, -0.5]},
            lambda z: structural(z, level="llevel", exog=X[50:]),
            LEVEL[0] + models.regression(X[50:]),
        ),
        "airline": AIRLINE,
        "ARMA(2, 1)": (
            models.sarima((2, 0, 1), constant=True),
            arma,
            lambda z: sarimax(z, (2, 0, 1), trend="c"),
        ),
        "VAR(1)": (models.var(1), var, lambda z: sm.tsa.VARMAX(z, order=(1, 0))),
        "constant velocity": (models.constant_velocity(), motion, lambda z: Motion(z, 2)),
        "constant acceleration": (models.constant_acceleration(), motion, lambda z: Motion(z, 3)),
    }


def report(name, ours, theirs):
    gap = np.nan_to_num(ours, nan=-np.inf) - theirs
    print(f"| {name} | {len(gap)} | {(gap < -SHORT).sum()} | {(gap > SHORT).sum()} |", flush=True)


def optima(count, chosen):
    print("| series | count | jaxkf falls short | statsmodels falls short |\n|---|---|---|---|")
    for name, (spec, params, peer, *other) in families().items():
        if not chosen or name in chosen:
            zs = simulated(spec, params, count, STEPS)
            ours = kf.fit_each(*other or [spec], zs, throw=False).log_likelihood
            report(name, ours, np.array([optimum(peer(z)) for z in zs]))
            jax.clear_caches()
    if not chosen or "real" in chosen:
        macro = sm.datasets.macrodata.load_pandas().data.drop(columns=["year", "quarter"])
        others = [
            kf.datasets.nile(),
            air_passengers(),
            sm.datasets.sunspots.load_pandas().data.SUNACTIVITY,
        ]
        real = [np.asarray(z) for z in [*macro.to_numpy().T, *others]]
        pairs = {
            "local level": LEVEL[::2],
            "trend": (models.local_linear_trend(), lambda z: structural(z, level="lltrend")),
            "ARIMA(1, 1, 1)": (models.sarima((1, 1, 1)), lambda z: sarimax(z, (1, 1, 1))),
        }
        for name, (spec, peer) in pairs.items():
            ours = kf.fit_each(spec, real, throw=False).log_likelihood
            report(f"real, {name}", ours, np.array([optimum(peer(z)) for z in real]))


def coverage(count=1000, steps=500, ahead=10):
    print("\n| model | 95% intervals that cover, in % |\n|---|---|")
    for name in ("local level", "ARMA(2, 1)", "VAR(1)", "constant velocity"):
        spec, params, _ = families()[name]
        zs = simulated(spec, params, count, steps + ahead, seed=1)
        result = kf.fit_each(spec, zs[:, :steps], throw=False)
        low, high = result.forecast(ahead).interval()
        inside = (low < zs[:, steps:]) & (zs[:, steps:] < high)
        each = [
            (np.abs(result.params[k] - np.array(a)) < 1.96 * result.std_errors[k]).mean(0).ravel()
            for k, a in params.items()
        ]
        each, forecasts = 100 * np.concatenate(each), 100 * inside.mean(0)
        print(
            f"| {name} | parameters {each.min():.1f} to {each.max():.1f}; forecasts of 1 to "
            f"{ahead} steps {forecasts.min():.1f} to {forecasts.max():.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help='names of rows, "real" or "coverage"; all by default'
    )
    parser.add_argument("--count", type=int, default=200, help="the series for each model")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    optima(options.count, options.rows)
    if not options.rows or "coverage" in options.rows:
        coverage()
