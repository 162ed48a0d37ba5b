"""Orientations in several frames: quaternion signs, and a tangent space that they share."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core import quaternions
from jaxkf.core.linalg import stacked_mm
from jaxkf.core.status import Cause, Status, failure, first_failure
from jaxkf.mixture.frames import Frames, check_frames
from jaxkf.motion.layout import Layout, Pose


def frames_status(frames: Frames, layout: Layout) -> Status:
    """Check that the frames are valid and, for poses, that their axes are rotations."""
    status, A = check_frames(frames).status, lax.stop_gradient(frames.A)
    if not isinstance(layout, Pose):
        return status
    error = jnp.abs(A @ A.mT - np.eye(3, dtype=A.dtype)).max((-2, -1))
    proper = jnp.vecdot(jnp.cross(A[..., 0], A[..., 1]), A[..., 2]) > 0
    rotation = (error < quaternions.LENGTH_TOLERANCE) & proper
    return first_failure(status, failure(Cause.NOT_ROTATION, ~rotation, "frames.A"))


def frame_quaternions(A: Float[Array, "*T P 3 3"]) -> Float[Array, "T P 4"]:
    """The frames' rotations, with no jump in sign over time. T is 1 for fixed frames."""
    return quaternions.continuous(quaternions.from_matrix(A.reshape(-1, *A.shape[-3:])))


def as_rotation(mean: Array, cov: Array) -> tuple[Array, Array]:
    """A Gaussian over quaternions, as a unit quaternion and the covariance of a rotation vector."""
    q = quaternions.normalized(mean)
    axes = jnp.eye(4, dtype=q.dtype)
    jacobian = 2 * quaternions.multiply(axes, quaternions.inverse(q)[..., None, :])[..., :3]
    return q, stacked_mm(jacobian.mT, cov, jacobian)


def common_tangent(q: Float[Array, "S P 4"], weights: Float[Array, "S P"]) -> tuple[Array, Array]:
    """The weighted mean (S, 4) of the frames' rotations, and the vector from it to each.

    A frame keeps one sign along the whole path. The way round from one frame to the next then
    cannot switch midway, even where they differ by more than half a turn.
    """
    weighted = lax.stop_gradient(q * weights[..., None])
    agreement, P = jnp.einsum("spi,sqi->pq", weighted, weighted), q.shape[1]
    # The weightiest frame keeps its sign. The others follow one by one, the most decided first.
    signs = (jnp.arange(P) == agreement.diagonal().argmax()).astype(q.dtype)
    for _ in range(P - 1):
        votes = agreement @ signs
        chosen = jnp.where(signs == 0, jnp.abs(votes), -1).argmax()
        signs = signs.at[chosen].set(jnp.where(votes[chosen] < 0, -1, 1))
    q *= signs[:, None]
    base = quaternions.normalized((q * weights[..., None]).sum(1))
    return base, quaternions.log(quaternions.multiply(q, quaternions.inverse(base)[:, None]))


def with_canonical_signs(q: Float[Array, "S 4"]) -> Float[Array, "S 4"]:
    """The path without jumps in sign, whose first quaternion has its largest entry positive."""
    q = quaternions.continuous(q)
    return q * jnp.sign(q[0, jnp.abs(q[0]).argmax()])
