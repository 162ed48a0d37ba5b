"""The filter one call at a time, for measurements that arrive as you go."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.gaussian import Gaussian
from jaxkf.core.linalg import Matrix, diagonal, eye, mm, squares, symmetric, tr, whiten
from jaxkf.core.precision import compiled, transformed
from jaxkf.core.status import (
    Cause,
    NumericalError,
    Status,
    at_index,
    failure,
    first_failure,
    in_steps,
    nan_unless,
    raise_failure,
)
from jaxkf.core.transforms import select
from jaxkf.kalman import diffuse, step
from jaxkf.kalman.accuracy import Accuracy, diagnose, rounding_floor
from jaxkf.kalman.matrices import dense
from jaxkf.kalman.model import MEASUREMENT, TRANSITION, StateSpaceModel, as_field, prior_of, sizes
from jaxkf.kalman.online_state import OnlineInternals, OnlineState, pack, unpack
from jaxkf.kalman.prior import make_diffuse
from jaxkf.kalman.problem import System, as_measurements, checked_measurements
from jaxkf.kalman.step import Affine, Moments
from jaxkf.kalman.system import affine_of, needs_roots


class Innovation(Gaussian):
    """A measurement less its prediction, `mean` (m,), and the covariance of that, `cov` (m, m).

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=0, R=1, P0=3)
    >>> surprise = kf.innovation(model, kf.initial_state(model), 6.0)
    >>> surprise.mean, surprise.cov
    (array([6.]), array([[4.]]))
    """

    mahalanobis: Float[Array, ""]
    """The distance √(ν' C⁻¹ ν) over the measured entries. Its square is χ² distributed."""
    status: Status
    """Why the numbers are NaN, if they are."""


def initial_state(model: StateSpaceModel, *, throw: bool = True) -> OnlineState:
    """Start an online filter from a model's prior.

    Args:
        model: the model.
        throw: raise `NumericalError` on failure. Otherwise the state holds NaN and a status.

    Returns:
        The state before the first step, for `predict` and `update`.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=2, H=1, Q=1, R=1, P0=1, x0=1)
    >>> kf.initial_state(model).mean
    array([1.])
    """
    return _unless_failed(_initial_state(model), throw)


def predict(
    model: StateSpaceModel, state: OnlineState, *, throw: bool = True, **arrays: Any
) -> OnlineState:
    """Move the state of an online filter on by one step.

    Args:
        model: the model. Of a time-varying array, the row of the new step is used.
        state: from `initial_state`, `predict` or `update`.
        throw: raise `NumericalError` on failure. Otherwise the state holds NaN and a status.
        **arrays: `A`, `W`, `Q` or `state_offset`, to replace the model's for this call.

    Returns:
        The state at the next step, before its measurement.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=2, H=1, Q=1, R=1, P0=1, x0=1)
    >>> state = kf.predict(model, kf.initial_state(model))
    >>> state.mean, state.cov
    (array([2.]), array([[5.]]))
    """
    return _unless_failed(_predict(model, state, _overrides(arrays, TRANSITION)), throw)


def update(
    model: StateSpaceModel, state: OnlineState, z: Any, *, throw: bool = True, **arrays: Any
) -> OnlineState:
    """Correct the state of an online filter with a measurement.

    Several updates may follow one prediction.

    Args:
        model: the model.
        state: from `initial_state`, `predict` or `update`.
        z: (m,), or a number where m = 1. NaN marks a missing entry.
        throw: raise `NumericalError` on failure. Otherwise the state holds NaN and a status.
        **arrays: `H`, `U`, `R` or `measurement_offset`, to replace the model's for this call.
            So sensors may differ in size.

    Returns:
        The state at the same step, given the measurement.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=2, H=1, Q=1, R=1, P0=1, x0=1)
    >>> state = kf.predict(model, kf.initial_state(model))
    >>> kf.update(model, state, 3.0).mean.round(4)
    array([2.8333])
    """
    z, resolution = as_measurements(z)
    state = _update(model, state, z, _overrides(arrays, MEASUREMENT), resolution=resolution)
    return _unless_failed(state, throw)


def innovation(
    model: StateSpaceModel, state: OnlineState, z: Any, *, throw: bool = True, **arrays: Any
) -> Innovation:
    """See how far a measurement is from its prediction, to reject an outlier before `update`.

    Args:
        model: the model.
        state: from `initial_state`, `predict` or `update`.
        z: (m,), or a number where m = 1. NaN marks a missing entry.
        throw: raise `NumericalError` on failure. Otherwise the result holds NaN and a status.
        **arrays: as in `update`.

    Returns:
        The innovation, its covariance and its Mahalanobis distance. What a diffuse state could
        explain adds no distance.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=0, R=1, P0=3)
    >>> print(kf.innovation(model, kf.initial_state(model), 6.0).mahalanobis.round(6))
    3.0
    """
    z, resolution = as_measurements(z)
    result = _innovation(model, state, z, _overrides(arrays, MEASUREMENT), resolution=resolution)
    raise_failure(result.status, throw)
    return result


def _unless_failed(state: OnlineState, throw: bool) -> OnlineState:
    # Read on the host: `state.status` would launch a slice on the device.
    if throw and not transformed() and np.asarray(state._codes)[0]:
        raise NumericalError(state.status.message)
    return state


def _overrides(arrays: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    if not arrays.keys() <= {*names}:
        raise ValueError(f"This call can replace {', '.join(names)}; got {', '.join(arrays)}.")
    return {name: as_field(value, name) for name, value in arrays.items()}


@compiled
def _initial_state(model: StateSpaceModel) -> OnlineState:
    system = System.of(model, needs_roots(model.A))
    x = make_diffuse(system.prior, system.scales).x
    (n, columns, _), zeros = x.shape, lambda *shape: jnp.zeros((*shape, 1), x.dtype)
    sums = zeros(columns, columns - 1), zeros(n, 1), zeros(1, 1), zeros(1, 1)
    rest = system.status, jnp.int32(-1), prior_of(model).at
    return pack(OnlineInternals(Moments(x, system.prior.P), system.scales, *sums, *rest))


def _affine_at(
    model: StateSpaceModel, arrays: dict[str, Any], names: tuple[str, ...], now: OnlineInternals
) -> tuple[Affine, Status]:
    """The transition or the measurement of the current step."""
    model = model.replace(**arrays)
    n, _, rows = sizes(model)
    if n != len(now.floor):
        raise ValueError(f"state has {len(now.floor)} entries, and the model {n} states.")
    timed = [name for name in names if name in rows]
    row = lambda a: lax.dynamic_index_in_dim(a, now.step, keepdims=False)  # noqa: E731
    model = model.replace(**{name: jax.tree.map(row, getattr(model, name)) for name in timed})
    affine, status = affine_of(model, names, needs_roots(model.A))
    beyond = now.step >= rows[timed[0]] if timed else jnp.array(False)
    return dense(affine), first_failure(failure(Cause.OUT_OF_RANGE, beyond), status)


def _as_first(moments: Moments, now: OnlineInternals) -> Moments:
    """Make a proper distribution that of the first step, where the diffuse states begin."""
    return make_diffuse(moments._replace(x=moments.x[:, -1:]), now.scales)


def _failed_here(now: OnlineInternals, *statuses: Status) -> Status:
    return first_failure(now.status, in_steps(at_index(first_failure(*statuses), now.step)))


@compiled
def _predict(model: StateSpaceModel, state: OnlineState, arrays: dict[str, Any]) -> OnlineState:
    now = unpack(state, model.A)
    now = now._replace(step=now.step + 1)
    transition, status = _affine_at(model, arrays, TRANSITION, now)
    moved = step.predict(now.moments, transition)
    first = _as_first(moved if now.at == "before" else now.moments, now)
    x, P = moments = select(now.step == 0, first, moved)
    overflow = failure(Cause.OVERFLOW, ~(jnp.isfinite(x).all() & jnp.isfinite(P.cov).all()))
    return pack(now._replace(moments=moments, status=_failed_here(now, status, overflow)))


def _measure(
    model: StateSpaceModel, state: OnlineState, z: Array, arrays: dict[str, Any], resolution: float
) -> tuple[OnlineInternals, Innovation]:
    before = unpack(state, z)
    x, P = predicted = select(before.step < 0, _as_first(before.moments, before), before.moments)
    before = before._replace(step=jnp.maximum(before.step, 0))
    (H, d, R), status = _affine_at(model, arrays, MEASUREMENT, before)
    if (z.shape or (1,)) != (len(H),):
        raise ValueError(f"z must have shape {(len(H),)}, one for each row of H; got {z.shape}.")
    z, observed, z_status = checked_measurements(z.reshape(-1, 1, 1))
    moments, gain, e = step.update(predicted, Affine(H, d, R), z, observed)
    information, residuals = diffuse.absorb(before.information, tr(e), before.step + 1)

    identity = eye(len(x), x)
    floor = rounding_floor(P, identity, identity - mm(gain.K, H), observed)
    accuracy = Accuracy(gain.pivots, jnp.maximum(floor, before.floor), jnp.zeros_like(z))
    rounding_status = diagnose(accuracy, e, H, z, observed, resolution)
    status = _failed_here(before, status, z_status, rounding_status)
    term = before.carry + step.log_likelihood(gain.pivots, observed, residuals)
    total = before.total + term
    sums = information, accuracy.floor, total, term - (total - before.total)
    after = OnlineInternals(moments, before.scales, *sums, status, before.step, before.at)

    nu, C, posterior = step.innovation(x, H, z - d), symmetric(gain.C), before.posterior()[0]
    shown, squared = diffuse.marginal(nu, C, posterior, before.scales, H), squares(residuals)
    if before.scales.diffuse.any():
        squared = squares(diffuse.unexplained(before.information, tr(e), before.step + 1))
        unresolved = diffuse.unresolved(nu, C, posterior) & (observed > 0)
        squared = jnp.where(unresolved.any(), _determined_distance(shown, observed), squared)
    distance = jnp.where(squared > 0, jnp.sqrt(jnp.where(squared > 0, squared, 1)), 0).reshape(())
    mean = jnp.where(observed.ravel() > 0, shown.mean, jnp.nan)
    return after, nan_unless(status.ok, Innovation(mean, shown.cov, distance, status))


def _determined_distance(innovation: Gaussian, observed: Matrix) -> Matrix:
    """ν' C⁻¹ ν over the measured entries whose variance is finite."""
    nu, C = innovation.mean[:, None, None], innovation.cov[..., None]
    kept = (observed > 0) & jnp.isfinite(diagonal(C))
    V = whiten(jnp.where(kept & tr(kept), C, eye(len(C), C)))[0]
    return squares(tr(mm(V, jnp.where(kept, nu, 0))))


@compiled
def _update(*args: Any, resolution: float) -> OnlineState:
    return pack(_measure(*args, resolution=resolution)[0])


@compiled
def _innovation(*args: Any, resolution: float) -> Innovation:
    return _measure(*args, resolution=resolution)[1]
