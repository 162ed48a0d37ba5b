"""What must not change an answer: units, origin, basis, method and precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close, random_model

import jaxkf as kf


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("prior", ["proper", "stationary", "diffuse"])
def test_units_origin_and_basis(prior, seed):
    """The state becomes B x + b, and the measurement s z + o."""
    model, z = random_model(seed, T=12)
    model, rng = (
        model if prior == "proper" else model.replace(P0=prior),
        np.random.default_rng(seed),
    )
    units, s = 10.0 ** rng.integers(-8, 9, (3, 1)), 10.0 ** rng.integers(-8, 9, 2)
    turn = rng.normal(size=(3, 3)) + 2 * np.eye(3)
    B, back = units * turn, np.linalg.inv(turn) / units.T
    b, o = B @ rng.normal(size=3) * 1e3, s * 1e3
    A, H = B @ model.A @ back, s[:, None] * model.H @ back
    moved = model.replace(
        A=A,
        W=B @ model.W,
        H=H,
        U=s[:, None] * model.U,
        state_offset=B @ model.state_offset + b - A @ b,
        measurement_offset=s * model.measurement_offset + o - H @ b,
        x0=B @ model.x0 + b,
        P0=B @ model.P0 @ B.T if prior == "proper" else prior,
    )
    plain, found = kf.kalman_smoother(model, z), kf.kalman_smoother(moved, s * z + o)
    shift = (prior == "diffuse") * np.linalg.slogdet(B)[1] - (np.isfinite(z) * np.log(s)).sum()
    close(found.log_likelihood - shift, plain.log_likelihood)
    close(((found.mean - b) @ back.T, back @ found.cov @ back.T), (plain.mean, plain.cov), 1e-7)


@jax.jit
def online(model, z):
    def step(state, z):
        state = kf.update(model, kf.predict(model, state), z)
        return state, (state.mean, state.cov)

    last, moments = jax.lax.scan(step, kf.initial_state(model), z)
    return *moments, last.log_likelihood


@pytest.mark.parametrize("seed", range(5))
def test_sequential_parallel_and_online(seed):
    model, z = random_model(seed, T=333, gaps=0.02 * seed)
    one, other = (kf.kalman_filter(model, z, method=m) for m in ("sequential", "parallel"))
    close(one, other, 1e-10)
    close(online(model, z), (one.mean, one.cov, one.log_likelihood), 1e-10)


@pytest.mark.parametrize("gaps, prior", [(0, "diffuse"), (0.05, np.eye(3))])
@pytest.mark.slow
def test_float32_against_float64_over_100000_steps(gaps, prior):
    model, z = jax.tree.map(np.float32, random_model(7, T=100_000, gaps=gaps))
    model = model.replace(P0=prior if isinstance(prior, str) else np.float32(prior))

    @jax.jit
    def everything(model, z):
        value, gradient = jax.value_and_grad(kf.log_likelihood)(model, z)
        return (
            value,
            (gradient.A, gradient.Q, gradient.R),
            kf.kalman_smoother(model, z),
            online(model, z)[2],
        )

    narrow, wide = (
        everything(*jax.tree.map(dtype, (model, z))) for dtype in (jnp.float32, jnp.float64)
    )
    assert narrow[0].dtype == narrow[2].cov.dtype == np.float32
    close((narrow[0], narrow[3]), (wide[0], wide[0]), 2e-6)
    for a, b in zip(*(jax.tree.leaves(found[1:3]) for found in (narrow, wide)), strict=True):
        assert np.abs(a - b).max() <= 1e-4 * np.abs(b).max()


def test_a_long_gradient_needs_no_covariance_history():
    """The history would take 2.6 GB."""
    model, _ = random_model(0, n=97, m=1, w=97)
    program = (
        jax.jit(jax.value_and_grad(kf.log_likelihood)).lower(model, np.zeros(35_000)).compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < 3e8
