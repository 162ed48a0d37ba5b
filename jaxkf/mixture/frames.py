"""Frames of reference, and the product of the Gaussians that they carry into the world."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import checks, quaternions
from jaxkf.core.fast_primal import fast_primal, sequential_vmap
from jaxkf.core.linalg import Matrix, eye, join, mm, symmetric, tr, triangularize
from jaxkf.core.precision import compiled, eps
from jaxkf.core.printing import Record
from jaxkf.core.quaternions import Order
from jaxkf.core.status import Cause, Status, failure, first_failure, nan_unless, value_or_raise
from jaxkf.data.arrays import as_array, own_array
from jaxkf.data.labels import entry_names, refuse_other_order


class Frames(Record):
    """P frames of reference in D dimensions: world = A local + b.

    A leading axis on A or b is time: a moving frame, matched row for row with samples or queries.
    For many situations, use `jax.vmap`.

    Args:
        A: each frame's axes as columns, (P, D, D), or (T, P, D, D) to move. They may scale, shear
            or reflect. A SciPy `Rotation` is taken as its matrices.
        b: each frame's origin, (P, D), or (T, P, D) to move.

    >>> import jaxkf as kf
    >>> kf.Frames(A=[[[0, -2], [2, 0]]], b=[[1, 0]]).to_local([[1, 4]])
    array([[[2., 0.]]])
    """

    A: Any
    """The axes, (P, D, D) or (T, P, D, D)."""
    b: Any
    """The origins, (P, D) or (T, P, D)."""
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
        """Make frames in space from the poses of P objects.

        Args:
            position: (P, 3), or (T, P, 3) to move.
            quat: unit quaternions, (P, 4), or (T, P, 4) to move; or a SciPy `Rotation`.
            order: "wxyz" where the scalar part comes first, and "xyzw" where it comes last. Only
                a SciPy `Rotation` needs none.
            throw: raise `NumericalError` on failure; otherwise A is NaN.

        Returns:
            The frames, whose axes are the objects' rotation matrices.
        """
        if hasattr(quat, "as_matrix"):
            return Frames(quat, position)
        position, quat = as_array(position, "position"), as_array(quat, "quat")
        fits = quat.ndim in (2, 3) and position.shape[-2:] == (quat.shape[-2], 3)
        if not fits or quat.shape[-1] != 4:
            raise ValueError(
                "position and quat must have shapes (P, 3) and (P, 4), or time first to move; "
                f"got {position.shape} and {quat.shape}."
            )
        order = quaternions.check_order(order)
        return value_or_raise(_from_poses(position, quat, order=order), throw)

    def to_local(self, x: Any, *, throw: bool = True) -> Float[Array, "N P D"]:
        """Express samples in each frame's own coordinates.

        Args:
            x: the samples in the world's coordinates, (N, D). Moving frames need N = T.
            throw: raise `NumericalError` if the frames are invalid; otherwise the result is NaN.

        Returns:
            A⁻¹ (x − b) for each sample and frame, (N, P, D). A row with a NaN stays NaN.
        """
        refuse_other_order(self.columns, entry_names(x), "x")
        return value_or_raise(_to_local(self, as_array(x, "x")), throw)

    @property
    def steps(self) -> tuple[int, ...]:
        """The time axis: (T,) for moving frames, and () for fixed ones."""
        return _steps(self)

    def with_time(self) -> "Frames":
        """Extend the frames to samples [t, x], whose first column is the same in every frame.

        Returns:
            Frames of D + 1 dimensions.
        """
        return _with_time(self)


def _steps(frames: Frames) -> tuple[int, ...]:
    """Check that A and b fit each other, and return the frames' time axis."""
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


class CheckedFrames(NamedTuple):
    """Frames with their inverse axes, as (P, rows, columns, lanes) with time in the lanes."""

    A: Matrix
    inverse: Matrix
    b: Matrix
    status: Status


def check_frames(frames: Frames) -> CheckedFrames:
    """Check that the frames are finite and invertible, whatever the units of their axes."""
    _steps(frames)
    A, A_status = checks.finite(frames.A, "frames.A", rows=True)
    b, b_status = checks.finite(frames.b, "frames.b", rows=True)
    values = lax.stop_gradient(A)
    inverse = jnp.linalg.inv(values)
    # This measure of the condition does not change when rows or columns are rescaled.
    singular = ~(jnp.abs(inverse * values.mT).sum((-2, -1)) < 0.05 / eps(A))
    inverse = _differentiable_inverse(A, jnp.where(singular[..., None, None], 0, inverse))
    status = first_failure(A_status, b_status, failure(Cause.NOT_INVERTIBLE, singular, "frames.A"))
    lanes = lambda a: jnp.moveaxis(a, 0, -1) if a.ndim == 4 else a[..., None]  # noqa: E731
    return CheckedFrames(lanes(A), lanes(inverse), lanes(b[..., None]), status)


def _differentiable_inverse(A: Array, known: Array) -> Array:
    """The inverse of A, with the value `known` and the derivative of an inverse."""
    identity = jnp.broadcast_to(jnp.eye(A.shape[-1], dtype=A.dtype), A.shape)
    solve, transposed = (lambda _, B: known @ B), (lambda _, B: known.mT @ B)
    return lax.custom_linear_solve(lambda X: A @ X, identity, solve, transposed)


@compiled
def _to_local(frames: Frames, x: Array) -> tuple[Array, Status]:
    _, inverse, b, status = check_frames(frames)
    steps, D = frames.steps, b.shape[-3]
    if x.ndim != 2 or x.shape[1] != D or steps not in ((), x.shape[:1]):
        hint = " If its first column is time, use frames.with_time()."
        raise ValueError(
            f"x must have shape ({steps[0] if steps else 'N'}, {D}) here; got {x.shape}."
            + hint * (x.shape[1:] == (D + 1,))
        )
    finite = jnp.isfinite(x).all(-1, keepdims=True)
    X = jnp.moveaxis(mm(inverse, jnp.where(finite, x, 0).T[:, None] - b)[:, :, 0], -1, 0)
    return nan_unless(status.ok & finite[..., None], X), status


def check_frame_count(frames: Frames, P: int, D: int, hint: str = "") -> None:
    """Check that there are P frames of D dimensions."""
    if (given := frames.b.shape[-2:]) != (P, D):
        raise ValueError(
            f"frames must hold {P} frames of {D} dimensions; got {given[0]} of {given[1]}.{hint}"
        )


@sequential_vmap
def product(frames: Frames, means: Float[Array, "K P D"], whitening: Array) -> tuple[Any, Status]:
    """The mean and covariance of Π N(A μ + b, A Σ A') over the frames, given Σ's whitening.

    The product is a least-squares problem, which is solved by orthogonalization. Summing the
    precisions would lose a loose frame beside one that is many orders of magnitude tighter.
    """
    (A, inverse, b, status), steps = check_frames(frames), frames.steps
    mean, cov = product_in_lanes(A, inverse, b, means[..., None, None], whitening[..., None])
    time_first = lambda a: jnp.moveaxis(a, -1, 0).reshape(*steps, *a.shape[:-1])  # noqa: E731
    return (time_first(mean[:, :, 0]), time_first(cov)), status


@fast_primal
def product_in_lanes(
    A: Matrix, inverse: Matrix, b: Matrix, means: Matrix, whitening: Matrix, *, fast: bool
) -> tuple[Matrix, Matrix]:
    """`product`, for means (K, P, D, 1, lanes) and a whitening (K, P, D, D, lanes)."""
    K, P, D = means.shape[:3]
    # Measuring from the first frame keeps the digits when the world's origin is far away.
    m = mm(A, means) + (b - b[0])
    # Each frame asks that M (x − m) = 0, with errors of unit variance.
    M = mm(whitening, inverse)
    equations = join([M, mm(M, m - m[:, :1])])
    solved = triangularize(tr(equations.reshape(K, P * D, D + 1, -1)), D, unroll=fast)
    root, _ = solved.whitening()
    # Growing the variances by a rounding error keeps a thin, slanted covariance positive definite.
    cov = symmetric(mm(tr(root), root)) * (1 + 2 * D * eps(M) * eye(D, M))
    mean = m[:, 0] - tr(solved.steps[:, D:]) + b[0]
    return mean, jnp.broadcast_to(cov, (K, D, D, mean.shape[-1]))
