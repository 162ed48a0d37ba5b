"""What an online filter carries from one call to the next."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxkf.core.linalg import Matrix, square_root, symmetric, triangularize
from jaxkf.core.precision import Exact
from jaxkf.core.status import Status, nan_unless
from jaxkf.kalman.diffuse import Solution, likelihood_lost, marginal, solve
from jaxkf.kalman.filter import States
from jaxkf.kalman.start import Moments
from jaxkf.kalman.step import Covariance
from jaxkf.kalman.system import needs_roots


class OnlineState(States, Exact):
    """The state given the measurements so far: `mean` (n,) and `cov` (n, n). Its size is fixed."""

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


class Carried(NamedTuple):
    """An online state, unpacked."""

    moments: Moments
    information: Matrix
    """What the innovations have said of the unknown starting values."""
    scale: Matrix
    floor: Matrix
    total: Matrix
    lost: Matrix
    """The log-likelihood so far is a compensated sum, and this is what `total` could not hold."""
    status: Status
    step: Array
    diffuse: np.ndarray
    at: str

    def known(self) -> tuple[Solution, Matrix | None, Matrix | None]:
        """The last arguments of `marginal`."""
        solution = solve(self.information, self.step + 1)
        if not self.diffuse.any():
            return solution, None, None
        return solution, self.scale, self.scale[self.diffuse]


def pack(carried: Carried) -> OnlineState:
    """The state that users see."""
    (x, (P, root)), n = carried.moments, len(carried.scale)
    known = carried.known()
    shown = marginal(x, symmetric(P), *known)
    if root is not None and root.shape[1] != n:
        root = triangularize(root, n).L
    given = [x, P] if x.shape[1] > 1 else []
    parts = [*carried[1:6], jnp.zeros_like(P) if root is None else root, *given]
    value = carried.total + carried.lost + known[0].log_likelihood
    # This is no failure, since the filter goes on and later measurements bring the value back.
    value = jnp.where(likelihood_lost(known[0]), jnp.nan, value)
    return OnlineState(
        *nan_unless(carried.status.ok, (shown.mean, shown.cov, value.reshape(()))),
        jnp.concatenate([a.ravel() for a in parts]),
        jnp.append(carried.status.code, jnp.array([carried.step, root is not None], jnp.int32)),
        tuple(carried.diffuse.tolist()),
        carried.at,
    )


def unpack(state: OnlineState, like: Array) -> Carried:
    """Undo `pack`, in the dtype of `like`."""
    n, d = len(state._diffuse), sum(state._diffuse)
    if state.mean.shape != (n,):
        raise ValueError(
            f"state must be one state; got means of shape {state.mean.shape}. Use jax.vmap."
        )
    shapes = [(d + 1, d), (n, 1), (n, 1), (1, 1), (1, 1), (n, n), *[(n, d + 1), (n, n)] * (d > 0)]
    numbers, parts = state._numbers.astype(like.dtype), []
    for rows, columns in shapes:
        parts.append(numbers[: rows * columns].reshape(rows, columns, 1))
        numbers = numbers[rows * columns :]
    x, P = parts[6:] or (state.mean[:, None, None], state.cov[..., None])
    # A failed state shows NaN, which must not reach the gradient of a shared parameter.
    x, P = (jnp.where(state.status.ok, a, 0).astype(like.dtype) for a in (x, P))
    root = None
    if needs_roots(like):
        # A state from a float64 call has no root yet.
        root = lax.cond(
            state._codes[-1],
            lambda P, S: S,
            lambda P, S: square_root(P),
            *lax.stop_gradient((P, parts[5])),
        )
    information, scale, floor, total, lost = parts[:5]
    moments, rest = (
        Moments(x, Covariance(P, root)),
        (state.status, state.step, np.array(state._diffuse)),
    )
    return Carried(moments, information, scale, floor, total, lost, *rest, state._at)
