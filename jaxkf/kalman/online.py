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
    failure,
    first_failure,
    nan_unless,
    raise_failure,
)
from jaxkf.core.transforms import select
from jaxkf.kalman import diffuse, step
from jaxkf.kalman.filter import measured
from jaxkf.kalman.health import Health, diagnose, log_determinant, rounding, worst
from jaxkf.kalman.model import (
    MEASUREMENT,
    TRANSITION,
    StateSpaceModel,
    as_field,
    prior_of,
    sizes,
)
from jaxkf.kalman.online_state import Carried, OnlineState, pack, unpack
from jaxkf.kalman.problem import as_measurements, checked_measurements, scales
from jaxkf.kalman.start import (
    Moments,
    advance,
    first_row,
    in_last_column,
    make_diffuse,
    proper_prior,
)
from jaxkf.kalman.system import Affine, measurement_of, needs_roots, transition_of


class Innovation(Gaussian):
    """A measurement less its prediction, `mean` (m,), and the covariance of that, `cov` (m, m)."""

    mahalanobis: Float[Array, ""]
    """The distance √(ν' C⁻¹ ν) over the measured entries. Its square is χ² distributed."""
    status: Status


def initial_state(model: StateSpaceModel, *, throw: bool = True) -> OnlineState:
    """The model's prior, as a state for `predict` and `update`.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=2, H=1, Q=1, R=1, P0=1, x0=1)
    >>> state = kf.initial_state(model)
    >>> kf.update(model, kf.predict(model, state), 3.0).mean.round(4)
    array([2.8333])
    """
    return _unless_failed(_initial_state(model), throw)


def predict(
    model: StateSpaceModel, state: OnlineState, *, throw: bool = True, **arrays: Any
) -> OnlineState:
    """Move the state on by one step.

    `A=`, `W=`, `Q=` and `state_offset=` replace the model's for this call. Of a time-varying
    array it takes the row of the step that it moves to.
    """
    return _unless_failed(_predict(model, state, _overrides(arrays, TRANSITION)), throw)


def update(
    model: StateSpaceModel, state: OnlineState, z: Any, *, throw: bool = True, **arrays: Any
) -> OnlineState:
    """Take in a measurement, (m,), with NaN for a missing entry.

    `H=`, `U=`, `R=` and `measurement_offset=` replace the model's for this call, so sensors may
    differ in size. Several updates may follow one prediction.
    """
    z, resolution = as_measurements(z)
    state = _update(model, state, z, _overrides(arrays, MEASUREMENT), resolution=resolution)
    return _unless_failed(state, throw)


def innovation(
    model: StateSpaceModel, state: OnlineState, z: Any, *, throw: bool = True, **arrays: Any
) -> Innovation:
    """How far a measurement is from its prediction, to judge before calling `update` with it.

    The arguments are those of `update`. What a diffuse state could explain adds no distance.
    """
    z, resolution = as_measurements(z)
    found = _innovation(model, state, z, _overrides(arrays, MEASUREMENT), resolution=resolution)
    raise_failure(found.status, throw)
    return found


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
    n, roots = sizes(model).n, needs_roots(model.A)
    transition, transition_status = transition_of(model, roots)
    measurement, measurement_status = measurement_of(model, roots)
    (x, P), prior_status = proper_prior(model, first_row(transition))
    scale, prior = scales(model, transition, measurement)[0], prior_of(model)
    mask = prior.masks(n)[0]
    x = make_diffuse(Moments(x, P), mask, scale).x
    zeros = lambda *shape: jnp.zeros((*shape, 1), x.dtype)  # noqa: E731
    status = first_failure(transition_status, measurement_status, prior_status)
    scale = zeros(n, 1) if scale is None else scale
    sums = zeros(n, 1), zeros(1, 1), zeros(1, 1)
    information = zeros(x.shape[1], x.shape[1] - 1)
    return pack(
        Carried(Moments(x, P), information, scale, *sums, status, jnp.int32(-1), mask, prior.at)
    )


def _map_at(
    model: StateSpaceModel, arrays: dict[str, Any], names: tuple[str, ...], carried: Carried
) -> tuple[Affine, Status]:
    """The transition or the measurement of the carried step."""
    model = model.replace(**arrays)
    n, _, rows = sizes(model)
    if n != len(carried.scale):
        raise ValueError(f"state has {len(carried.scale)} entries, and the model {n} states.")
    timed = [name for name in names if name in rows]
    row = lambda a: lax.dynamic_index_in_dim(a, carried.step, keepdims=False)  # noqa: E731
    model = model.replace(**{name: jax.tree.map(row, getattr(model, name)) for name in timed})
    found, status = (transition_of if names == TRANSITION else measurement_of)(
        model, needs_roots(model.A)
    )
    beyond = carried.step >= rows[timed[0]] if timed else jnp.array(False)
    return found, first_failure(failure(Cause.OUT_OF_RANGE, beyond), status)


def _as_first(moments: Moments, carried: Carried) -> Moments:
    """Make a proper distribution that of the first step, where the diffuse states begin."""
    return make_diffuse(moments._replace(x=moments.x[:, -1:]), carried.diffuse, carried.scale)


def _failed_here(carried: Carried, *statuses: Status) -> Status:
    here = first_failure(*statuses)
    return first_failure(carried.status, here.at(carried.step))


@compiled
def _predict(model: StateSpaceModel, state: OnlineState, arrays: dict[str, Any]) -> OnlineState:
    carried = unpack(state, model.A)
    carried = carried._replace(step=carried.step + 1)
    transition, status = _map_at(model, arrays, TRANSITION, carried)
    moved = advance(carried.moments, transition)
    first = _as_first(moved if carried.at == "before" else carried.moments, carried)
    x, P = moments = select(carried.step == 0, first, moved)
    overflow = failure(Cause.OVERFLOW, ~(jnp.isfinite(x).all() & jnp.isfinite(P.cov).all()))
    return pack(carried._replace(moments=moments, status=_failed_here(carried, status, overflow)))


def _measure(
    model: StateSpaceModel, state: OnlineState, z: Array, arrays: dict[str, Any], resolution: float
) -> tuple[Carried, Innovation]:
    before = unpack(state, z)
    x, P = select(before.step < 0, _as_first(before.moments, before), before.moments)
    before = before._replace(step=jnp.maximum(before.step, 0))
    (H, offset, R), status = _map_at(model, arrays, MEASUREMENT, before)
    if (z.shape or (1,)) != (len(H),):
        raise ValueError(
            f"z must have shape {(len(H),)}, one entry for each row of H; got {z.shape}."
        )
    z, observed, z_status = checked_measurements(z.reshape(-1, 1, 1))
    y = observed * (z - offset)
    updated = step.update(P, H, R, observed)
    miss = in_last_column(y, x.shape[1]) - mm(H, x)
    e = mm(updated.V, miss)
    information, misfit = diffuse.absorb(before.information, tr(e), before.step + 1)

    identity = eye(len(x), x)
    floor = worst(rounding(P, identity, identity - mm(updated.K, H))[None], observed[None])
    floor = jnp.maximum(floor, before.floor)
    health = Health(updated.pivots, floor, jnp.zeros_like(misfit))
    status = _failed_here(before, status, z_status, diagnose(health, e, H, z, observed, resolution))
    gain = before.lost - 0.5 * (misfit + log_determinant(updated.pivots, observed))
    total = before.total + gain
    after = before._replace(
        moments=Moments(x + mm(updated.K, miss), updated.P),
        information=information,
        floor=floor,
        total=total,
        lost=gain - (total - before.total),
        status=status,
    )

    C = symmetric(mm(H, P.cov, tr(H)) + R.cov)
    known = before.known()
    found = measured(H, x, -y, C, *known)
    if before.diffuse.any():
        misfit = diffuse.unexplained(before.information, tr(e), before.step + 1)
        unresolved = diffuse.unresolved(mm(H, x), C, known[0]) & (observed > 0)
        misfit = jnp.where(unresolved.any(), _determined_misfit(found, observed), misfit)
    distance = jnp.where(misfit > 0, jnp.sqrt(jnp.where(misfit > 0, misfit, 1)), 0).reshape(())
    shown = Innovation(
        jnp.where(observed.ravel() > 0, -found.mean, jnp.nan), found.cov, distance, status
    )
    return after, nan_unless(status.ok, shown)


def _determined_misfit(miss: Gaussian, observed: Matrix) -> Matrix:
    """ν' C⁻¹ ν over the measured entries whose variance is finite."""
    mean, cov = miss.mean[:, None, None], miss.cov[..., None]
    kept = (observed > 0) & jnp.isfinite(diagonal(cov))
    V = whiten(jnp.where(kept & tr(kept), cov, eye(len(cov), cov)))[0]
    return squares(tr(mm(V, jnp.where(kept, mean, 0))))


@compiled
def _update(*args: Any, resolution: float) -> OnlineState:
    return pack(_measure(*args, resolution=resolution)[0])


@compiled
def _innovation(*args: Any, resolution: float) -> Innovation:
    return _measure(*args, resolution=resolution)[1]
