"""Each solver answers each query as the plain scan does, and that as the dense Gaussian does."""

import dataclasses

import dense
import jax
import numpy as np
import pytest
from dense import close, random_model

import jaxkf as kf
from jaxkf.kalman.matrices import BlockDiagonal, DiagonalMatrix
from jaxkf.kalman.problem import Problem
from jaxkf.kalman.solvers.batched import InGroups, SharedCovariances
from jaxkf.kalman.solvers.choose import fastest
from jaxkf.kalman.solvers.collapsed import Collapsed
from jaxkf.kalman.solvers.interface import Solver
from jaxkf.kalman.solvers.parallel import Parallel
from jaxkf.kalman.solvers.sequential import Sequential
from jaxkf.kalman.solvers.steady import Steady
from jaxkf.kalman.solvers.trimmed import Trimmed

SOLVERS = [
    Steady(4, reuse=True),
    Steady(5, reuse=False),
    Trimmed(),
    Parallel(),
    Collapsed(Sequential(), Sequential()),
    InGroups(Sequential(), 2),
    SharedCovariances(Sequential(), otherwise=Sequential()),
]


def answers(method):
    """All that users can ask, for three series with the same gaps."""
    model, z = random_model(0, n=2, m=4, T=11, u=4)
    z[-2:] = np.nan
    prior = kf.Prior(model.P0, diffuse=[True, False])
    model = model.replace(U=None, R=kf.Diagonal(np.diag(model.R)), P0=prior)

    def ask(model, z):
        gradient = jax.grad(kf.log_likelihood, (0, 1))(model, z, method=method)
        verbs = kf.kalman_filter, kf.kalman_smoother
        return gradient, [verb(model, z, method=method) for verb in verbs]

    return jax.jit(jax.vmap(ask, (None, 0)))(model, z * np.array([1, 2, -3])[:, None, None])


@pytest.fixture(scope="module")
def reference():
    return answers(Sequential())


@pytest.mark.parametrize("solver", SOLVERS, ids=str)
def test_a_solver_agrees_with_the_plain_scan(solver, reference):
    close(answers(solver), reference)


def test_the_plain_scan_agrees_with_the_dense_gaussian():
    model, z = random_model(1, varying=dense.VARYING)
    expected = dense.log_likelihood(model, z, np.isfinite(z))
    close(kf.log_likelihood(model, z, method=Sequential()), expected)


def test_the_choice_follows_the_sizes_and_the_structure():
    def chosen(T, m, R):
        model = kf.StateSpaceModel(A=np.eye(2), H=np.ones((m, 2)), Q=np.eye(2), R=R, P0=np.eye(2))
        steps, start = jax.eval_shape(lambda *a: Problem.of(*a)[:2], model, np.zeros((T, m)))
        with kf.tuned_for("cpu"):
            return fastest("auto", steps, start)

    assert chosen(100, 30, np.eye(30)) == Sequential()
    assert chosen(640, 1, 1.0) == Steady(64, reuse=True)
    assert chosen(640, 1, np.ones((640, 1, 1))) == Steady(64, reuse=False)
    assert chosen(100, 30, kf.Diagonal(np.ones(30))) == Collapsed(Sequential(), Sequential())


def test_structure_reaches_the_solver_and_changes_no_answer():
    seen = []

    @dataclasses.dataclass(frozen=True)
    class Recording(Solver):
        def solve(self, query, steps, start):
            seen.append([(type(a), a.varies) for a in (steps.A, steps.Q.cov, steps.R.cov)])
            return Sequential().solve(query, steps, start)

    rng = np.random.default_rng(0)
    a, b, z = 0.4 * rng.normal(size=(2, 2)), rng.uniform(size=(7, 1, 1)), rng.normal(size=(7, 2))

    def value(a, b, structured):
        A, Q = (BlockDiagonal((x[..., None], b[..., None])) for x in (a, a @ a.T))
        A, Q = (A, Q) if structured else (A.dense()[..., 0], Q.dense()[..., 0])
        R = kf.Diagonal([1.0, 2.0])
        model = kf.StateSpaceModel(A=A, Q=Q, H=np.tri(2, 3, 1), R=R, P0=np.eye(3))
        return kf.log_likelihood(model, z, method=Recording() if structured else "auto")

    with_gradient = jax.jit(jax.value_and_grad(value, (0, 1)), static_argnums=2)
    close(with_gradient(a, b, True), with_gradient(a, b, False))
    assert seen[0] == [(BlockDiagonal, True), (BlockDiagonal, True), (DiagonalMatrix, False)]
