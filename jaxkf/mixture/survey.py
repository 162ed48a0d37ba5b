"""One pass over the samples, which checks them and finds their centre and scale."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, failure_at, first_failure
from jaxkf.mixture.samples import Chunk, Data, Samples, add, columns, fold, row_of

# The least standard deviation of a component, as a share of its column's, by size of dtype.
_FLOOR = {4: 2e-6, 8: 1e-10}
_CONSTANT_VARIANCE = 1e-6


class Tally(NamedTuple):
    """The moments of some of the samples."""

    mass: Float[Array, ""]
    unit: Float[Array, ""]
    mean: Float[Array, "P D"]
    variances: Float[Array, "P D"]

    def merge(self, other: "Tally") -> "Tally":
        mass = self.mass + other.mass
        q = other.mass / jnp.where(mass > 0, mass, 1)
        gap = jnp.where((self.mass > 0) & (q > 0), other.mean - self.mean, 0)
        mean = jnp.where(self.mass > 0, self.mean + q * gap, other.mean)
        variances = (1 - q) * (self.variances + q * gap**2) + q * other.variances
        return Tally(mass, jnp.maximum(self.unit, other.unit), mean, variances)


def tally(data: Data) -> tuple[Tally, Status]:
    """Check the samples, and take their moments."""
    X, weights, features, _ = data
    if (N := len(X)) == 0:
        raise ValueError("X has no rows.")
    mass = jnp.asarray(N, X.dtype) if weights is None else weights.sum()
    unfit = ~jnp.isfinite(mass) | (weights is not None and weights.min() < 0)
    mass = jnp.where(unfit, 0, mass)
    unit = lax.stop_gradient(jnp.where(mass > 0, 1 if weights is None else weights.max(), mass))
    # Measured from one of its own values, a constant column is exactly zero.
    i = 0 if weights is None else jnp.argmax(weights)
    anchor = columns(*row_of(lax.stop_gradient((X, features)), i))[0]
    anchor, D = jnp.where(jnp.isfinite(anchor), anchor, 0), X.shape[-1]

    def measure(chunk: Chunk) -> tuple[tuple[Array, Array], Array]:
        parts = chunk.finite[:, :D], chunk.finite[:, D:]
        left = [jnp.where(part.all((0, 1)), 0, N - chunk.rows).max() for part in parts]
        return (chunk.x @ chunk.weights, chunk.x**2 @ chunk.weights), jnp.stack(left)

    samples = Samples(data, anchor, jnp.where(mass > 0, unit, 1))
    sums, left = fold(
        measure, samples, 2 * anchor.size, lambda a, b: (add(a[0], b[0]), jnp.maximum(a[1], b[1]))
    )
    mean, square = (total * (unit / jnp.where(mass > 0, mass, 1)) for total in sums)
    bad = jnp.where(left > 0, N - left, jnp.inf)
    status = first_failure(
        failure(Cause.NOT_WEIGHTS, unfit, "sample_weights"),
        failure_at(Cause.NOT_FINITE, bad[0], "X"),
        failure_at(Cause.NOT_FINITE, bad[1], "features"),
        failure(Cause.OVERFLOW, ~jnp.isfinite(square).all()),
    )
    return Tally(mass, unit, anchor + mean, square - mean**2), status


class Survey(NamedTuple):
    """What is known of the samples as a whole."""

    mass: Float[Array, ""]
    unit: Float[Array, ""]
    centre: Float[Array, "P D"]
    variances: Float[Array, "P D"]
    """Of each column, and 1 for a constant one."""
    floor: Float[Array, "P D"]
    """The least variance that a component may have in each column."""

    @staticmethod
    def of(found: Tally, status: Status, isotropic: bool) -> tuple["Survey", Status]:
        """With `isotropic`, a frame's columns share one scale."""
        mass, unit, centre, variances = found
        constant: Bool[Array, "P D"] = variances <= (eps(centre) * centre) ** 2
        if isotropic:
            pooled = jnp.where(constant, 0, variances).mean(-1, keepdims=True)
            variances = jnp.broadcast_to(pooled, centre.shape)
            constant = variances == 0
        floor = jnp.where(
            constant, _CONSTANT_VARIANCE, _FLOOR[mass.dtype.itemsize] ** 2 * variances
        )
        survey = Survey(
            jnp.where(mass > 0, mass, 1),
            jnp.where(mass > 0, unit, 1),
            lax.stop_gradient(centre),
            jnp.where(constant, 1, variances),
            floor,
        )
        return survey, first_failure(
            status, failure(Cause.NOT_WEIGHTS, mass <= 0, "sample_weights")
        )

    def samples(self, data: Data) -> Samples:
        return Samples(data, self.centre, self.unit)


class Ridge(NamedTuple):
    """What keeps a variance v from collapsing: it becomes (1 + reg) max(v, floor)."""

    reg: Float[Array, ""]
    floor: Float[Array, "P D"]
    variances: Float[Array, "P D"]
    """Those of the whole data."""

    @staticmethod
    def of(reg: Array | None, survey: Survey) -> "Ridge":
        reg = jnp.asarray(default_reg(survey.floor), survey.floor.dtype) if reg is None else reg
        return Ridge(reg, jnp.where(reg > 0, survey.floor, 0), survey.variances)

    def apply(self, variances: Float[Array, "K P D"]) -> Float[Array, "K P D"]:
        return (1 + self.reg) * jnp.maximum(variances, self.floor)

    def least(self, variances: Float[Array, "K P D"]) -> Float[Array, "K P D"]:
        """The part of each variance that is too small to count as a spread."""
        return jnp.maximum(default_reg(variances) * variances, self.floor)


def default_reg(like: Array) -> float:
    """Enough to keep a singular covariance positive definite through rounding."""
    return max(1e-6, 100 * eps(like))
