"""Unit quaternions (..., 4), with the scalar part last. q and −q are the same rotation."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.spatial.transform import Rotation
from jaxtyping import Array

from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure

Order = Literal["wxyz", "xyzw"]

# Wide enough for a log that kept two decimals.
LENGTH_TOLERANCE = 0.05


def check_order(order: Any) -> Order:
    """Where the user keeps the scalar part."""
    if order not in ("wxyz", "xyzw"):
        raise ValueError(f'order must be "wxyz" or "xyzw"; got {order!r}.')
    return order


def scalar_last(q: Any, order: Order) -> Any:
    """From the user's order."""
    return q[..., np.array([1, 2, 3, 0])] if order == "wxyz" else q


def in_order(q: Array, order: Order) -> Array:
    """To the user's order."""
    return q[..., np.array([3, 0, 1, 2])] if order == "wxyz" else q


def normalized(q: Array) -> Array:
    """The nearest unit quaternion."""
    return q * lax.rsqrt((q**2).sum(-1, keepdims=True) + eps(q) ** 2)


def checked(q: Array, name: str) -> tuple[Array, Status]:
    """Check for a length near 1, and make it 1."""
    bad = ~(jnp.abs(jnp.linalg.norm(lax.stop_gradient(q), axis=-1) - 1) <= LENGTH_TOLERANCE)
    return normalized(jnp.where(bad[..., None], 1, q)), failure(Cause.NOT_UNIT, bad, name)


def multiply(p: Array, q: Array) -> Array:
    """The rotation q, and then p."""
    u, a, v, b = p[..., :3], p[..., 3:], q[..., :3], q[..., 3:]
    vector, scalar = a * v + b * u + jnp.cross(u, v), a * b - jnp.vecdot(u, v)[..., None]
    return jnp.concatenate([vector, scalar], -1)


def inverse(q: Array) -> Array:
    """The rotation back."""
    return jnp.where(np.arange(4) < 3, -q, q)


def log(q: Array) -> Array:
    """The rotation vector, the way round that q's sign says: up to a full turn."""
    v, w = q[..., :3], q[..., 3:]
    square = (v**2).sum(-1, keepdims=True)
    small = square < eps(q) ** 0.5
    length = jnp.sqrt(jnp.where(small, 1, square))
    return 2 * v * jnp.where(small, jnp.sign(w) * (1 + square / 6), jnp.arctan2(length, w) / length)


def exp(vector: Array) -> Array:
    """The turn about a vector, by its length in radians."""
    square = (vector**2).sum(-1, keepdims=True) / 4
    small = square < eps(vector) ** 0.5
    half = jnp.sqrt(jnp.where(small, 1, square))
    v = vector / 2 * jnp.where(small, 1 - square / 6, jnp.sin(half) / half)
    return jnp.concatenate([v, jnp.where(small, 1 - square / 2, jnp.cos(half))], -1)


def between(p: Array, q: Array) -> Array:
    """The shortest rotation vector, in the world's axes, that takes q to p."""
    turn = multiply(p, inverse(q))
    return log(jnp.where(turn[..., 3:] < 0, -turn, turn))


def continuous(q: Array) -> Array:
    """A sequence along the first axis, with signs such that it never jumps."""
    flips = jnp.cumsum(jnp.vecdot(q[1:], q[:-1]) < 0, axis=0) % 2
    return jnp.concatenate([q[:1], jnp.where(flips[..., None], -q[1:], q[1:])])


def to_matrix(q: Array) -> Array:
    """The rotation matrices."""
    return Rotation.from_quat(q).as_matrix()


def from_matrix(A: Array) -> Array:
    """The quaternions of rotation matrices."""
    return Rotation.from_matrix(A).as_quat()
