"""A model and a series, made ready for the passes over time."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkf.core import tuning
from jaxkf.core.linalg import Matrix
from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, first_failure, in_steps
from jaxkf.data.arrays import as_array
from jaxkf.data.labels import Labels
from jaxkf.data.time_axis import check_even, check_order
from jaxkf.kalman.model import Diagonal, StateSpaceModel, check_steps, full_shape, prior_of
from jaxkf.kalman.start import (
    Moments,
    advance,
    into_and_out,
    make_diffuse,
    natural_scale,
    proper_prior,
)
from jaxkf.kalman.step import Covariance
from jaxkf.kalman.system import Affine, measurement_of, needs_roots, transition_of

Method = Literal["auto", "sequential", "parallel"]

# On an accelerator, a series this long leaves a sequential loop waiting on its launches.
_LONG = 2048


class Steps(NamedTuple):
    """What each step reads. Here A, c and Q of row t lead *out of* step t."""

    A: Matrix
    c: Matrix
    Q: Covariance
    H: Matrix
    R: Covariance
    y: Matrix
    """The measurement less its offset, and 0 where it is missing."""
    observed: Matrix


class Problem(NamedTuple):
    """The steps and the first predicted state, with what reporting on them needs."""

    steps: Steps
    start: Moments
    measurement: Affine
    z: Matrix
    scale: Matrix | None
    """The natural size of each state, if any is diffuse."""
    units: Matrix | None
    """The same, for the diffuse states alone."""
    status: Status
    diagonal: bool
    """Whether the measurements' noises are declared independent."""


def as_measurements(z: Any) -> tuple[Any, float]:
    """The measurements as an array, and the relative rounding of the dtype they came in."""
    z = as_array(z, "z")
    return z, eps(z) if jnp.issubdtype(z.dtype, jnp.floating) else 0.0


def as_series(model: StateSpaceModel, z: Any) -> tuple[Any, float]:
    """As `as_measurements`, for a whole series."""
    if not isinstance(model, StateSpaceModel):
        raise ValueError(f"model must be a StateSpaceModel; got {type(model).__name__}.")
    check_spacing(model, Labels.of(z).index)
    return as_measurements(z)


def check_spacing(model: StateSpaceModel, index: Any, stack: int = 0, name: str = "z") -> None:
    """An index must be sorted. It must be evenly spaced too, unless the transition varies."""
    if index is not None:
        shapes = (full_shape(getattr(model, array), array) for array in ("A", "W", "Q"))
        varies = any(len(shape) > 2 + stack for shape in shapes)
        (check_order if varies else check_even)(index, name)


def choose(method: Method, steps: int) -> str:
    """The way to run the covariance recursion: "guarded" is parallel, or sequential if it fails."""
    if method not in ("auto", "sequential", "parallel"):
        raise ValueError(f'method must be "auto", "sequential" or "parallel"; got {method!r}.')
    if method != "auto":
        return method
    return "guarded" if tuning.should_run_in_parallel(steps, 1) else "sequential"


def series_shape(z: Array, m: int) -> tuple[int, int]:
    """Check the shape of a series of m measurements a step."""
    if not (z.ndim == 2 and z.shape[1] == m or z.ndim == 1 and m == 1):
        raise ValueError(
            f"z must have shape (T, {m}){' or (T,)' * (m == 1)}, one row for each step and one "
            f"column for each row of H; got {z.shape}. For many series, use jax.vmap."
        )
    if len(z) == 0:
        raise ValueError("z has no rows.")
    return len(z), m


def checked_measurements(z: Matrix) -> tuple[Matrix, Matrix, Status]:
    """The measurements with 0 for the missing ones, and 1 or 0 for observed or not."""
    observed = jnp.isfinite(z)
    status = failure(Cause.INFINITE, jnp.isinf(z).any((-3, -2, -1)), "z")
    return jnp.where(observed, z, 0), observed.astype(z.dtype), in_steps(status)


def scales(
    model: StateSpaceModel, transition: Affine, measurement: Affine
) -> tuple[Matrix | None, Matrix | None]:
    """The natural size of every state and of the diffuse ones, if there are any."""
    diffuse = prior_of(model).masks(transition.matrix.shape[-2])[0]
    if not diffuse.any():
        return None, None
    scale = natural_scale(transition, measurement)
    return scale, scale[np.flatnonzero(diffuse)]


def prepare(model: StateSpaceModel, z: Array, roots: bool = False) -> Problem:
    """Check a model and a series, and lay them out. float32 always carries roots."""
    m = check_steps(model, len(z) if z.ndim else 0, f"z of shape {z.shape}").m
    z, observed, z_status = checked_measurements(z.reshape(*series_shape(z, m), 1, 1))
    roots = roots or needs_roots(z)
    transition, transition_status = transition_of(model, roots)
    measurement, measurement_status = measurement_of(model, roots)
    first, (A, c, Q) = into_and_out(transition)
    proper, prior_status = proper_prior(model, first)
    scale, units = scales(model, transition, measurement)
    prior = prior_of(model)
    start = advance(proper, first) if prior.at == "before" else proper
    start = make_diffuse(start, prior.masks(len(start.x))[0], scale)
    H, d, R = measurement
    steps = Steps(A, c, Q, H, R, observed * (z - d), observed)
    status = first_failure(transition_status, measurement_status, prior_status, z_status)
    diagonal = isinstance(model.R, Diagonal) and model.U is None
    return Problem(steps, start, measurement, z, scale, units, status, diagonal)
