"""Fits of many lengths share their programs, and so do later runs. No answer changes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close

import jaxkf as kf
from jaxkf.core import tuning
from jaxkf.estimation import reduced
from jaxkf.estimation.nesting import Nesting

M, rng = kf.models, np.random.default_rng(0)
WALK = rng.normal(size=500).cumsum() + rng.normal(size=500)


def job(spec, z, steps):
    result = kf.fit(spec, z)
    assert "Converged" in result.summary()
    forecast, final = result.forecast(steps), result.final_state
    parts = [(part.mean, part.cov) for part in result.components().values()]
    paths = forecast.mean, forecast.cov, forecast.state.mean, final.mean, result.residuals, parts
    return result.params, result.std_errors, result.apply(z[:-2]).log_likelihood, paths


@pytest.mark.parametrize("kind", [np.asarray, pytest.param(jnp.asarray, marks=pytest.mark.slow)])
def test_other_lengths_and_horizons_compile_nothing(kind, compilations):
    cases = [(kind(WALK[:T]), steps) for T, steps in [(100, 20), (101, 20), (37, 1), (128, 32)]]
    shorter = [kind(np.asarray(z)[:-2]) for z, _ in cases]
    for (z, steps), new in zip(cases, shorter, strict=True):
        result = kf.fit(M.local_level(), z)
        forecast = result.forecast(steps)
        assert forecast.mean.shape == (steps, 1) and result.residuals.shape == (len(z), 1)
        assert isinstance(forecast.mean, jax.Array) == (kind is jnp.asarray)
        assert "Converged" in result.summary() and result.apply(new).n_observations == len(z) - 3
        if z is cases[0][0]:
            compilations.clear()
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec, T", [(M.sarima((1, 1, 0), constant=True), 70), (M.local_linear_trend(), 401)]
)
def test_padding_changes_no_answer(spec, T, monkeypatch):
    z = WALK[:T].copy()
    z[-1] = np.nan
    padded = job(spec, z, 5)
    monkeypatch.setattr(reduced, "is_paddable", lambda task: False)
    close(padded, job(spec, z, 5), 1e-5, size=1)


def test_a_model_with_rows_of_its_own_is_not_padded():
    with_rows = M.regression(WALK), M.constant_velocity(times=np.arange(500.0))
    assert not any((M.local_level() + term).takes_any_length() for term in with_rows)
    assert (M.local_level() + M.cycle(7.0) + M.seasonal(4)).takes_any_length()


def test_a_long_series_grows_by_at_most_a_quarter():
    lengths = np.arange(1, 20_000)
    padded = np.array([tuning.shared_length(int(T)) for T in lengths])
    assert (padded >= lengths).all() and (padded <= 1.25 * lengths)[256:].all()
    assert len(set(padded)) < 30


SCRIPT = """
import sys, jax, jaxkf as kf
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
jax.numpy.ones(3)
kf.use_disk_cache(sys.argv[1])
value = kf.fit(kf.models.local_level(), kf.datasets.nile()).log_likelihood
print(f"{value:.2f}", events.count("cache_misses"), events.count("cache_hits"))
"""


@pytest.mark.slow
def test_a_second_run_loads_its_programs_from_the_disk(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path / "new" / "cache"]
    first, second = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert (first, second) == (["-632.55", "3", "0"], ["-632.55", "0", "3"])


def test_other_arma_orders_compile_nothing(compilations):
    first = kf.fit(M.sarima((1, 1, 0)), WALK[:100])
    assert "Converged" in first.summary() and first.forecast(3).state.mean.shape == (3, 2)
    compilations.clear()
    for p in 2, 3:
        result = kf.fit(M.sarima((p, 1, 0)), WALK[:99])
        assert result.params["sarima.ar"].shape == result.std_errors["sarima.ar"].shape == (p,)
        assert result.n_parameters == p + 1 and result.model.A.shape == (p + 1, p + 1)
        assert "Converged" in result.summary() and result.forecast(4).state.mean.shape == (4, p + 1)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [M.sarima((1, 1, 2), (1, 0, 0, 4), constant=True), M.sarima((0, 1, 0))],
    ids=["mixed", "random walk"],
)
def test_a_wider_arma_changes_no_answer(spec, monkeypatch):
    def answers():
        result = kf.fit(spec, WALK[:90])
        flags = result.identified, result.on_boundary, result.n_parameters, result.converged
        forecast, applied = result.forecast(4), result.apply(WALK[:80])
        paths = forecast.mean, forecast.cov, forecast.state, result.residuals, applied.model
        return result.params, result.std_errors, result.model, applied.aic, flags, paths

    widened = answers()
    monkeypatch.setattr(reduced, "widened", lambda task: (task, Nesting()))
    assert jax.tree.structure(widened) == jax.tree.structure(exact := answers())
    close(*(jax.tree.map(np.float64, tree) for tree in (widened, exact)), 1e-5, size=1)
