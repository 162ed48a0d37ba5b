"""The fused kernels give the plain scan's answers: on a GPU, or else in Pallas's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import VARYING, close, random_model
from models import CV, CV_Z, NILE, UNIT

import jaxkf as kf
from jaxkf.core import devices
from jaxkf.core.kernel import kernel_scan
from jaxkf.core.linalg import mm, solve
from jaxkf.kalman.problem import Problem
from jaxkf.kalman.solvers.choose import fastest
from jaxkf.kalman.solvers.collapsed import Collapsed
from jaxkf.kalman.solvers.fused import Fused
from jaxkf.kalman.solvers.parallel import Parallel
from jaxkf.kalman.solvers.sequential import Sequential

ON_GPU = jax.default_backend() == "gpu"
USE = "always" if ON_GPU else "interpreted"
NAN, EYE = np.nan, np.eye(3)
slow = [] if ON_GPU else [pytest.mark.slow]


def stacked(*cases):
    """Pairs of a model and a series as one batch, which is compiled once."""
    zs = kf.pad_series([np.asarray(z, float) for _, z in cases])
    return jax.tree.map(lambda *a: np.stack(a).astype(float), *(model for model, _ in cases)), zs


def scalar_models():
    model, walk = UNIT.replace(x0=0), np.random.default_rng(0).normal(size=600).cumsum()
    walk[400:420] = NAN
    return stacked(
        (model.replace(A=2, x0=1), [3]),
        (model, [1, NAN, 2]),
        (model, [NAN] * 3),
        (model, walk),
        (NILE.replace(x0=0, P0=1e7), kf.datasets.nile()),
        (model.replace(P0=0.001, Q=1e-6 / 0.999), np.sin(np.arange(1, 2001))),
        (model.replace(Q=-0.1), [1, 2]),
        (model, [1, np.inf]),
    )


def constant_velocities():
    model = CV.replace(x0=[0, 0])
    return stacked(
        (model.replace(R=0, Q=np.diag([0, 1])), CV_Z),
        (model.replace(P0=np.zeros((2, 2)), Q=np.diag([0, 1])), CV_Z),
        (model.replace(x0=[1e8, 0]), CV_Z + 1e8),
    )


def diffuse_in_any_units():
    scaled = lambda s: NILE.replace(Q=NILE.Q * s**2, R=NILE.R * s**2)  # noqa: E731
    return stacked(*((scaled(s), s * kf.datasets.nile()) for s in (1, 1e-7, 1e3)))


def late_regressor():
    regressor = np.where(np.arange(60) < 40, 0, np.sin(np.arange(60)))
    H = np.column_stack([np.ones(60), regressor])[:, None]
    model = kf.StateSpaceModel(A=np.eye(2), H=H, Q=np.diag([1, 0]), R=1, P0="diffuse")
    return stacked((model, np.random.default_rng(0).normal(size=60).cumsum()))


def stationary():
    model = UNIT.replace(state_offset=1, P0="stationary")
    return stacked(*((model.replace(A=a), [0, 1]) for a in (0.5, 0.999999, 1)))


def varying_with_gaps():
    return stacked(*(random_model(seed, n=2, varying=VARYING) for seed in range(2)))


def answers(method, models, zs, verbs=()):
    def ask(model, z):
        gradient = jax.value_and_grad(kf.log_likelihood, (0, 1))(model, z, method=method)
        return gradient, [verb(model, z, method=method) for verb in verbs]

    return jax.jit(jax.vmap(ask))(models, zs)


@pytest.mark.parametrize(
    "cases",
    [scalar_models, varying_with_gaps]
    + [
        pytest.param(cases, marks=slow)
        for cases in (constant_velocities, diffuse_in_any_units, late_regressor, stationary)
    ],
)
def test_the_hard_cases_agree_with_the_plain_scan(cases):
    moments = ON_GPU or cases in (scalar_models, late_regressor)
    verbs = (kf.kalman_filter, kf.kalman_smoother) if moments else ()
    ours, plain = (answers(method, *cases(), verbs) for method in (Fused(USE), Sequential()))
    # The far origin takes eight digits from the gradient.
    tolerance = 1e-6 if cases is constant_velocities else 1e-8
    for member in range(len(cases()[1])):
        close(*jax.tree.map(lambda a, i=member: a[i], (ours, plain)), tolerance, size=1)


@pytest.mark.slow
def test_float32_is_right_or_fails():
    d = 2.0**-13
    H, R = [[1, 1, 1], [1, 1, 1 + d]], d**2 * np.eye(2)
    stiff = kf.StateSpaceModel(A=EYE, P0=EYE, Q=0 * EYE, H=H, R=R)
    zs = jnp.float32([[[0, 0]], [[4e6, 4e6]]])
    run = lambda z: kf.kalman_filter(jax.tree.map(jnp.float32, stiff), z, method=Fused(USE))  # noqa: E731
    result = jax.vmap(run)(zs)
    close(np.diag(result.cov[0, 0]), np.array([0.62501145, 0.62501145, 0.49998474]), 3e-3)
    assert result.status.cause.tolist() == [kf.Cause.OK, kf.Cause.PRECISION]


@pytest.mark.skipif(not ON_GPU, reason="the interpreter takes minutes to compile so large a step")
@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-8), (np.float32, 2e-3)])
def test_the_largest_model_on_many_lanes(dtype, tolerance):
    given = stacked(*(random_model(seed, n=8, m=9, T=20, w=8, u=12) for seed in range(131)))
    ours = answers("fused", *jax.tree.map(dtype, given))
    close(ours, answers(Sequential(), *given), tolerance)


@pytest.mark.parametrize("lanes, reverse", [(1, False), (5, True), (200, True), (256, False)])
def test_a_kernel_scan_agrees_with_numpy(lanes, reverse):
    rng = np.random.default_rng(lanes)
    shared, x, u = (rng.normal(size=s) for s in [(7, 2, 2, 1), (2, 1, 1), (2, 1, lanes)])

    def step(x, now):
        return mm(now[0], x) + now[1], (x, jnp.zeros_like(x))

    run = jax.jit(lambda *arrays: kernel_scan(step, x, arrays, reverse, use=USE))
    (last, (before, zeros)), expected = run(shared, u), x[:, 0] + 0 * u[:, 0]
    for t in range(7)[:: -1 if reverse else 1]:
        close(before[t, :, 0], expected)
        expected = shared[t, ..., 0] @ expected + u[:, 0]
    close(last[:, 0], expected)
    assert not zeros.any()


def test_the_written_out_solve_pivots():
    M, B = np.random.default_rng(0).normal(size=(2, 50, 4, 4))
    M[:, 0, 0], M[:, 1:3, 0] = 0, 3
    with kf.tuned_for("gpu"):
        close(jax.jit(solve)(M[..., None], B[..., None])[..., 0], np.linalg.solve(M, B))


@pytest.mark.slow
def test_the_parallel_scan_in_kernels():
    model, z = random_model(0, n=2, m=1, T=301)
    run = jax.jit(jax.value_and_grad(kf.log_likelihood), static_argnames="method")
    with kf.tuned_for("gpu"):
        ours = run(model, z, method=Parallel(kernels=USE))
    close(ours, run(model, z, method=Sequential()))


@pytest.mark.slow
def test_fit_each():
    zs, level = (
        np.stack([kf.datasets.nile()] * 2)[..., None] * [[[1]], [[2]]],
        kf.models.local_level(),
    )
    variances = kf.fit_each(level, zs, method=Fused(USE)).params["noise.variance"]
    close(variances, 15098.52 * np.array([1, 4]), 1e-6)


@pytest.mark.parametrize("dtype, lanes", [(np.float32, 300), (np.float64, 3)])
def test_it_lowers_to_two_kernels_for_cuda(dtype, lanes):
    gradient = jax.grad(lambda model, z: kf.log_likelihood(model, z, method="fused"))
    given = jax.tree.map(dtype, (CV, np.zeros((lanes, 1000))))
    with kf.tuned_for("gpu"):
        traced = jax.jit(jax.vmap(gradient, (None, 0))).trace(*given)
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("custom_call @mosaic_gpu") == 2


def test_a_large_model_is_refused():
    with pytest.raises(
        ValueError, match='at most 8 states and 9 measurements; got 9 and 2.*"auto"'
    ):
        kf.log_likelihood(*random_model(0, n=9), method="fused")


def test_what_auto_chooses_on_a_gpu(monkeypatch):
    def chosen(n, m, T, R=None):
        R = np.eye(m) if R is None else R
        model = kf.StateSpaceModel(A=np.eye(n), H=np.ones((m, n)), Q=np.eye(n), R=R, P0=np.eye(n))
        steps, start = jax.eval_shape(lambda *a: Problem.of(*a)[:2], model, np.zeros((T, m)))
        with kf.tuned_for("gpu"):
            return fastest("auto", steps, start)

    monkeypatch.setattr(devices, "PROVEN_GPUS", set())
    assert chosen(4, 2, 1000) == Parallel(Sequential())
    monkeypatch.setattr(devices, "kernels_are_proven", lambda: True)
    fused = Fused("unless exported")
    assert chosen(4, 2, 1000) == fused
    assert chosen(4, 2, 100_000) == Parallel(fused, "unless exported")
    assert chosen(32, 24, 1000) == Parallel(Sequential())
    assert chosen(32, 24, 100) == Sequential()
    assert chosen(2, 50, 100, kf.Diagonal(np.ones(50))) == Collapsed(fused, Sequential())
