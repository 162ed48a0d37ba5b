"""A model and a series, checked and made ready for a solver."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxkf.core import devices, tuning
from jaxkf.core.linalg import Matrix
from jaxkf.core.precision import eps
from jaxkf.core.status import Cause, Status, failure, first_failure, in_steps
from jaxkf.data.arrays import as_array
from jaxkf.data.labels import Labels
from jaxkf.data.time_axis import check_even, check_order
from jaxkf.kalman import diffuse
from jaxkf.kalman.accuracy import Accuracy, diagnose
from jaxkf.kalman.diffuse import Scales
from jaxkf.kalman.matrices import dense
from jaxkf.kalman.model import (
    MEASUREMENT,
    TRANSITION,
    StateSpaceModel,
    check_steps,
    full_shape,
    prior_of,
    sizes,
)
from jaxkf.kalman.prior import make_diffuse, natural_scale, proper_prior
from jaxkf.kalman.step import Affine, Cov, Moments, log_likelihood, predict
from jaxkf.kalman.system import affine_of, into_and_out, needs_roots


class System(NamedTuple):
    """A model whose values have been checked. Its matrices are structured, but for `first`."""

    transition: Affine
    first: Affine
    """The transition into the first step."""
    onward: Affine
    """The transition out of each step."""
    measurement: Affine
    prior: Moments
    """Without the diffuse states."""
    scales: Scales
    status: Status

    @staticmethod
    def of(model: StateSpaceModel, roots: bool) -> "System":
        """Check a model. With `roots`, every covariance carries its square root."""
        transition, transition_status = affine_of(model, TRANSITION, roots)
        measurement, measurement_status = affine_of(model, MEASUREMENT, roots)
        first, onward = into_and_out(transition)
        prior, prior_status = proper_prior(model, first)
        mask = prior_of(model).masks(len(prior.x))[0]
        scale = natural_scale(transition, measurement) if mask.any() else jnp.zeros_like(prior.x)
        status = in_steps(first_failure(transition_status, measurement_status, prior_status))
        return System(transition, first, onward, measurement, prior, Scales(scale, mask), status)


class Steps(NamedTuple):
    """What each step reads. Here A, c and Q of row t lead *out of* step t.

    A, H and the covariances are structured matrices, until a solver makes them `dense`.
    """

    A: Any
    c: Matrix
    Q: Cov
    H: Any
    R: Cov
    y: Matrix
    """The measurement less its offset, and 0 where it is missing."""
    observed: Matrix

    @property
    def covariance_inputs(self) -> tuple[Any, ...]:
        """A, Q, H, R and `observed`, which are all that the covariances depend on."""
        return self.A, self.Q, self.H, self.R, self.observed


class Likelihood(NamedTuple):
    """The log-likelihood that a solver found, and what is needed to judge it."""

    value: Matrix
    accuracy: Accuracy
    e: Matrix
    """The whitened innovations."""
    collinear: Matrix
    """1 if the value is lost to nearly collinear diffuse states."""

    @staticmethod
    def of(
        accuracy: Accuracy, e: Matrix, observed: Matrix
    ) -> tuple["Likelihood", diffuse.Posterior]:
        """Sum up a forward pass. It also gives what the data say of the diffuse states."""
        posterior, residuals = diffuse.solve(diffuse.as_rows(e), len(e))
        value = log_likelihood(accuracy.pivots, observed, residuals) + posterior.log_volume
        lost = diffuse.likelihood_lost(posterior, observed.sum((0, 1))).astype(value.dtype)
        accuracy = accuracy._replace(floor=accuracy.floor.max(0))
        return Likelihood(value, accuracy, e[..., -1:, :], lost), posterior


class Problem(NamedTuple):
    """The steps and the first predicted state, with the system and the series that they are of."""

    steps: Steps
    start: Moments
    system: System
    z: Matrix
    status: Status

    @staticmethod
    def of(model: StateSpaceModel, z: Array, roots: bool = False) -> "Problem":
        """Check a model and a series, and lay them out. float32 always carries roots."""
        m = check_steps(model, len(z) if z.ndim else 0, f"z of shape {z.shape}").m
        z, observed, z_status = checked_measurements(z.reshape(*series_shape(z, m), 1, 1))
        system = System.of(model, roots or needs_roots(z))
        prior, early = system.prior, prior_of(model).at == "before"
        start = make_diffuse(predict(prior, system.first) if early else prior, system.scales)
        H, d, R = system.measurement
        steps = Steps(*system.onward, H, R, observed * (z - d), observed)
        return Problem(steps, start, system, z, first_failure(system.status, z_status))

    def judge(self, likelihood: Likelihood, resolution: float) -> Status:
        """The status after a forward pass, for data whose relative rounding is `resolution`."""
        H, observed = dense(self.steps.H), self.steps.observed
        status = diagnose(likelihood.accuracy, likelihood.e, H, self.z, observed, resolution)
        collinear = failure(Cause.COLLINEAR, likelihood.collinear.any())
        return first_failure(self.status, status, collinear)


@devices.job_size.register
def _job_size(model: StateSpaceModel, *others: Any) -> float:
    """An accelerator is sure to be faster on one series only if its kernels take the model."""
    size = devices.job_size(None, model, *others)
    return size if size >= devices.LARGE_JOB and tuning.should_fuse(*sizes(model)[:2]) else 0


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
