"""The exact discrete form of a continuous-time model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import checks, tuning
from jaxkf.core.linalg import Matrix, diagonal, eye, mm, symmetric, tr
from jaxkf.core.precision import compiled
from jaxkf.core.status import (
    Cause,
    Status,
    failure,
    first_failure,
    in_steps,
    nan_unless,
    value_or_raise,
)
from jaxkf.core.transforms import any_member, map_chunks, select
from jaxkf.data.arrays import as_array, optional_array
from jaxkf.kalman.model import Diagonal, full_shape
from jaxkf.kalman.system import checked, checked_covariance

# With |F h| at most 1/4, this many terms of both series reach the rounding of float64.
_SHORT, _TERMS = 0.25, 14
_DOUBLINGS = 48
_ROUND = 6

_Doubled = tuple[Matrix, Matrix, Matrix]


def discretize(
    F: Any, L: Any, q: Any, dt: Any, *, throw: bool = True
) -> tuple[Float[Array, "*T n n"], Float[Array, "*T n n"]]:
    """Turn the continuous-time model dx/dt = F x + L w into the exact A and Q of its steps.

    Args:
        F: (n, n).
        L: (n, k), or None for the identity.
        q: the spectral density of the white noise w: (k, k), a `Diagonal`, or a scalar where k = 1.
        dt: one step, or (T,) steps for time-varying A and Q. dt[t] leads up to z[t].
        throw: raise `NumericalError` on failure; otherwise the result is NaN.

    Returns:
        A and Q, each (n, n) or (T, n, n).

    >>> import jaxkf as kf
    >>> A, Q = kf.discretize([[0, 1], [0, 0]], [[0], [1]], 3.0, dt=2.0)
    >>> A.tolist(), Q.round(9).tolist()
    ([[1.0, 2.0], [0.0, 1.0]], [[8.0, 6.0], [6.0, 6.0]])
    """
    q = q if isinstance(q, Diagonal) else as_array(q, "q")
    F, L, dt = as_array(F, "F"), optional_array(L, "L"), as_array(dt, "dt")
    return value_or_raise(_discretize(F, L, q, dt), throw)


@compiled
def _discretize(F: Array, L: Array | None, q: Any, dt: Array) -> tuple[tuple[Array, Array], Status]:
    n = full_shape(F, "F")[-1]
    k = n if L is None else full_shape(L, "L")[-1]
    for name, value, fits in (("F", F, (n, n)), ("L", L, (n, k)), ("q", q, (k, k))):
        if value is not None and full_shape(value, name) != fits:
            raise ValueError(f"{name} must have shape {fits}; got {full_shape(value, name)}.")
    if dt.ndim > 1:
        raise ValueError(f"dt must be one number or have shape (T,); got {dt.shape}.")
    F, F_status = checked(F, "F")
    L, L_status = (eye(n, F), first_failure()) if L is None else checked(L, "L")
    (q, _), q_status = checked_covariance(q, "q", False)
    dt, dt_status = checks.finite(dt, "dt", rows=True)
    C, lengths = mm(L, q.dense(), tr(L)), jnp.where(dt < 0, 0, dt).ravel()

    def some(lengths: Array) -> list[Array]:
        A, Q = _integrate(F, C, lengths)
        return [jnp.moveaxis(a, -1, 0) for a in (A, symmetric(Q))]

    stacks = map_chunks(some, lengths, tuning.rows_per_chunk(8 * n**2, F, least=16))
    A, Q = (a.reshape(*dt.shape, n, n) for a in stacks)
    overflow = failure(Cause.OVERFLOW, ~jnp.isfinite(A + Q).all((-2, -1)))
    negative = failure(Cause.NEGATIVE, dt < 0, "dt")
    status = in_steps(first_failure(F_status, L_status, q_status, dt_status, negative, overflow))
    return nan_unless(status.ok, (A, Q)), status


def _integrate(F: Matrix, C: Matrix, dt: Float[Array, " lanes"]) -> tuple[Matrix, Matrix]:
    """exp(F dt) and the integral of exp(F s) C exp(F s)': a series for a short step, then doubling.

    Van Loan's method takes exp(−F dt) too, which overflows for a state that decays quickly.
    """
    identity = eye(F.shape[0], F)
    length = lax.stop_gradient(jnp.abs(F).sum(1).max() * dt)
    halvings = jnp.ceil(jnp.log2(jnp.maximum(length / _SHORT, 1)))
    h = jnp.where(halvings > _DOUBLINGS, jnp.nan, jnp.ldexp(dt, -halvings.astype(jnp.int32)))

    def term(sums: tuple[Matrix, Matrix], k: Array) -> tuple[tuple[Matrix, Matrix], None]:
        FQ = mm(F, sums[1])
        return (h / k * (F + mm(F, sums[0])), h / k * (C + FQ + tr(FQ))), None

    zeros = jnp.zeros_like(F * h)
    (E, Q), _ = lax.scan(term, (zeros, zeros), jnp.arange(_TERMS, 0, -1, dtype=F.dtype))

    def double(k: Array, state: _Doubled) -> _Doubled:
        # e is the diagonal of A less 1, whose digits A would lose for a slow state.
        A, e, Q = state
        e = e * (2 + e) + ((1 - identity) * A * tr(A)).sum(1, keepdims=True)
        squared = jnp.where((identity > 0) & (jnp.abs(e) < 0.5), 1 + e, mm(A, A))
        return select(k < halvings, (squared, e, Q + mm(A, Q, tr(A))), state)

    def if_needed(k: Array, advance: Callable[[_Doubled], _Doubled], state: _Doubled) -> _Doubled:
        return lax.cond(any_member((k < halvings).any()), advance, lambda state: state, state)

    # In rounds, so that a derivative keeps little of the many doublings that are seldom needed.
    @jax.checkpoint
    def round_from(first: Array, state: _Doubled) -> _Doubled:
        step = lambda k, state: if_needed(first + k, partial(double, first + k), state)  # noqa: E731
        return lax.fori_loop(0, _ROUND, step, state)

    def onward(i: Array, state: _Doubled) -> _Doubled:
        return if_needed(i * _ROUND, partial(round_from, i * _ROUND), state)

    A, _, Q = lax.fori_loop(0, _DOUBLINGS // _ROUND, onward, (identity + E, diagonal(E), Q))
    return A, Q
