"""What an online filter carries from one call to the next."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxkf.core.linalg import Matrix, compress, square_root, squares, symmetric
from jaxkf.core.precision import Exact
from jaxkf.core.status import Status, nan_unless
from jaxkf.kalman import diffuse
from jaxkf.kalman.filter import States
from jaxkf.kalman.step import Cov, Moments
from jaxkf.kalman.system import needs_roots


class OnlineState(States, Exact):
    """The state given the measurements so far: `mean` (n,) and `cov` (n, n). Its size is fixed.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0="diffuse")
    >>> state = kf.update(model, kf.predict(model, kf.initial_state(model)), 3.0)
    >>> print(state.mean.round(6), state.step)
    [3.] 0
    """

    log_likelihood: Float[Array, ""]
    """That of the measurements so far; NaN while diffuse states are too collinear to give it."""
    # Each leaf adds to the cost of a call from Python, so the rest is packed into two.
    _numbers: Float[Array, " packed"]
    _codes: Int[Array, " codes"]
    _diffuse: tuple[bool, ...] = eqx.field(static=True)
    _at: str = eqx.field(static=True)

    @property
    def status(self) -> Status:
        """The first failure so far, if there was one."""
        return Status(self._codes[..., :-2])

    @property
    def step(self) -> Int[Array, ""]:
        """The row of a series that this state belongs to; -1 at the start."""
        return self._codes[..., -2]


class OnlineInternals(NamedTuple):
    """An online state, unpacked."""

    moments: Moments
    scales: diffuse.Scales
    information: Matrix
    """What the innovations have said of the unknown starting values."""
    floor: Matrix
    """The largest `rounding_floor` so far."""
    total: Matrix
    carry: Matrix
    """The log-likelihood so far is a compensated sum, and this is what `total` could not hold."""
    status: Status
    step: Array
    at: str
    """The step that the prior is on, as in `Prior`."""

    def posterior(self) -> tuple[diffuse.Posterior, Matrix]:
        """What `diffuse.solve` makes of the measurements so far."""
        return diffuse.solve(self.information, self.step + 1)


def pack(now: OnlineInternals) -> OnlineState:
    """The state that users see."""
    (x, (P, root)), (posterior, residuals) = now.moments, now.posterior()
    shown = diffuse.marginal(x, symmetric(P), posterior, now.scales)
    if root is not None and root.shape[1] != len(x):
        root = compress(root)
    parts = [now.information, now.scales.states, now.floor, now.total, now.carry]
    parts += [jnp.zeros_like(P) if root is None else root, *[x, P] * (x.shape[1] > 1)]
    value = now.total + now.carry + (posterior.log_volume - 0.5 * squares(residuals))
    # This is no failure, since the filter goes on and later measurements bring the value back.
    value = jnp.where(diffuse.likelihood_lost(posterior), jnp.nan, value)
    return OnlineState(
        *nan_unless(now.status.ok, (shown.mean, shown.cov, value.reshape(()))),
        jnp.concatenate([a.ravel() for a in parts]),
        jnp.append(now.status.code, jnp.array([now.step, root is not None], jnp.int32)),
        tuple(now.scales.diffuse.tolist()),
        now.at,
    )


def unpack(state: OnlineState, like: Array) -> OnlineInternals:
    """Undo `pack`, in the dtype of `like`."""
    n, d = len(state._diffuse), sum(state._diffuse)
    if state.mean.shape != (n,):
        raise ValueError(
            f"state must be one state; got means of shape {state.mean.shape}. Use jax.vmap."
        )
    shapes = [(d + 1, d), (n, 1), (n, 1), (1, 1), (1, 1), (n, n), *[(n, d + 1), (n, n)] * (d > 0)]
    parts = jnp.split(state._numbers.astype(like.dtype), np.cumsum(np.prod(shapes, 1))[:-1])
    parts = [part.reshape(*shape, 1) for part, shape in zip(parts, shapes, strict=True)]
    information, scale, floor, total, carry, root, *moments = parts
    x, P = moments or (state.mean[:, None, None], state.cov[..., None])
    # A failed state shows NaN, which must not reach the gradient of a shared parameter.
    x, P = (jnp.where(state.status.ok, a, 0).astype(like.dtype) for a in (x, P))
    if needs_roots(like):
        # A state from a float64 call has no root yet.
        given = lax.stop_gradient((P, root))
        root = lax.cond(state._codes[-1], lambda P, S: S, lambda P, S: square_root(P), *given)
    moments = Moments(x, Cov(P, root if needs_roots(like) else None))
    scales = diffuse.Scales(scale, np.array(state._diffuse))
    sums = information, floor, total, carry
    return OnlineInternals(moments, scales, *sums, state.status, state.step, state._at)
