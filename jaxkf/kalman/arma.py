"""ARIMA models of series with no gaps, by a recursion on three vectors in place of the filter.

From a stationary start, the predicted covariance falls by a matrix of rank one at each step,
L L' / C. The Chandrasekhar recursion carries L in place of that covariance (Mélard, 1984):

    ν = y − x₀        x ← A x + G ν / C
    α = L₀ / C        C ← C − α L₀        G ← G − α A L        L ← A L − α G

Here y is the differenced series and G is A P H'. The model of y is in Harvey's form: H picks the
first state, and A shifts the others up and adds φ times the first. Unlike the filter, this
recursion never recovers from an error in its start. So it reports a failure near a unit root of the
AR part, and its caller then runs the filter.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkf.core import tuning
from jaxkf.core.fast_primal import fast_primal
from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, nan_unless
from jaxkf.kalman.filter import States
from jaxkf.kalman.forecast import Forecast
from jaxkf.kalman.matrices import plain_arrays
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.recurrences import lanes_of, widen

# The largest factor by which the stationary start may magnify a rounding error.
_MAGNIFICATION = 1e6
# The least standard deviation of the noise, in rounding errors of the data.
_LEAST_NOISE = 1e6


class _Arma(NamedTuple):
    """A stationary ARMA process with its series, which is 0 where it was not observed."""

    phi: Float[Array, " p"]
    column: Float[Array, " r"]
    """The stationary covariance of each state with the first."""
    y: Float[Array, " T"]
    observed: Float[Array, " T"]

    def in_one_lane(self) -> tuple[Array, Array, Array, Array]:
        return jax.tree.map(lambda a: a[:, None], tuple(self))


@dataclasses.dataclass(frozen=True)
class Chandrasekhar:
    """Runs a model that `kf.models.sarima` has built, with any measurement offset, in float64.

    Each method takes a series (T, 1) that has missing rows only at its end.
    """

    p: int
    """The longest lag of the AR part."""
    k: int
    """The last states, which hold the past measurements that the differences need."""

    def evaluate(self, model: StateSpaceModel, z: Array) -> tuple[Float[Array, ""], Status]:
        """The log-likelihood."""
        arma, _, ok = self._of_differences(plain_arrays(model), z)
        value = _log_likelihood(arma)
        return _judged(value, ok & jnp.isfinite(value))

    def residuals(self, model: StateSpaceModel, z: Array) -> tuple[Float[Array, "T 1"], Status]:
        """Each innovation over its standard deviation; NaN where it is missing or diffuse."""
        arma, _, ok = self._of_differences(plain_arrays(model), z)
        _, nu, C = _recursion(*arma.in_one_lane())
        residuals = jnp.where(arma.observed[:, None] > 0, nu / jnp.sqrt(C), jnp.nan)
        return _judged(jnp.pad(residuals, [(self.k, 0), (0, 0)], constant_values=jnp.nan), ok)

    def forecast(self, model: StateSpaceModel, z: Array, end: Any, steps: int) -> Forecast:
        """The forecast from row `end` on, which must be the first missing one. None means T."""
        model, end = plain_arrays(model), len(z) if end is None else end.astype(int)
        arma, past, ok = self._of_differences(model, z)
        last, _, _ = _recursion(*arma.in_one_lane(), stop_at_end=True)
        k, r, H, phi = self.k, len(arma.column), model.H[0], model.A[: len(arma.column), 0]
        x, g, L = (v[:r, 0] - jnp.append(0, phi[:-1]) * v[0, 0] for v in last)
        x = jnp.append(x, lax.dynamic_slice(past, [end - k], [k])[::-1])
        P = jnp.pad(_covariance(model.Q[:r, :r], g, L), (0, k))

        def times_A(X: Array) -> Array:
            ahead = jnp.pad(X[1:r], [(0, 1), (0, 0)]) + phi[:, None] * X[0]
            return jnp.vstack([ahead, (H[:, None] * X).sum(0), X[r:-1]]) if k else ahead

        def step(state: tuple[Array, Array], _: None) -> tuple[Any, Any]:
            x, P = state
            x_next = times_A(x[:, None])[:, 0] + _or_zero(model.state_offset)
            # Rounding can leave a variance that should be zero just below it.
            shown = jnp.where(np.eye(len(P), dtype=bool), jnp.maximum(P, 0), P)
            measured = (H * x).sum(), (H[:, None] * P * H).sum()
            return (x_next, times_A(times_A(P).T) + model.Q), (*measured, States(x, shown))

        mean, variance, states = lax.scan(step, (x, P), length=steps)[1]
        mean += lax.dynamic_slice(_offsets(model, len(z) + steps), [end], [steps])
        ok &= (arma.observed.sum() + k == end) & jnp.isfinite(mean + variance).all()
        (mean, variance, states), status = _judged((mean, variance, states), ok)
        return Forecast(mean[:, None], variance[:, None, None], states, status)

    def _of_differences(self, model: Any, z: Array) -> tuple[_Arma, Array, Bool[Array, ""]]:
        """The ARMA process, what the last k states hold, and whether the recursion is accurate."""
        k, r, T = self.k, len(model.A) - self.k, len(z)
        variance, phi, observed = model.Q[0, 0], model.A[: self.p, 0], jnp.isfinite(z[:, 0])
        column, magnification = _first_column(phi, model.Q[0, :r] / variance)
        y = past = jnp.where(observed, z[:, 0] - _offsets(model, T), 0)
        if k:
            past += _or_zero(model.state_offset).sum()
            lagged = past[np.arange(k, T)[:, None] - np.arange(1, k + 1)]
            y = jnp.where(observed[k:], y[k:] - (lagged * model.H[0, r:]).sum(1), 0)
        rounding = eps(z) * jnp.where(observed, jnp.abs(z[:, 0]), 0).max()
        ok = (magnification > 0) & (magnification < _MAGNIFICATION) & observed[k]
        ok &= (variance > (_LEAST_NOISE * rounding) ** 2) & jnp.isfinite(y).all()
        ok &= ~jnp.isinf(z).any()
        return _Arma(phi, variance * column, y, observed[k:].astype(z.dtype)), past, ok


def _or_zero(offset: Any) -> Any:
    return np.zeros(1) if offset is None else offset


def _offsets(model: Any, rows: int) -> Float[Array, " rows"]:
    """The measurement offset of each of the first rows."""
    return jnp.broadcast_to(_or_zero(model.measurement_offset).ravel()[:rows], rows)


def _judged(results: Any, ok: Array) -> tuple[Any, Status]:
    return nan_unless(ok, results), failure(Cause.PRECISION, ~ok, "z")


def _covariance(Q: Array, g: Array, L: Array) -> Array:
    """The predicted covariance P, from its first column g and the recursion's L.

    With S for the shift in A, the filter's step gives P − S P S' = Q + (L L' − S g g' S') / C.
    So P sums the right side along its diagonals.
    """
    shifted = jnp.append(g[1:], 0)
    P = Q + (jnp.outer(L, L) - jnp.outer(shifted, shifted)) / g[0]
    for shift in (2**i for i in range((len(P) - 1).bit_length())):
        P += jnp.pad(P[shift:, shift:], (0, shift))
    return P


def _toeplitz(first: Array, rows: int, columns: int) -> Array:
    """The lower triangular matrix whose entry (i, j) is first[i − j]."""
    lag = np.arange(rows)[:, None] - np.arange(columns)
    return jnp.append(first, 0)[np.where((lag >= 0) & (lag < len(first)), lag, len(first))]


def _first_column(phi: Array, theta: Array) -> tuple[Array, Array]:
    """The stationary covariance of each state with the first, for noise of variance 1.

    The second result is about the factor by which finding it magnifies rounding errors.
    """
    p, r, ar = len(phi), len(theta), jnp.append(1, -phi)
    psi = theta
    if p:
        psi = jax.scipy.linalg.solve_triangular(_toeplitz(ar, r, r), theta, lower=True)
    from_noise = (_toeplitz(psi, r, r) * theta[:, None]).sum(0)
    if not p:
        return from_noise, jnp.ones_like(theta[0])
    # The autocovariances satisfy γ[k] − Σ φ[j] γ[|k − j|] = from_noise[k], for k up to p.
    lags, padded = np.arange(p + 1), jnp.pad(ar, (0, p))
    equations = _toeplitz(ar, p + 1, p + 1) + padded[lags[:, None] + lags] * (lags > 0)
    sides = jnp.stack([jnp.append(from_noise, 0)[: p + 1], jnp.eye(1, p + 1)[0]], 1)
    gamma, of_ar_alone = jnp.linalg.solve(equations, sides).T
    from_past = (_toeplitz(gamma[1:], p, r) * phi[:, None]).sum(0)
    return from_noise + from_past, of_ar_alone[0] * (theta**2).sum()


@jax.custom_jvp
def _log_likelihood(arma: _Arma) -> Array:
    return _with_gradient(*arma.in_one_lane())[0][0]


@_log_likelihood.defjvp
def _log_likelihood_jvp(primals: Any, tangents: Any) -> tuple[Array, Any]:
    """The gradient is taken inside the fast path, where the batch of a `vmap` is in the lanes."""
    value, gradients = _with_gradient(*primals[0].in_one_lane())
    pairs = zip(gradients, tangents[0], strict=False)
    return value[0], sum((gradient[:, 0] * tangent).sum() for gradient, tangent in pairs)


@fast_primal
def _with_gradient(*arrays: Array, fast: bool) -> tuple[Array, Any]:
    """The log-likelihood and its gradients for φ, the column and y. Each array is (rows, lanes)."""
    *moving, observed = widen(arrays, lanes_of(arrays))

    def log_likelihood(phi: Array, column: Array, y: Array) -> Array:
        _, nu, C = _recursion(phi, column, y, observed)
        return -0.5 * (observed * (LOG_2PI + jnp.log(C) + nu**2 / C)).sum(0)

    value, pull_back = jax.vjp(log_likelihood, *moving)
    return value, pull_back(jnp.ones_like(value))


def _recursion(
    phi: Array, column: Array, y: Array, observed: Array, *, stop_at_end: bool = False
) -> tuple[Any, Array, Array]:
    """The last x, G and L, and each ν and C. Each array is (rows, lanes).

    A vector is carried as [its first entry; A times it], so that G is led by C.
    """
    ar = jnp.pad(phi, [(1, len(column) - len(phi)), (0, 0)])

    def extended(v: Array) -> Array:
        shifted = jnp.pad(v, [(0, 1), (0, 0)])
        return shifted + ar * v[0] if len(phi) else shifted

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry: tuple[Array, Array, Array], row: tuple[Array, Array]) -> tuple[Any, Array]:
        (x, G, L), (y, observed) = carry, row
        nu, C = y - x[0], G[0]
        alpha = L[0] / C
        new = extended((x + nu / C * G)[1:]), G - alpha * L, extended((L - alpha * G)[1:])
        if stop_at_end:
            new = jax.tree.map(lambda new, old: jnp.where(observed > 0, new, old), new, carry)
        return new, jnp.stack([nu, C])

    G = extended(column)
    start = jnp.zeros_like(G), G, extended(G[1:])
    last, terms = lax.scan(step, start, (y, observed), unroll=tuning.unrolled_steps())
    return last, terms[:, 0], terms[:, 1]
