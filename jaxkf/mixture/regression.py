"""Gaussian mixture regression: equations 70, 71 and 75."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core import checks, tuning
from jaxkf.core.fast_primal import sequential_vmap
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.linalg import Matrix, mm, symmetric, tr, whiten
from jaxkf.core.precision import compiled
from jaxkf.core.status import Cause, Status, failure, first_failure
from jaxkf.mixture.samples import map_rows
from jaxkf.mixture.statistics import log_weights, normalize


class Regressions(NamedTuple):
    """Each component as a linear regression of its outputs on its whitened inputs.

    The matrices are (K, rows, columns, lanes), with the members of a stack in the lanes.
    """

    log_peaks: Array
    """The logarithm of each weighted density of the inputs at its mean, up to a constant."""
    input_mean: Matrix
    whitening: Matrix
    output_mean: Matrix
    slope: Matrix
    covs: Matrix
    """The covariance of the outputs given the inputs."""


def as_columns(value: Any, name: str) -> tuple[int, ...]:
    """Column numbers as a tuple, which can be a static option."""
    columns = np.atleast_1d(value)
    if columns.ndim != 1 or columns.dtype.kind not in "iu" or columns.size == 0:
        raise ValueError(f"{name} must list column numbers, such as (0,); got {value!r}.")
    return tuple(columns.tolist())


def _regressions(gmm: Any, inputs: tuple[int, ...]) -> tuple[Regressions, Status]:
    K, D = gmm.means.shape[-2:]
    given = np.array(inputs) % D
    outputs = np.setdiff1d(np.arange(D), given)
    if not (-D <= min(inputs) <= max(inputs) < D and 0 < len(outputs) == D - len(inputs)):
        raise ValueError(
            f"inputs must be distinct columns from 0 to {D - 1} that leave an output; got {inputs}."
        )
    lanes = lambda a, *shape: jnp.moveaxis(a.reshape(-1, K, *shape), 0, -1)  # noqa: E731
    means, covs = lanes(gmm.means, D, 1), lanes(gmm.covs, D, D)
    whitening, pivots = whiten(covs[:, given][:, :, given])
    slope = mm(covs[:, outputs][:, :, given], tr(whitening))
    log_det = jnp.log(jnp.where(pivots > 0, pivots, 1)).sum((1, 2))
    log_peaks = log_weights(lanes(gmm.weights)) - 0.5 * log_det
    rest = symmetric(covs[:, outputs][:, :, outputs] - mm(slope, tr(slope)))

    fits = Regressions(log_peaks, means[:, given], whitening, means[:, outputs], slope, rest)
    return fits, failure(Cause.NOT_DEFINITE, ~(pivots > 0), "covs")


@compiled
def regress(gmm: Any, t: Array, *, inputs: tuple[int, ...], summarize: Any) -> tuple[Any, Status]:
    """Condition on each query, and `summarize` the result by `components` or `single_gaussian`."""
    width = math.prod(t.shape[:-1] + gmm.means.shape[-2:]) + gmm.covs.size
    size = tuning.rows_per_chunk(width, t)
    return _regress(gmm, t, inputs=inputs, summarize=summarize, batch_size=size)


@sequential_vmap
def _regress(gmm: Any, t: Array, *, inputs: tuple[int, ...], summarize: Any) -> Any:
    stack, queries = gmm.weights.shape[:-1], t.shape[:-1]
    if t.shape[-1:] != (len(inputs),) or stack not in ((), queries):
        lead = ", ".join(map(str, stack)) or "..."
        raise ValueError(
            f"t must have shape ({lead}, {len(inputs)}), one column for each of inputs={inputs}; "
            f"got {t.shape}." + " For a vector of times, pass t[:, None]." * (t.ndim == 1)
        )
    gmm, gmm_status = gmm._checked(definite=False)
    fits, fits_status = _regressions(gmm, inputs)

    def condition(t: Float[Array, "I lanes"]) -> Any:
        whitened = mm(fits.whitening, t[:, None] - fits.input_mean)
        h, _ = normalize(fits.log_peaks - 0.5 * mm(tr(whitened), whitened)[:, 0, 0])
        return summarize(fits, h, whitened)

    rows = t.reshape(math.prod(queries), len(inputs))
    clean, query_status = checks.finite(rows, "the query", rows=True)
    results = condition(clean.T) if stack else map_rows(condition, clean, 2 * gmm.means.size)
    ok = gmm_status.ok & fits_status.ok & jnp.isfinite(rows).all(-1)
    overflow = failure(Cause.OVERFLOW, ~jnp.isfinite(jax.tree.leaves(results)[0]), "the query")

    def finish(a: Array) -> Array:
        a = jnp.where(jnp.expand_dims(ok, range(1, a.ndim)), a, jnp.nan)
        return a.reshape(*queries, *a.shape[1:])

    status = first_failure(gmm_status, fits_status, query_status, overflow)
    return jax.tree.map(finish, results), status


def components(fits: Regressions, h: Float[Array, "K c"], whitened: Matrix) -> tuple[Array, ...]:
    """The weights, means and covariances of (70), given h and the whitened queries."""
    means = fits.output_mean + mm(fits.slope, whitened)
    covs = jnp.broadcast_to(fits.covs, (*fits.covs.shape[:-1], h.shape[-1]))
    return h.T, jnp.moveaxis(means[:, :, 0], -1, 0), jnp.moveaxis(covs, -1, 0)


def single_gaussian(fits: Regressions, h: Float[Array, "K c"], whitened: Matrix) -> Gaussian:
    """The mean (71), and the covariance (75) taken about that mean so that nothing cancels."""
    mean = jnp.einsum("koc,kc->oc", fits.output_mean[:, :, 0], h)
    mean += jnp.einsum("koic,kic->oc", fits.slope, h[:, None] * whitened[:, :, 0])
    gaps = (fits.output_mean - mean[:, None] + mm(fits.slope, whitened))[:, :, 0]
    within = jnp.einsum("kc,kabc->cab", h, fits.covs)
    between = jnp.einsum("kac,kbc->cab", h[:, None] * gaps, gaps)
    return Gaussian(mean.T, within + (between + between.mT) / 2)
