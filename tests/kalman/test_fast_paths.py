"""Blocks, the steady state, checkpoints and batching against a plain, differentiated scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close, random_model

import jaxkf as kf
from jaxkf.core import tuning


def plain(model, z):
    """The textbook recursion, with a missing entry as one of unit noise that measures nothing."""

    def step(carry, z):
        x, P = carry
        x = model.A @ x + model.state_offset
        P = model.A @ P @ model.A.T + model.W @ (model.Q + model.Q.T) @ model.W.T / 2
        seen = jnp.isfinite(z)
        R = model.U @ (model.R + model.R.T) @ model.U.T / 2
        H = seen[:, None] * model.H
        C = H @ P @ H.T + jnp.where(jnp.outer(seen, seen), R, jnp.eye(len(z)))
        v = seen * (jnp.where(seen, z, 0) - model.measurement_offset) - H @ x
        K = jnp.linalg.solve(C, H @ P).T
        terms = (
            v @ jnp.linalg.solve(C, v) + jnp.linalg.slogdet(C)[1] + seen.sum() * np.log(2 * np.pi)
        )
        P -= K @ C @ K.T
        return (x + K @ v, (P + P.T) / 2), -0.5 * terms

    return jax.lax.scan(step, (model.x0, (model.P0 + model.P0.T) / 2), z)[1].sum()


def long_series(seed, T=1009):
    model, z = random_model(seed, T=T, gaps=0)
    z[400:420], z[700, 0] = np.nan, np.nan
    return model, z


def with_gradient(f):
    return jax.jit(jax.value_and_grad(lambda *a: f(*a), (0, 1)))


@pytest.mark.parametrize("history", ["kept", "computed again", "chosen by the gaps"])
def test_value_and_gradient_through_blocks(history, monkeypatch):
    limits = {"kept": (2**30, 2**30), "computed again": (0, 0), "chosen by the gaps": (0, 2**30)}
    monkeypatch.setattr(tuning, "history_limits", lambda: limits[history])
    jax.clear_caches()
    ours, theirs = with_gradient(kf.log_likelihood), with_gradient(plain)
    for model, z in long_series(0), random_model(1, T=1009, gaps=0.1):
        close(ours(model, z), theirs(model, z), 1e-9)


@pytest.mark.slow
def test_higher_derivatives_at_the_steady_state_and_inside_a_scan():
    model, z = long_series(2)

    def derivatives(likelihood):
        def f(s):
            step = lambda s, _: (s, likelihood(model.replace(A=s * model.A), z))  # noqa: E731
            return jax.lax.scan(step, s, length=1)[1].sum()

        return jax.jit(jax.jacfwd(jax.jacfwd(jax.grad(f))))(0.9)

    close(derivatives(kf.log_likelihood), derivatives(plain))


@pytest.mark.slow
def test_a_mixed_derivative_of_the_smoother_inside_a_scan():
    """The inner derivative does not pass through the smoother, and the outer one does."""
    model, z = random_model(0, T=5)
    smoothed = lambda s: kf.kalman_smoother(model.replace(A=s * model.A), z).mean.sum()  # noqa: E731

    def weighted(w, s):
        step = lambda total, x: (total + w * smoothed(s * x), None)  # noqa: E731
        return jax.lax.scan(step, 0.0, jnp.ones(1))[0]

    ours = jax.jit(jax.grad(jax.grad(weighted), 1))(1.0, 0.9)
    close(ours, (smoothed(0.9 + 1e-6) - smoothed(0.9 - 1e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)], ids=["both", "series", "models"])
def test_vmap(axes):
    members = [long_series(seed, T=777) for seed in range(3)]
    members[1][1][5] = np.nan
    stacks = jax.tree.map(lambda *a: np.stack(a), *members)
    given = [
        stack if axis == 0 else one
        for stack, one, axis in zip(stacks, members[0], axes, strict=True)
    ]
    close(*(jax.vmap(with_gradient(f), axes)(*given) for f in (kf.log_likelihood, plain)), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("models", [1, 2])
def test_gradient_of_nested_vmaps(models):
    stack = jax.tree.map(lambda *a: np.stack(a), *(random_model(s)[0] for s in range(models)))
    series = np.stack([random_model(s)[1] for s in range(3)])

    def total(f):
        table = jax.vmap(jax.vmap(f, (None, 0)), (0, None))
        return with_gradient(lambda *a: jnp.sin(table(*a)).sum())(stack, series)

    close(total(kf.log_likelihood), total(plain))


@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_accelerators_choice_takes_every_model(kernels, monkeypatch):
    """It tries the parallel scan, and falls back where exact measurements defeat that."""
    monkeypatch.setattr(tuning, "should_run_in_parallel", lambda *_: True)
    monkeypatch.setattr(tuning, "should_fuse", lambda *_: kernels)
    jax.clear_caches()
    model, z = random_model(3, w=1, T=2, gaps=0)
    ours, theirs = with_gradient(kf.log_likelihood), with_gradient(plain)
    for model in model, model.replace(U=0 * model.U):  # noqa: B020
        with kf.tuned_for("gpu"):
            close(ours(model, z), theirs(model, z))
    jax.clear_caches()


def test_a_large_batch_with_the_same_gaps_or_its_own():
    model, _ = random_model(0, n=2, m=2)
    z = np.random.default_rng(0).normal(size=(301, 12, 2))
    z[:, 3, 1] = np.nan
    alone = jax.jit(jax.value_and_grad(kf.log_likelihood))
    together = jax.jit(jax.vmap(alone, (None, 0)))
    for odd in z[300, 0, 0], np.nan:
        z[300, 0, 0] = odd
        for i in 0, 300:
            close(jax.tree.map(lambda a, i=i: a[i], together(model, z)), alone(model, z[i]))


def panel():
    """One state is never measured, and some steps have one entry or none."""
    rng = np.random.default_rng(0)
    H, z = rng.normal(size=(24, 3)) * [1, 1, 0], rng.normal(size=(9, 24))
    z[rng.random(z.shape) < 0.2], z[2], z[5, 1:] = np.nan, np.nan, np.nan
    return 0.5 * rng.normal(size=(3, 3)), H, rng.uniform(0.5, 2, 24), z


@pytest.mark.slow
@pytest.mark.parametrize("function", [kf.kalman_filter, kf.kalman_smoother])
def test_the_moments_of_a_wide_panel_match_the_plain_recursion(function):
    A, H, r, z = panel()
    z[0, 1:] = np.nan

    def moments(R):
        return function(kf.StateSpaceModel(A=A, H=H, Q=np.eye(3), R=R, P0="diffuse"), z)

    assert "geqrf" in jax.jit(moments).lower(kf.Diagonal(r)).as_text()
    for noise in r, r * (np.arange(24) != 7):
        ours, theirs = moments(kf.Diagonal(noise)), moments(np.diag(noise))
        for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-9)


@pytest.mark.slow
def test_a_batch_of_wide_panels():
    A, H, r, z = panel()

    def moments(H, z):
        model = kf.StateSpaceModel(A=A, H=H, Q=np.eye(3), R=kf.Diagonal(r), P0=np.eye(3))
        return kf.kalman_filter(model, z), kf.kalman_smoother(model, z)

    both = jax.jit(jax.vmap(moments, (None, 0)))(H, np.stack([z, z[::-1]]))
    close(jax.tree.map(lambda a: a[1], both), moments(H, z[::-1]))


def test_the_gradient_of_a_wide_panel_matches_the_plain_recursion():
    A, H, r, z = panel()

    def likelihood(declare):
        def value(A, H, r, z):
            model = kf.StateSpaceModel(A=A, H=H, Q=np.eye(3), R=declare(r), P0="diffuse")
            return kf.log_likelihood(model, z)

        return value

    ours, theirs = (
        jax.jit(jax.value_and_grad(likelihood(declare), (0, 1, 2, 3)))
        for declare in (kf.Diagonal, jnp.diag)
    )
    assert "geqrf" in ours.lower(A, H, r, z).as_text()
    for noise in r, r * (np.arange(24) != 7):
        close(ours(A, H, noise, z), theirs(A, H, noise, z))
    close(ours(*map(np.float32, (A, H, r, z))), theirs(A, H, r, z), 2e-3)


def test_smoothed_moments_through_padded_blocks_match_the_plain_recursion():
    z = np.random.default_rng(0).normal(size=3001)
    z[[700, 2990]] = np.nan
    model = kf.StateSpaceModel(A=np.tri(2).T, H=np.eye(1, 2), Q=np.eye(2), R=1.0, P0="diffuse")

    def moments(z):
        found = kf.kalman_smoother(model, z)
        return found.mean, found.cov, found.log_likelihood

    close(moments(z), jax.jit(lambda z: jax.jvp(moments, (z,), (z,))[0])(z))


def test_many_states_in_float32_with_a_singular_noise():
    rng = np.random.default_rng(0)
    A, W = 0.9 * np.linalg.qr(rng.normal(size=(19, 19)))[0], rng.normal(size=(19, 2))
    model = kf.StateSpaceModel(A=A, W=W, Q=np.eye(2), H=W.T, R=np.eye(2), P0=np.zeros((19, 19)))
    given = model, rng.normal(size=(30, 2))
    narrow, wide = kf.kalman_filter(*jax.tree.map(np.float32, given)), kf.kalman_filter(*given)
    assert narrow.cov.dtype == np.float32
    close((narrow.mean, narrow.cov), (wide.mean, wide.cov), 2e-4)


def test_a_large_result_is_blanked_for_the_member_that_failed_alone():
    def covariances(q):
        model = kf.StateSpaceModel(
            A=np.eye(9) / 2, H=np.eye(1, 9), Q=q * np.eye(9), R=1, P0=np.eye(9)
        )
        return kf.kalman_filter(model, np.zeros(3301)).cov

    q = jnp.array([1.0, -1.0])
    good, bad = jax.jit(jax.vmap(covariances))(q)
    assert np.isnan(bad).all()
    close(good[-1, -1, -1], 4 / 3)
    slopes = jax.jit(jax.vmap(jax.grad(lambda q: covariances(q)[-1, -1, -1])))(q)
    close(slopes, np.array([4 / 3, 0]))
