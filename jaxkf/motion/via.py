"""Bending a path through given points, as a smoothing problem."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import checks, quaternions
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.linalg import diagonal, eye, symmetric, tr
from jaxkf.core.ownership import owned
from jaxkf.core.printing import Record
from jaxkf.core.status import Cause, Status, failure, first_failure
from jaxkf.data.arrays import optional_array, own_array
from jaxkf.data.labels import entry_names
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.smoother import kalman_smoother
from jaxkf.kalman.step import Affine, Cov, Moments, update
from jaxkf.motion.layout import Layout, Pose

# ℓ, the length of a bend as a share of the path.
_LENGTH = 0.1
# The share of the mean covariance that every step is given, so that no bend is a kink.
_LEAST = 0.1
# The share of its covariance that a step keeps at an exact point, to stay positive definite.
_KEPT = 1e-6


class Via(Record):
    """Points for a path to pass through, each at the step nearest to its phase.

    Args:
        phase: from 0 to 1; one number, or (V,).
        value: one row of the path, or V of them. NaN leaves an entry free; a quaternion is given
            whole or not at all.
        cov: how far the path may miss: (n, n) for all the points, or (V, n, n). By default it
            may not.

    >>> import jaxkf as kf
    >>> via = kf.Via([0.5, 1.0], [[0.2, 0.1], [0.4, float("nan")]])
    >>> via.value.shape
    (2, 2)
    """

    phase: Any
    value: Any
    cov: Any
    columns: tuple[str, ...] | None = eqx.field(static=True)
    """The names of the entries of `value`, if it had any."""

    def __init__(self, phase: Any, value: Any, cov: Any = None) -> None:
        self.phase, self.value = own_array(phase, "phase"), own_array(value, "value")
        self.cov = owned(optional_array(cov, "cov"))
        self.columns = entry_names(value)
        if self.phase.ndim > 1 or self.value.shape[:-1] != self.phase.shape or not self.value.ndim:
            raise ValueError(
                "A Via takes one phase and a value (d,), or phases (V,) and values (V, d); got "
                f"shapes {self.phase.shape} and {self.value.shape}."
            )


def _observe(prior: Gaussian, value: Array, cov: Array, given: Array) -> tuple[Gaussian, Array]:
    """Condition on the given entries of a noisy value; also whether that was possible."""
    x, P, z, observed = (a[..., None, None] for a in (prior.mean, prior.cov, value, given))
    noise, observed = Cov(cov[..., None]), observed.astype(z.dtype)
    measurement = Affine(eye(value.shape[-1], z), jnp.zeros_like(z), noise)
    (x, P), gain, _ = update(Moments(x, Cov(P[..., 0])), measurement, z, observed)
    # An entry that is given exactly keeps no variance, not even from rounding.
    exact = observed * (diagonal(noise.cov) == 0) > 0
    after = jnp.where(exact | tr(exact), 0, symmetric(P.cov))
    return Gaussian(x[..., 0, 0], after[..., 0]), (gain.pivots > 0).all()


def _offsets(path: Gaussian, via: Via, layout: Layout) -> tuple[tuple[Array, ...], Status]:
    """For each point: its step, the way there from the path, its covariance and given entries."""
    (S, columns), n = path.mean.shape, path.cov.shape[-1]
    V = via.phase.size
    if via.value.shape[-1] != columns:
        raise ValueError(f"via.value must have {columns} columns; got shape {via.value.shape}.")
    cov = jnp.zeros((n, n), path.cov.dtype) if via.cov is None else via.cov
    if cov.shape not in ((n, n), (V, n, n)):
        raise ValueError(f"via.cov must have shape {(n, n)} or {(V, n, n)}; got {cov.shape}.")
    cov, cov_status = checks.covariance(cov, "via.cov")
    phase, value = via.phase.reshape(V), via.value.reshape(V, columns)
    inside, given = (phase >= 0) & (phase <= 1), jnp.isfinite(value)
    at = jnp.rint(jnp.where(inside, phase, 0) * (S - 1)).astype(int)
    infinite = failure(Cause.INFINITE, jnp.isinf(value), "via.value")
    status = first_failure(failure(Cause.NOT_PHASE, ~inside, "via.phase"), infinite, cov_status)
    filled = jnp.where(given, value, path.mean[at])
    if isinstance(layout, Pose):
        (x, q, extras), turned = layout.split(filled), given[:, 3:7].any(-1, keepdims=True)
        q, q_status = quaternions.checked(jnp.where(turned, layout.split(value)[1], q), "via.value")
        filled, given = layout.join(x, q, extras), jnp.delete(given, 3, axis=1)
        status = first_failure(status, q_status)
    offsets = layout.difference(filled, path.mean[at])
    return (at, offsets, jnp.broadcast_to(cov, (V, n, n)), given), status


def bend(path: Gaussian, via: Via, layout: Layout) -> tuple[tuple[Array, Array], Status]:
    """The mean and covariance of the path that is bent through the points. See the manual."""
    points, status = _offsets(path, via, layout)
    if via.phase.size == 0:
        return (path.mean, path.cov), status
    S, n, _ = path.cov.shape
    h, typical = 1 / (S - 1), path.cov.mean(0)
    # Pseudo-measurements of zero hold the bend near the path. Each point is merged into one.
    noise = (path.cov + _LEAST * typical) * (_LENGTH / h)
    pseudo = Gaussian(jnp.zeros((S, n), typical.dtype), noise)

    def merge(pseudo: Gaussian, point: tuple[Array, ...]) -> tuple[Gaussian, Array]:
        at, *measurement = point
        merged, possible = _observe(jax.tree.map(lambda a: a[at], pseudo), *measurement)
        return jax.tree.map(lambda a, b: a.at[at].set(b), pseudo, merged), possible

    pseudo, possible = lax.scan(merge, pseudo, points)
    blocks = lambda *rows: np.kron(rows, np.eye(n)).astype(typical.dtype)  # noqa: E731
    A, W, H = blocks([1, 1], [0, 1]), blocks([1], [1]), blocks([1, 0])
    Q = typical * (h / _LENGTH) ** 3
    model = StateSpaceModel(A=A, W=W, Q=Q, H=H, R=pseudo.cov, P0="diffuse")
    smoothed = kalman_smoother(model, pseudo.mean)
    status = first_failure(status, failure(Cause.CLASH, ~possible, "via.phase"), smoothed.status)
    return (layout.move(path.mean, smoothed.mean[:, :n]), _narrowed(path.cov, points)), status


def _narrowed(cov: Float[Array, "S n n"], points: tuple[Array, ...]) -> Float[Array, "S n n"]:
    """Each point measures every step, with a noise that grows with the distance between them."""
    S, n, _ = cov.shape

    def narrow(now: Array, point: tuple[Array, ...]) -> tuple[Array, None]:
        at, _, own, given = point
        distance = ((jnp.arange(S) - at) / ((S - 1) * _LENGTH)).astype(cov.dtype)
        noise = own + (distance**2 + distance**4 + _KEPT)[:, None, None] * cov
        zero = jnp.zeros((S, n), cov.dtype)
        return _observe(Gaussian(zero, now), zero, noise, given)[0].cov, None

    return lax.scan(narrow, cov, points)[0]
