"""The stationary distribution of a transition."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxkf.core.linalg import Matrix, mm, symmetric, tr


def _power_sum(A: Matrix, C: Matrix, both_sides: bool) -> tuple[Matrix, Matrix]:
    """The sum of Aᵏ C (A'ᵏ) by doubling, and the last power of A, which is 0 if A is stable."""
    # Beyond 1 / eps steps, a root cannot be told from 1.
    most = jnp.finfo(A.dtype).nmant + 2

    def double(state: tuple[Array, Matrix, Matrix]) -> tuple[Array, Matrix, Matrix]:
        k, X, power = state
        moved = mm(power, X, tr(power)) if both_sides else mm(power, X)
        return k + 1, X + moved, mm(power, power)

    start = jnp.int32(0), C, A
    return lax.while_loop(lambda s: (s[0] < most) & (s[2] != 0).any(), double, start)[1:]


def _solve(A: Matrix, C: Matrix, both_sides: bool) -> Matrix:
    """X = A X A' + C, or X = A X + C, differentiated implicitly."""
    return lax.custom_linear_solve(
        lambda X: X - (mm(A, X, tr(A)) if both_sides else mm(A, X)),
        C,
        solve=lambda _, C: _power_sum(A, C, both_sides)[0],
        transpose_solve=lambda _, C: _power_sum(tr(A), C, both_sides)[0],
    )


def stationary(A: Matrix, c: Matrix, Q: Matrix) -> tuple[Matrix, Matrix, Bool[Array, ""]]:
    """The stationary mean and covariance, and whether A is stable so that they exist."""
    stable = (_power_sum(*lax.stop_gradient((A, c)), both_sides=False)[1] == 0).all()
    A = jnp.where(stable, A, 0)
    return _solve(A, c, both_sides=False), symmetric(_solve(A, Q, both_sides=True)), stable
