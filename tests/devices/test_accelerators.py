"""The programs for a GPU or TPU: they must lower there, and give the same answers on a CPU."""

import re

import jax
import numpy as np
import pytest
from dense import close

import jaxkf as kf

rng = np.random.default_rng(0)
MODEL = kf.StateSpaceModel(
    A=np.array([[0.9, 0.1], [0, 0.8]]), H=np.eye(2), Q=np.eye(2), R=np.eye(2) + 0.2, P0=np.eye(2)
)
Z, X = rng.normal(size=(3, 400, 2)), rng.normal(size=(3000, 1, 3))
DEMOS, FRAMES = kf.datasets.simulated_reaches(count=2)


def em(cls, X, **extra):
    start = cls.init(X, 2, **extra)
    return lambda X: kf.em(start, X, features=extra.get("features"), tol=None, max_iter=2).model, X


def gmr():
    model = kf.TPGMM.init(X, 2)
    return jax.vmap(lambda b: kf.gmr(model.adapt(kf.Frames([np.eye(3)], b)), X[:50, 0, :1])), X


def reproduce():
    skill = kf.learn(DEMOS[:1], FRAMES[:1])
    return lambda frames: skill.reproduce(frames, via=kf.Via(0.5, [0.5, 0.5])), FRAMES[1]


WORK = {
    "gradient": lambda: (jax.vmap(lambda z: jax.value_and_grad(kf.log_likelihood)(MODEL, z)), Z),
    "smoother": lambda: (lambda z: kf.kalman_smoother(MODEL, z), Z[0]),
    "fit_each": lambda: (
        lambda z: kf.fit_each(kf.models.local_level(), z).log_likelihood,
        Z[..., :1].cumsum(1),
    ),
    "GMM": lambda: em(kf.GMM, X[:, 0]),
    "TPGMM": lambda: em(kf.TPGMM, X),
    "TPMFA": lambda: em(kf.TPMFA, X, n_factors=1),
    "TPMPPCA": lambda: em(kf.TPMPPCA, X, n_factors=1),
    "PGMM": lambda: em(kf.PGMM, X[:, 0, :2], features=X[:, 0, 2:]),
    "gmr": gmr,
    "reproduce": reproduce,
}


def exported(work, given, platforms=("cuda", "tpu")):
    """The program for CUDA and TPU, in float32."""
    with kf.tuned_for("gpu"), jax.enable_x64(False):
        flat = jax.jit(lambda given: jax.tree.leaves(work(given)))
        lowered = jax.export.export(flat, platforms=platforms)(jax.tree.map(np.float32, given))
    # Source locations hold the names of functions, such as this test's.
    return re.sub(r"#loc\d* = .*", "", lowered.mlir_module())


@pytest.mark.parametrize("name", WORK)
def test_exports_with_no_callback_or_kernel_and_at_full_precision(name):
    program = exported(*WORK[name]())
    assert "callback" not in program and "mosaic" not in program
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
    assert not [line for line in products if "HIGHEST, HIGHEST" not in line]


@pytest.mark.parametrize("steps, branches", [(150, []), (400, ["stablehlo.case"])])
def test_the_filters_loops_have_no_branch_or_solver(steps, branches):
    """A longer series runs in parallel, and one branch after that can fall back on the loop."""
    gradient = jax.value_and_grad(kf.log_likelihood)
    program = exported(lambda z: gradient(MODEL, z), Z[0, :steps], ["cuda"])
    assert "stablehlo.while" in program
    slow = re.findall(r"stablehlo\.(?:case|if|cholesky|triangular_solve)\b|solver.*", program)
    assert slow == branches


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gradient", "smoother", "TPMFA", "gmr"])
def test_the_accelerators_path_gives_the_same_answer(name):
    work, given = WORK[name]()
    work = jax.jit(work)
    with kf.tuned_for("cpu"):
        expected, usual = work(given), work.lower(given).as_text()
    with kf.tuned_for("gpu"):
        close(work(given), expected)
        assert work.lower(given).as_text() != usual
