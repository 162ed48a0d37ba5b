"""Frames of reference, and the product of the Gaussians that they carry into the world."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import checks, quaternions
from jaxkf.core.fast_primal import fast_primal
from jaxkf.core.linalg import Matrix, eye, join, mm, symmetric, tr, triangularize
from jaxkf.core.precision import compiled, eps
from jaxkf.core.printing import Record
from jaxkf.core.quaternions import Order
from jaxkf.core.status import Cause, Status, failure, first_failure, nan_unless, raise_failure
from jaxkf.data.arrays import as_array, own_array
from jaxkf.data.labels import entry_names, refuse_other_order


class Frames(Record):
    """P frames of reference in D dimensions: world = A local + b.

    A is (P, D, D) and b is (P, D). A may scale, shear or reflect, or be a SciPy `Rotation`.
    A leading axis on either is time: a moving frame, matched row for row with samples or queries.
    For many situations, use `jax.vmap`.

    >>> import jaxkf as kf
    >>> kf.Frames(A=[[[0, -2], [2, 0]]], b=[[1, 0]]).to_local([[1, 4]])
    array([[[2., 0.]]])
    """

    A: Any
    b: Any
    columns: tuple[str, ...] | None = eqx.field(static=True)
    """The names of the axes, if b was a table."""

    def __init__(self, A: Any, b: Any) -> None:
        A = A.as_matrix() if hasattr(A, "as_matrix") else A
        self.A, self.b = own_array(A, "A"), own_array(b, "b")
        self.columns = entry_names(b)
        _steps(self)

    @staticmethod
    def from_poses(
        position: Any, quat: Any, *, order: Order | None = None, throw: bool = True
    ) -> "Frames":
        """Frames in space from positions (P, 3) and unit quaternions (P, 4); (T, P, ·) to move.

        `order` is "wxyz" where the scalar part comes first, and "xyzw" where it comes last. Only
        a SciPy `Rotation` needs none.
        """
        if hasattr(quat, "as_matrix"):
            return Frames(quat, position)
        position, quat = as_array(position, "position"), as_array(quat, "quat")
        if (
            quat.ndim not in (2, 3)
            or quat.shape[-1] != 4
            or position.shape[-2:] != (quat.shape[-2], 3)
        ):
            raise ValueError(
                "position and quat must have shapes (P, 3) and (P, 4), or time first to move; "
                f"got {position.shape} and {quat.shape}."
            )
        frames, status = _from_poses(position, quat, order=quaternions.check_order(order))
        raise_failure(status, throw)
        return frames

    def to_local(self, x: Any, *, throw: bool = True) -> Float[Array, "N P D"]:
        """The samples x (N, D) as each frame sees them. A row with a NaN stays NaN."""
        refuse_other_order(self.columns, entry_names(x), "x")
        X, status = _to_local(self, as_array(x, "x"))
        raise_failure(status, throw)
        return X

    @property
    def steps(self) -> tuple[int, ...]:
        """(T,) for moving frames, and () for fixed ones."""
        return _steps(self)

    def with_time(self) -> "Frames":
        """The frames for samples [t, x], whose first column is the same in all of them."""
        return _with_time(self)


def _steps(frames: Frames) -> tuple[int, ...]:
    """Check the shapes; gives (T,) for moving frames and () for fixed ones."""
    A, b = frames.A.shape, frames.b.shape
    if len(A) not in (3, 4) or A[-1] != A[-2] or 0 in A:
        raise ValueError(f"A must have shape (P, D, D), or (T, P, D, D) to move in time; got {A}.")
    if len(b) not in (2, 3) or b[-2:] != A[-3:-1] or len(A) + len(b) == 7 and A[0] != b[0]:
        moving = f"({A[0] if len(A) == 4 else 'T'}, {A[-3]}, {A[-1]})"
        raise ValueError(f"b must have shape {A[-3:-1]} or {moving}, to fit A; got {b}.")
    return A[:-3] or b[:-2]


@compiled
def _from_poses(position: Array, quat: Array, *, order: Order) -> tuple[Frames, Status]:
    unit, status = quaternions.checked(quaternions.scalar_last(quat, order), "quat")
    return Frames(nan_unless(status.ok, quaternions.to_matrix(unit)), position), status


@compiled
def _with_time(frames: Frames) -> Frames:
    pad = lambda a, axes: jnp.pad(a, [(0, 0)] * (a.ndim - axes) + [(1, 0)] * axes)  # noqa: E731
    return Frames(pad(frames.A, 2).at[..., 0, 0].set(1), pad(frames.b, 1))


class Checked(NamedTuple):
    """Frames as (P, rows, columns, lanes), with time in the lanes."""

    A: Matrix
    inverse: Matrix
    b: Matrix
    steps: tuple[int, ...]
    status: Status


def checked(frames: Frames) -> Checked:
    """Check that the frames are finite and invertible, whatever the units of their axes."""
    steps = _steps(frames)
    A, A_status = checks.finite(frames.A, "frames.A", rows=True)
    b, b_status = checks.finite(frames.b, "frames.b", rows=True)
    still = lax.stop_gradient(A)
    rough = jnp.linalg.inv(still)
    singular = ~(jnp.abs(rough * still.mT).sum((-2, -1)) < 0.05 / eps(A))
    rough = jnp.where(singular[..., None, None], 0, rough)
    inverse = _inverse(A, rough)
    status = first_failure(A_status, b_status, failure(Cause.NOT_INVERTIBLE, singular, "frames.A"))
    lanes = lambda a: jnp.moveaxis(a, 0, -1) if a.ndim == 4 else a[..., None]  # noqa: E731
    return Checked(lanes(A), lanes(inverse), lanes(b[..., None]), steps, status)


def _inverse(A: Array, known: Array) -> Array:
    """The inverse of A, whose value is known, as a function that can be differentiated."""
    identity = jnp.broadcast_to(jnp.eye(A.shape[-1], dtype=A.dtype), A.shape)
    return lax.custom_linear_solve(
        lambda X: A @ X, identity, lambda _, B: known @ B, lambda _, B: known.mT @ B
    )


@compiled
def _to_local(frames: Frames, x: Array) -> tuple[Array, Status]:
    _, inverse, b, steps, status = checked(frames)
    D = b.shape[-3]
    if x.ndim != 2 or x.shape[1] != D or steps not in ((), x.shape[:1]):
        hint = " If its first column is time, use frames.with_time()."
        raise ValueError(
            f"x must have shape ({steps[0] if steps else 'N'}, {D}) here; got {x.shape}."
            + hint * (x.shape[1:] == (D + 1,))
        )
    whole = jnp.isfinite(x).all(-1, keepdims=True)
    X = jnp.moveaxis(mm(inverse, jnp.where(whole, x, 0).T[:, None] - b)[:, :, 0], -1, 0)
    return nan_unless(status.ok & whole[..., None], X), status


def product(
    frames: Checked, means: Float[Array, "K P D"], W: Float[Array, "K P D D"]
) -> tuple[Float[Array, "*T K D"], Float[Array, "*T K D D"]]:
    """The mean and covariance of Π N(A μ + b, A Σ A') over the frames, where W Σ W' = I.

    The product is a least-squares problem. Orthogonalizing it, not summing precisions, keeps
    what a loose frame says beside one that is many orders tighter.
    """
    mean, cov = product_in_lanes(
        frames.A, frames.inverse, frames.b, means[..., None, None], W[..., None]
    )
    stack = lambda a: jnp.moveaxis(a, -1, 0).reshape(*frames.steps, *np.shape(a)[:-1])  # noqa: E731
    return stack(mean[:, :, 0]), stack(cov)


@fast_primal
def product_in_lanes(
    A: Matrix, inverse: Matrix, b: Matrix, means: Matrix, W: Matrix, *, fast: bool
) -> tuple[Matrix, Matrix]:
    """`product`, for means (K, P, D, 1, lanes) and W (K, P, D, D, lanes)."""
    K, P, D = means.shape[:3]
    m = mm(A, means) + (b - b[0])
    M = mm(W, inverse)
    equations = join([M, mm(M, m - m[:, :1])])
    solved = triangularize(tr(equations.reshape(K, P * D, D + 1, -1)), D, unroll=fast)
    root, _ = solved.whitening()
    # A rounding's worth more variance keeps a very thin, slanted covariance positive definite.
    cov = symmetric(mm(tr(root), root)) * (1 + 2 * D * eps(W) * eye(D, W))
    mean = m[:, 0] - tr(solved.steps[:, D:]) + b[0]
    return mean, jnp.broadcast_to(cov, (K, D, D, mean.shape[-1]))
