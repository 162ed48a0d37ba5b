"""Gaussian mixture regression: eqs. 70, 71 and 75."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core import checks, tuning
from jaxkf.core.fast_primal import sequential_vmap
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.linalg import Matrix, mm, symmetric, tr, whiten
from jaxkf.core.status import Cause, Status, failure, first_failure
from jaxkf.mixture.moments import log_weights, normalize
from jaxkf.mixture.samples import map_rows

T = TypeVar("T")


class _Lines(NamedTuple):
    """Each component as a regression of its outputs on its whitened inputs."""

    log_scale: Array
    input_mean: Matrix
    W: Matrix
    output_mean: Matrix
    slope: Matrix
    covs: Matrix


class Conditional(NamedTuple):
    """The mixture of the outputs given each query (70), with the queries in the lanes."""

    h: Float[Array, "K lanes"]
    white: Float[Array, "K I 1 lanes"]
    lines: _Lines


def as_columns(value: Any, name: str) -> tuple[int, ...]:
    """Column numbers, as a static option."""
    columns = np.atleast_1d(value)
    if columns.ndim != 1 or columns.dtype.kind not in "iu" or columns.size == 0:
        raise ValueError(f"{name} must list column numbers, such as (0,); got {value!r}.")
    return tuple(columns.tolist())


def _split(inputs: tuple[int, ...], D: int) -> tuple[np.ndarray, np.ndarray]:
    columns = np.array(inputs)
    others = np.setdiff1d(np.arange(D), columns % D)
    if not (-D <= min(inputs) <= max(inputs) < D and 0 < len(others) == D - len(inputs)):
        raise ValueError(
            f"inputs must be distinct columns from 0 to {D - 1} that leave an output; got {inputs}."
        )
    return columns % D, others


def _lines(mixture: Any, inputs: tuple[int, ...]) -> tuple[_Lines, Status]:
    K, D = mixture.means.shape[-2:]
    given, asked = _split(inputs, D)
    lanes = lambda a, *shape: jnp.moveaxis(a.reshape(-1, K, *shape), 0, -1)  # noqa: E731
    means, covs = lanes(mixture.means, D, 1), lanes(mixture.covs, D, D)
    W, pivots = whiten(covs[:, given][:, :, given])
    slope = mm(covs[:, asked][:, :, given], tr(W))
    log_det = jnp.log(jnp.where(pivots > 0, pivots, 1)).sum((1, 2))
    log_scale = log_weights(lanes(mixture.weights)) - 0.5 * log_det
    rest = symmetric(covs[:, asked][:, :, asked] - mm(slope, tr(slope)))
    status = failure(Cause.NOT_DEFINITE, ~(pivots > 0), "covs")
    return _Lines(log_scale, means[:, given], W, means[:, asked], slope, rest), status


def _conditional(lines: _Lines, t: Float[Array, "I lanes"]) -> Conditional:
    white = mm(lines.W, t[:, None] - lines.input_mean)
    h, _ = normalize(lines.log_scale - 0.5 * mm(tr(white), white)[:, 0, 0])
    return Conditional(h, white, lines)


def regress(
    mixture: Any, t: Array, inputs: tuple[int, ...], summary: Callable[[Conditional], T]
) -> tuple[T, Status]:
    """A summary of the conditional mixture at each query. It puts the queries first."""
    width = math.prod(t.shape[:-1] + mixture.means.shape[-2:]) + mixture.covs.size
    return _regress(
        mixture, t, inputs=inputs, summary=summary, batch_size=tuning.rows_per_chunk(width, t)
    )


@sequential_vmap
def _regress(mixture: Any, t: Array, *, inputs: tuple[int, ...], summary: Any) -> Any:
    stack, queries = mixture.weights.shape[:-1], t.shape[:-1]
    if t.shape[-1:] != (len(inputs),) or stack not in ((), queries):
        lead = ", ".join(map(str, stack)) or "..."
        raise ValueError(
            f"t must have shape ({lead}, {len(inputs)}), one column for each of inputs={inputs}; "
            f"got {t.shape}." + " For a vector of times, pass t[:, None]." * (t.ndim == 1)
        )
    mixture, mixture_status = mixture._checked(definite=False)
    lines, lines_status = _lines(mixture, inputs)
    rows = t.reshape(math.prod(queries), len(inputs))
    clean, query_status = checks.finite(rows, "the query", rows=True)
    if stack:
        found = summary(_conditional(lines, clean.T))
    else:
        width = 2 * mixture.means.size
        found = map_rows(lambda t: summary(_conditional(lines, t)), clean, width)
    ok = mixture_status.ok & lines_status.ok & jnp.isfinite(rows).all(-1)
    overflow = failure(Cause.OVERFLOW, ~jnp.isfinite(jax.tree.leaves(found)[0]), "the query")

    def finish(a: Array) -> Array:
        a = jnp.where(jnp.expand_dims(ok, range(1, a.ndim)), a, jnp.nan)
        return a.reshape(*queries, *a.shape[1:])

    status = first_failure(mixture_status, lines_status, query_status, overflow)
    return jax.tree.map(finish, found), status


def components(found: Conditional) -> tuple[Array, Array, Array]:
    """The weights, means and covariances of (70)."""
    h, white, lines = found
    means = lines.output_mean + mm(lines.slope, white)
    covs = jnp.broadcast_to(lines.covs, (*lines.covs.shape[:-1], h.shape[-1]))
    return h.T, jnp.moveaxis(means[:, :, 0], -1, 0), jnp.moveaxis(covs, -1, 0)


def single_gaussian(found: Conditional) -> Gaussian:
    """The mean (71) and the covariance (75), taken about that mean so that nothing cancels."""
    h, white, lines = found
    mean = jnp.einsum("koc,kc->oc", lines.output_mean[:, :, 0], h)
    mean += jnp.einsum("koic,kic->oc", lines.slope, h[:, None] * white[:, :, 0])
    gaps = (lines.output_mean - mean[:, None] + mm(lines.slope, white))[:, :, 0]
    within = jnp.einsum("kc,kabc->cab", h, lines.covs)
    between = jnp.einsum("kac,kbc->cab", h[:, None] * gaps, gaps)
    return Gaussian(mean.T, within + (between + between.mT) / 2)
