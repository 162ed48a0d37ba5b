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
    """Rows that are positions, in any number of dimensions.

    A step is the difference between two rows. It has n columns, as many as a row unless that holds
    a quaternion. Covariances and velocities have the columns of a step.
    """

    def difference(self, a: Array, b: Array) -> Array:
        """Compute the step from row b to row a.

        Args:
            a: rows, (..., columns).
            b: rows, (..., columns).

        Returns:
            The steps, (..., n). For poses, the rotation is a vector in the world's axes.
        """
        return a - b

    def move(self, rows: Array, step: Array) -> Array:
        """Move rows by a step. This is the inverse of `difference`.

        Args:
            rows: (..., columns).
            step: (..., n).

        Returns:
            The rows after the step, (..., columns).
        """
        return rows + step

    def _blocks(self, n: int) -> np.ndarray:
        """A label for each of a step's n columns. Columns in the same units share a label."""
        return np.zeros(n, int)

    def _step_matrix(self, A: Float[Array, "*stack d d"]) -> Float[Array, "*stack n n"]:
        """The matrix that takes a step from a frame with axes A into the world."""
        return A

    def _cumulative_steps(self, rows: Float[Array, "S columns"]) -> Float[Array, "S n"]:
        """The sum of the steps from the first row to each. It may turn past 180°."""
        steps = self.difference(rows, jnp.concatenate([rows[:1], rows[:-1]]))
        return jnp.cumsum(steps, axis=0)

    def _pooled(self, variances: Float[Array, "*stack n"]) -> Float[Array, "*stack n"]:
        """Each variance, averaged with the others that are in the same units."""
        labels = self._blocks(variances.shape[-1])
        same = labels[:, None] == labels
        return (variances[..., None] * jnp.asarray(same / same.sum(0), variances.dtype)).sum(-2)


class Pose(Layout):
    """Declares rows of a position (3), a unit quaternion (4) and `extra` channels, for `learn`.

    A covariance has 6 + `extra` columns: the position, a rotation vector in the world's axes, and
    the extra channels.

    Args:
        order: "wxyz" where the scalar part comes first, and "xyzw" where it comes last.
        extra: the number of further channels, such as a gripper's, which frames do not change.

    >>> import jaxkf as kf
    >>> kf.Pose(order="wxyz", extra=1)
    Pose(order='wxyz', extra=1)
    """

    order: Order = eqx.field(static=True)
    """The order of a quaternion's entries."""
    extra: int = eqx.field(static=True)
    """The number of channels after the quaternion."""

    def __init__(self, *, order: Order, extra: int = 0) -> None:
        self.order, self.extra = quaternions.check_order(order), check_count(extra, "extra", 0)

    def split(self, rows: Array) -> tuple[Array, Array, Array]:
        """Take rows apart.

        Args:
            rows: (..., 7 + extra).

        Returns:
            The positions, the quaternions with their scalar part last, and the extra channels.
        """
        return rows[..., :3], quaternions.scalar_last(rows[..., 3:7], self.order), rows[..., 7:]

    def join(self, position: Array, q: Array, extras: Array) -> Array:
        """Put rows together. This is the inverse of `split`.

        Args:
            position: (..., 3).
            q: quaternions with their scalar part last, (..., 4).
            extras: (..., extra).

        Returns:
            The rows, (..., 7 + extra).
        """
        return jnp.concatenate([position, quaternions.in_order(q, self.order), extras], -1)

    def difference(self, a: Array, b: Array) -> Array:
        (x, p, u), (y, q, v) = self.split(a), self.split(b)
        return jnp.concatenate([x - y, quaternions.between(p, q), u - v], -1)

    def move(self, rows: Array, step: Array) -> Array:
        x, q, u = self.split(rows)
        turned = quaternions.multiply(quaternions.exp(step[..., 3:6]), q)
        return self.join(x + step[..., :3], turned, u + step[..., 6:])

    def _blocks(self, n: int) -> np.ndarray:
        return np.array([0, 0, 0, 1, 1, 1, *range(2, n - 4)])

    def _step_matrix(self, A: Array) -> Array:
        n = 6 + self.extra
        identity = jnp.broadcast_to(jnp.eye(n, dtype=A.dtype), (*A.shape[:-2], n, n))
        return identity.at[..., :3, :3].set(A).at[..., 3:6, 3:6].set(A)
