"""The minimal-intervention controller: follow a path closely only where it is certain."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core import checks
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.precision import compiled
from jaxkf.core.printing import Record
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure, together
from jaxkf.data.arrays import as_array, optional_array
from jaxkf.data.labels import entry_names, refuse_other_order
from jaxkf.kalman.filter import kalman_filter
from jaxkf.kalman.model import Diagonal, Prior, StateSpaceModel
from jaxkf.kalman.smoother import kalman_smoother
from jaxkf.mixture.full import Factored, variances_of
from jaxkf.motion.layout import Layout
from jaxkf.motion.skill import Path

# By default, the time that the controller takes to respond, as a share of the duration.
_RESPONSE = 0.02


class Tracking(Record):
    """What `track` returns: the best motion, and the feedback that corrects a disturbance.

    At step t, apply `acceleration[t] - gain[t] @ [x - position[t], v - velocity[t]]`.

    >>> import numpy as np, jaxkf as kf
    >>> path = kf.Gaussian(np.linspace(0, 1, 20)[:, None], np.full((20, 1, 1), 0.01))
    >>> motion = kf.track(path, dt=0.1)
    >>> motion.velocity[10].round(2), motion.gain.shape
    (array([0.53]), (20, 1, 2))
    """

    position: Float[Array, "steps columns"]
    """The planned position at each step, with the columns of the path's mean."""
    velocity: Float[Array, "steps n"]
    """The planned velocity, with the columns of the path's covariance."""
    acceleration: Float[Array, "steps n"]
    """The planned acceleration, which is held until the next step. The last is zero."""
    gain: Float[Array, "steps n 2*n"]
    """The feedback gain: the stiffness, and beside it the damping."""
    status: Status
    """Whether the motion could be computed and, if not, why."""


def track(
    path: Gaussian,
    *,
    dt: Any = None,
    start: Any = None,
    velocity: Any = None,
    control_cost: Any = None,
    throw: bool = True,
) -> Tracking:
    """Plan a motion that follows a path, closely where it is certain and loosely elsewhere.

    The motion minimizes Σ (x − μ)' Σ⁻¹ (x − μ) + r |u|² for a point mass whose acceleration is u.
    Each step is x ← x + v dt + u dt² / 2 and v ← v + u dt.

    Args:
        path: a `Path`, or any Gaussian with `mean` (steps, d) and `cov` (steps, d, d).
        dt: the time between steps; by default that of the path's `times`.
        start: the position at step 0; by default the path's own.
        velocity: the velocity at step 0; by default zero.
        control_cost: r, one number or one for each column of `cov`. By default it is such that,
            at the path's mean variance, the controller responds in a fiftieth of the duration.
        throw: raise `NumericalError` on failure; otherwise the result is NaN.

    Returns:
        A `Tracking`, with the motion and its feedback gains at each step.

    >>> import numpy as np, jaxkf as kf
    >>> path = kf.Gaussian(np.linspace(0, 1, 20)[:, None], np.full((20, 1, 1), 0.01))
    >>> kf.track(path, dt=0.1).position[-1].round(2)
    array([1.])
    """
    if not isinstance(path, Gaussian):
        raise ValueError(f"path must be a kf.Path or a kf.Gaussian; got {type(path).__name__}.")
    if dt is None and not isinstance(path, Path):
        raise ValueError("A Gaussian has no times, so track needs dt.")
    for name, row in ("start", start), ("velocity", velocity), ("control_cost", control_cost):
        refuse_other_order(getattr(path, "columns", None), entry_names(row), name)
    names = "dt", "start", "velocity", "control_cost"
    given = map(optional_array, (dt, start, velocity, control_cost), names)
    times, layout = (path.times, path.layout) if isinstance(path, Path) else (None, Layout())
    mean, cov = as_array(path.mean, "path.mean"), as_array(path.cov, "path.cov")
    result = _track(mean, cov, times, layout, *given)
    raise_failure(result.status, throw)
    return result


@compiled
def _track(
    mean: Array, cov: Array, times: Any, layout: Layout, dt: Any, start: Any, velocity: Any, r: Any
) -> Tracking:
    if mean.ndim != 2 or len(mean) < 2:
        raise ValueError(f"path.mean must have shape (steps, d), with 2 or more; got {mean.shape}.")
    S, n = layout.difference(mean, mean).shape
    dt = times[1] - times[0] if dt is None else dt
    start = mean[0] if start is None else start
    velocity = jnp.zeros(n, mean.dtype) if velocity is None else velocity
    for name, array, fits in (
        ("path.cov", cov, [(S, n, n)]),
        ("dt", dt, [()]),
        ("start", start, [mean.shape[1:]]),
        ("velocity", velocity, [(n,)]),
        ("control_cost", dt if r is None else r, [(), (n,)]),
    ):
        if array.shape not in fits:
            shapes = " or ".join(map(str, fits))
            raise ValueError(f"{name} must have shape {shapes}; got {array.shape}.")
    (mean, cov, dt, start, velocity), status = together(
        checks.finite(mean, "path.mean", rows=True),
        checks.covariance(cov, "path.cov", definite=True),
        checks.positive(dt, "dt"),
        checks.finite(start, "start"),
        checks.finite(velocity, "velocity"),
    )
    if r is None:
        r = (_RESPONSE * dt * (S - 1)) ** 4 / layout._pooled(variances_of(cov).mean(0))
    r, r_status = checks.positive(r, "control_cost")
    # With one step as the unit of time, the matrices are constants.
    r = jnp.broadcast_to(r, n) / dt**4
    for_each_axis = lambda a: np.kron(a, np.eye(n)).astype(mean.dtype)  # noqa: E731
    A, B, H = map(for_each_axis, ([[1, 1], [0, 1]], [[0.5], [1]], [[1, 0]]))

    # With u as process noise and the path as a measurement, the best motion is the smoothed one.
    target = layout._cumulative_steps(mean)
    x0 = jnp.concatenate([layout.difference(start, mean[0]), velocity * dt])
    known = Prior(np.zeros_like(A), at="first")
    model = StateSpaceModel(A=A, W=B, Q=Diagonal(1 / r), H=H, R=cov, x0=x0, P0=known)
    best = kalman_smoother(model, target)
    x, v = best.mean[:, :n], best.mean[:, n:] / dt

    # Backwards in time, the control's Riccati recursion is that of the transposed filter.
    roots = (Factored.of(cov).whitening @ H).mT[::-1]
    dual = StateSpaceModel(A=A.T, W=roots, Q=H @ H.T, H=B.T, R=Diagonal(r), P0=np.zeros_like(A))
    riccati = kalman_filter(dual, jnp.zeros_like(x))
    gain = riccati.gain[-2::-1].mT @ A / jnp.repeat(jnp.stack([dt**2, dt]), n)

    status = first_failure(status, r_status, best.status, riccati.status)
    # The last step has no control.
    pad = lambda a: jnp.concatenate([a, jnp.zeros_like(a[:1])])  # noqa: E731
    position, acceleration = layout.move(mean, x - target), jnp.diff(v, axis=0) / dt
    return nan_unless(status.ok, Tracking(position, v, pad(acceleration), pad(gain), status))
