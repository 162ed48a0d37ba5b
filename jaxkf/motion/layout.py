"""What the columns of a demonstration mean, and how one row differs from another."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core import quaternions
from jaxkf.core.limits import check_count
from jaxkf.core.printing import Record
from jaxkf.core.quaternions import Order


class Layout(Record):
    """Rows that are positions, in any number of dimensions."""

    def blocks(self, n: int) -> np.ndarray:
        """For each of a difference's n columns, a label shared by those in the same units."""
        return np.zeros(n, int)

    def difference(self, a: Array, b: Array) -> Array:
        """The step from row b to row a."""
        return a - b

    def move(self, rows: Array, step: Array) -> Array:
        """The rows after a step."""
        return rows + step

    def unrolled(self, rows: Float[Array, "S columns"]) -> Float[Array, "S n"]:
        """The sum of the steps from the first row to each."""
        steps = self.difference(rows, jnp.concatenate([rows[:1], rows[:-1]]))
        return jnp.cumsum(steps, axis=0)

    def carry(self, A: Float[Array, "*stack d d"]) -> Float[Array, "*stack n n"]:
        """What a frame's A does to a step."""
        return A

    def pooled(self, variances: Float[Array, "*stack n"]) -> Float[Array, "*stack n"]:
        """Each variance, averaged with the others in its units."""
        labels = self.blocks(variances.shape[-1])
        same = labels[:, None] == labels
        return (variances[..., None] * jnp.asarray(same / same.sum(0), variances.dtype)).sum(-2)


class Pose(Layout):
    """Rows of a position (3), a unit quaternion (4) and `extra` channels, such as a gripper's.

    `order` is "wxyz" where the scalar part comes first, and "xyzw" where it comes last. A
    covariance has 6 + `extra` columns: position, a rotation vector in the world's axes, and extras.
    """

    order: Order = eqx.field(static=True)
    extra: int = eqx.field(static=True)

    def __init__(self, *, order: Order, extra: int = 0) -> None:
        self.order, self.extra = quaternions.check_order(order), check_count(extra, "extra", 0)

    def split(self, rows: Array) -> tuple[Array, Array, Array]:
        """The positions, the quaternions with their scalar part last, and the extras."""
        return rows[..., :3], quaternions.scalar_last(rows[..., 3:7], self.order), rows[..., 7:]

    def join(self, position: Array, q: Array, extras: Array) -> Array:
        """The inverse of `split`."""
        return jnp.concatenate([position, quaternions.in_order(q, self.order), extras], -1)

    def blocks(self, n: int) -> np.ndarray:
        return np.array([0, 0, 0, 1, 1, 1, *range(2, n - 4)])

    def difference(self, a: Array, b: Array) -> Array:
        (x, p, u), (y, q, v) = self.split(a), self.split(b)
        return jnp.concatenate([x - y, quaternions.between(p, q), u - v], -1)

    def move(self, rows: Array, step: Array) -> Array:
        x, q, u = self.split(rows)
        turned = quaternions.multiply(quaternions.exp(step[..., 3:6]), q)
        return self.join(x + step[..., :3], turned, u + step[..., 6:])

    def carry(self, A: Array) -> Array:
        n = 6 + self.extra
        whole = jnp.broadcast_to(jnp.eye(n, dtype=A.dtype), (*A.shape[:-2], n, n))
        return whole.at[..., :3, :3].set(A).at[..., 3:6, 3:6].set(A)
