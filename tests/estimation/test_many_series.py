"""Many series: each on its own, or sharing parameters."""

from functools import partial
from operator import itemgetter

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from dense import close
from models import NILE

import jaxkf as kf
from jaxkf.estimation import driver

LEVEL = kf.models.local_level()


def levels(count, steps=100, seed=0):
    noise = np.random.default_rng(seed).normal(size=(2, count, steps, 1))
    return 0.5 * noise[0].cumsum(1) + noise[1]


def test_each_gets_the_answer_that_it_gets_alone():
    series = [10.0 ** (i % 9 - 4) * z[: (100, 40)[i % 2], 0] for i, z in enumerate(levels(300))]
    result = kf.fit_each(LEVEL, series)
    ahead = result.forecast(2)
    for i in (0, 1, 150, 299):
        alone, row = kf.fit(LEVEL, series[i]), partial(jax.tree.map, itemgetter(i))
        pairs = [(row(result.params), alone.params), (row(result.std_errors), alone.std_errors)]
        pairs += [(result.bic[i], alone.bic), (ahead.cov[i], alone.forecast(2).cov)]
        for a, b in zip(*map(jax.tree.leaves, zip(*pairs, strict=True)), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-12 * series[i].var())
    assert "300 converged" in result.summary()


def test_bad_series_are_flagged_and_leave_the_others_whole():
    zs = levels(5)
    expected = kf.fit_each(LEVEL, zs).log_likelihood
    zs[1], zs[2], zs[3, 7] = np.nan, 4.0, np.inf
    with pytest.warns(kf.ConvergenceWarning, match="3 of 5 series.*1, 2, 3"):
        result = kf.fit_each(LEVEL, zs)
    assert result.status.cause.tolist() == [
        0,
        kf.Cause.NO_DATA,
        kf.Cause.CONSTANT,
        kf.Cause.INFINITE,
        0,
    ]
    close(result.log_likelihood, np.where(result.converged, expected, np.nan))
    assert np.isfinite(result.forecast(1).mean).ravel().tolist() == result.converged.tolist()
    close(jax.jit(lambda zs: kf.fit_each(LEVEL, zs).log_likelihood)(zs), result.log_likelihood)


@pytest.mark.slow
def test_a_slow_series_does_not_hold_the_batch(monkeypatch):
    """Finished series leave, and the last one goes on in a narrower batch."""
    calls, advance = [], driver.advance

    def counted(task, state, settings):
        calls.append(len(task.data.z) * settings.max_evaluations)
        return advance(task, state, settings)

    monkeypatch.setattr(driver, "advance", counted)
    monkeypatch.setattr(driver.tuning, "should_narrow", lambda width, spent, _: spent >= 30)
    zs = levels(256)
    zs[100] = 0
    result = kf.fit_each(NILE.replace(Q=1, R=1), zs, free=("Q", "R"), throw=False)
    assert np.flatnonzero(~result.converged).tolist() == [100]
    assert sum(calls) < 256 * 80


def test_tables_in_and_out():
    index = pd.period_range("2001-01", periods=102, freq="M")
    table = pd.DataFrame(levels(5)[..., 0].T, index[:100], list("abcde"))
    frame = kf.fit_each(LEVEL, table).forecast(2).to_frame()
    assert frame.index.equals(index[100:])
    close(frame["mean", "c"].to_numpy(), kf.fit(LEVEL, table["c"]).forecast(2).mean[:, 0], 1e-6)
    ragged = [table[name][: 100 - 10 * i] for i, name in enumerate(table)]
    assert kf.fit_each(LEVEL, ragged).forecast(2).to_frame().loc[1].index.equals(index[90:92])


@pytest.mark.slow
def test_ragged_series_with_inputs_share_parameters():
    gains = np.array([1.0, 10.0, 0.1])
    series = [z[:T] for z, T in zip(levels(3), (100, 70, 30), strict=True)]
    params = {"level.variance": kf.Positive(1), "noise.variance": kf.Positive(1)}

    def build(p, gain):
        return NILE.replace(Q=gain**2 * p["level.variance"], R=gain**2 * p["noise.variance"])

    scaled = kf.fit(
        build, [g * z for g, z in zip(gains, series, strict=True)], params=params, inputs=gains
    )
    plain = kf.fit(LEVEL, series)
    close(scaled.params, plain.params, 1e-6)
    close(plain.log_likelihood, sum(kf.log_likelihood(plain.model, z) for z in series))
    close(scaled.forecast(1).std[2], 0.1 * kf.forecast(plain.model, series[2], 1).std, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer, steps, batch_size",
    [(optax.adam(optax.cosine_decay_schedule(0.03, 1500)), 1500, 16), (optax.lbfgs(), 15, None)],
    ids=["adam on minibatches", "lbfgs"],
)
def test_an_optimizer_of_ones_own(optimizer, steps, batch_size):
    zs = levels(64)
    best = kf.fit(LEVEL, zs)
    found = kf.fit(LEVEL, zs, optimizer=optimizer, max_iter=steps, batch_size=batch_size, tol=0.5)
    assert (
        found.iterations == steps and 0 <= best.log_likelihood - found.log_likelihood + 1e-9 < 0.2
    )


def test_an_optimizer_steps_back_and_says_if_it_falls_short():
    model = NILE.replace(A=0.9, Q=1, R=1, P0="stationary")
    z = levels(1)[0] + 30
    with pytest.warns(kf.ConvergenceWarning):
        found = kf.fit(model, z, free=("A", "Q"), optimizer=optax.adam(0.3), max_iter=10)
    assert found.model.A < 1 and found.log_likelihood > kf.log_likelihood(model, z)


def test_several_starts_escape_a_local_maximum():
    t = np.arange(120)
    z = np.sin(0.5 * t) + 3 * np.sin(2 * t) + 0.3 * np.random.default_rng(0).normal(size=120)
    one, many = (kf.fit(kf.models.cycle(period=2 * np.pi / 0.5), z, n_starts=k) for k in (1, 12))
    assert abs(many.params["cycle.frequency"] - 2) < 0.05 < abs(one.params["cycle.frequency"] - 2)


def test_only_a_long_fit_shows_progress(capsys, monkeypatch):
    kf.fit(LEVEL, levels(1)[0])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("jaxkf.core.progress._QUIET", 0)
    monkeypatch.setattr("jaxkf.estimation.driver._FIRST_PAUSE", 1)
    kf.fit(LEVEL, levels(1)[0])
    assert "log-likelihood" in capsys.readouterr().err
