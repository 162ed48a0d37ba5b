"""The backward pass, which is both the smoother and the gradient (de Jong; Durbin and Koopman).

r[t] and N[t] are the gradient and the negative Hessian, with respect to the predicted mean of
step t + 1, of the log-likelihood of the later measurements. No covariance is inverted, so the
pass is right at singular Q, R and P0.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxkf.core.linalg import Matrix, mm, tr
from jaxkf.kalman import blocks
from jaxkf.kalman.forward import Factors, covariance_inputs, repeated
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of, recur
from jaxkf.kalman.start import Moments
from jaxkf.kalman.step import Covariance


def curvatures(
    N: Covariance, H: Matrix, factors: Factors, method: str
) -> tuple[Covariance, Matrix]:
    """N ← F'N F + H'C⁻¹H over a block: N before the block, and at each of its steps."""
    VH, parallel = mm(factors.V, H), method != "sequential"
    first, each = recur(
        factors.F, mm(tr(VH), VH), N.cov, parallel=parallel, reverse=True, both=True
    )
    return Covariance(first), each


def scores(r: Matrix, H: Matrix, factors: Factors, e: Matrix, method: str) -> tuple[Matrix, Matrix]:
    """r ← F'r + H'C⁻¹ν over a block: r before the block, and at each of its steps."""
    drive = mm(tr(H), mm(tr(factors.V), e))
    return recur(factors.F, drive, r, parallel=method != "sequential", reverse=True)


def backward(
    covariance_half: Callable[[Covariance, Any], tuple[Covariance, Any]],
    mean_half: Callable[[Matrix, Any, Any], tuple[Matrix, Any]],
    steps: Steps,
    start: Moments,
    history: Any,
    reused: Bool[Array, " blocks"],
    T: int,
) -> blocks.Sweep:
    """Sweep back over the blocks of T steps, each given as (steps, history), and merge them."""
    n, columns = start.x.shape[:2]
    N = jnp.zeros((n, n, lanes_of(start.P, covariance_inputs(steps))), steps.y.dtype)
    r = jnp.zeros((n, columns, lanes_of(start, steps)), steps.y.dtype)
    # A block has the gains of the next one if the next one used them again.
    repeats = None if repeated(steps) is None else jnp.roll(reused, -1)
    return blocks.sweep(
        covariance_half, mean_half, Covariance(N), r, (steps, history), repeats, True, T
    )
