"""The normal distribution, as results hold it."""

import math
from statistics import NormalDist

from jaxtyping import Array, Float

from jaxkf.core.ownership import owned
from jaxkf.core.printing import Record

LOG_2PI = math.log(2 * math.pi)


class Gaussian(Record):
    """A normal distribution, or a stack of them along leading axes.

    >>> import numpy as np, jaxkf as kf
    >>> low, high = kf.Gaussian(np.array([10.0]), np.array([[4.0]])).interval(0.95)
    >>> low.round(2), high.round(2)
    (array([6.08]), array([13.92]))
    """

    mean: Float[Array, "*stack d"]
    """The mean."""
    cov: Float[Array, "*stack n n"]
    """The covariance. n is d, except that a pose's quaternion varies in only three directions."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", owned(self.mean))
        object.__setattr__(self, "cov", owned(self.cov))

    @property
    def std(self) -> Float[Array, "*stack n"]:
        """The standard deviation of each entry."""
        # A variance that is exactly zero can come out a rounding error below it.
        return self.cov.diagonal(axis1=-2, axis2=-1).clip(min=0) ** 0.5

    def interval(
        self, level: float = 0.95
    ) -> tuple[Float[Array, "*stack d"], Float[Array, "*stack d"]]:
        """The central interval of each entry.

        Args:
            level: the probability that the interval holds, between 0 and 1.

        Returns:
            The lower ends and the upper ends, each shaped like `mean`.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level}.")
        half = NormalDist().inv_cdf(0.5 + level / 2) * self.std
        return self.mean - half, self.mean + half
