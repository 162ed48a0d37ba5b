"""One pass over the samples, which checks them and finds their centre, scale and variance floor."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, failure_at, first_failure
from jaxkf.mixture.samples import Chunk, Dataset, Samples, reduce_chunks, row_of, stack_columns

# The least standard deviation of a component as a share of its column's, by the dtype's bytes.
_FLOOR = {4: 2e-6, 8: 1e-10}
# A constant column has no scale to take a share of, so it gets this variance.
_CONSTANT_VARIANCE = 1e-6


class DataSummary(NamedTuple):
    """The weights, mean and column variances of a set of samples."""

    total_weight: Float[Array, ""]
    max_weight: Float[Array, ""]
    mean: Float[Array, "P D"]
    variances: Float[Array, "P D"]

    def merge(self, other: "DataSummary") -> "DataSummary":
        """The summary of both sets together. Either may have no weight."""
        total, has_weight = self.total_weight + other.total_weight, self.total_weight > 0
        q = other.total_weight / jnp.where(total > 0, total, 1)
        gap = jnp.where(has_weight & (q > 0), other.mean - self.mean, 0)
        mean = jnp.where(has_weight, self.mean + q * gap, other.mean)
        variances = (1 - q) * (self.variances + q * gap**2) + q * other.variances
        return DataSummary(total, jnp.maximum(self.max_weight, other.max_weight), mean, variances)


def summarize(data: Dataset) -> tuple[DataSummary, Status]:
    """Summarize the samples, and check that they are finite and their weights valid."""
    X, weights, features, _ = data
    if (N := len(X)) == 0:
        raise ValueError("X has no rows.")
    total = jnp.asarray(N, X.dtype) if weights is None else weights.sum()
    bad_weights = ~jnp.isfinite(total) | (weights is not None and weights.min() < 0)
    total = jnp.where(bad_weights, 0, total)
    most = lax.stop_gradient(jnp.where(total > 0, 1 if weights is None else weights.max(), total))
    # With one of the samples as the origin, a constant column is exactly zero.
    i = 0 if weights is None else jnp.argmax(weights)
    origin = stack_columns(*row_of(lax.stop_gradient((X, features)), i))[0]
    origin, D = jnp.where(jnp.isfinite(origin), origin, 0), X.shape[-1]

    def measure(chunk: Chunk) -> tuple[Array, Array, Array]:
        # The first bad row of X and of the features is counted from the end, so that 0 means none.
        parts = chunk.finite[:, :D], chunk.finite[:, D:]
        from_end = [jnp.where(part.all((0, 1)), 0, N - chunk.rows).max() for part in parts]
        return chunk.x @ chunk.weights, chunk.x**2 @ chunk.weights, jnp.stack(from_end)

    def merge(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        return a[0] + b[0], a[1] + b[1], jnp.maximum(a[2], b[2])

    samples = Samples(data, origin, jnp.where(total > 0, most, 1))
    *sums, from_end = reduce_chunks(measure, samples, 2 * origin.size, merge)
    mean, square = (each * (most / jnp.where(total > 0, total, 1)) for each in sums)
    bad_row = jnp.where(from_end > 0, N - from_end, jnp.inf)
    status = first_failure(
        failure(Cause.NOT_WEIGHTS, bad_weights, "sample_weights"),
        failure_at(Cause.NOT_FINITE, bad_row[0], "X"),
        failure_at(Cause.NOT_FINITE, bad_row[1], "features"),
        failure(Cause.OVERFLOW, ~jnp.isfinite(square).all()),
    )
    return DataSummary(total, most, origin + mean, square - mean**2), status


class Ridge(NamedTuple):
    """The regularization that keeps a component's variances from collapsing to zero."""

    reg: Float[Array, ""]
    floor: Float[Array, "P D"]
    """The least variance that a component may have in each column; 0 if `reg` is 0."""
    variances: Float[Array, "P D"]
    """The variance of each column over all the samples, and 1 for a constant column."""

    def apply(self, variances: Float[Array, "K P D"]) -> Float[Array, "K P D"]:
        """The regularized variances."""
        return (1 + self.reg) * jnp.maximum(variances, self.floor)

    def negligible(self, variances: Float[Array, "K P D"]) -> Float[Array, "K P D"]:
        """For each variance, the conditional variance up to which its column is degenerate."""
        return jnp.maximum(_default_reg(variances) * variances, self.floor)


def _default_reg(like: Array) -> float:
    """A share that is enough to keep a singular covariance positive definite through rounding."""
    return max(1e-6, 100 * eps(like))


class Scaling(NamedTuple):
    """What a fit takes from all the samples, so that their units and origin do not matter."""

    total_weight: Float[Array, ""]
    max_weight: Float[Array, ""]
    centre: Float[Array, "P D"]
    ridge: Ridge

    @staticmethod
    def of(
        summary: DataSummary, status: Status, isotropic: bool, reg: Array | None = None
    ) -> tuple["Scaling", Status]:
        """The scaling for what `summarize` gave. With `isotropic`, a frame's columns share one."""
        total, most, centre, variances = summary
        constant = variances <= (eps(centre) * centre) ** 2
        if isotropic:
            pooled = jnp.where(constant, 0, variances).mean(-1, keepdims=True)
            variances = jnp.broadcast_to(pooled, centre.shape)
            constant = variances == 0
        share = _FLOOR[total.dtype.itemsize] ** 2
        floor = jnp.where(constant, _CONSTANT_VARIANCE, share * variances)
        reg = jnp.asarray(_default_reg(floor), floor.dtype) if reg is None else reg
        ridge = Ridge(reg, jnp.where(reg > 0, floor, 0), jnp.where(constant, 1, variances))
        status = first_failure(status, failure(Cause.NOT_WEIGHTS, total <= 0, "sample_weights"))
        total, most = jnp.where(total > 0, total, 1), jnp.where(total > 0, most, 1)
        return Scaling(total, most, lax.stop_gradient(centre), ridge), status

    def samples(self, data: Dataset) -> Samples:
        """The data, to be read about this centre."""
        return Samples(data, self.centre, self.max_weight)
