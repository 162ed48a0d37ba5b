"""Random paths, from the model alone or given measurements."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkf.core import limits
from jaxkf.core.limits import check_count, check_size
from jaxkf.core.linalg import Matrix, mm, square_root
from jaxkf.core.precision import as_key, compiled
from jaxkf.core.status import (
    Cause,
    Status,
    failure,
    first_failure,
    first_in_batch,
    nan_unless,
    raise_failure,
)
from jaxkf.data.arrays import optional_array
from jaxkf.kalman.model import StateSpaceModel, check_steps, prior_of, sizes
from jaxkf.kalman.problem import Method, as_series, series_shape
from jaxkf.kalman.recurrences import recur
from jaxkf.kalman.smoother import smooth
from jaxkf.kalman.start import first_row, into_and_out, proper_prior
from jaxkf.kalman.system import (
    Affine,
    checked,
    checked_covariance,
    measurement_of,
    transition_of,
)


def simulate(
    model: StateSpaceModel, steps: int, *, key: Any, start: Any = None, throw: bool = True
) -> tuple[Float[Array, "steps n"], Float[Array, "steps m"]]:
    """Draw the states and the measurements of `steps` steps.

    Args:
        model: the model.
        steps: T.
        key: a PRNG key.
        start: (n,), a known state to take the place of the prior, and so on the step before the
            first unless the prior has at="first". A model with diffuse states needs it.
        throw: raise `NumericalError` on failure; otherwise the result is NaN.

    >>> import jax, jaxkf as kf
    >>> model = kf.StateSpaceModel(A=2, H=1, Q=0, R=1, P0="diffuse")
    >>> kf.simulate(model, 3, key=jax.random.key(0), start=1)[0].ravel()
    array([2., 4., 8.])
    """
    steps, start = check_count(steps, "steps", most=limits.DRAWS), optional_array(start, "start")
    check_size(steps * sum(sizes(model)[:2]), f"steps={steps}")
    paths, status = _simulate(model, start, as_key(key), steps=steps)
    raise_failure(status, throw)
    return paths


def sample_posterior(
    model: StateSpaceModel,
    z: Any,
    *,
    key: Any,
    samples: int | None = None,
    method: Method = "auto",
    throw: bool = True,
) -> Float[Array, "*samples T n"]:
    """Draw a whole path of the states given the measurements: (T, n), or (samples, T, n).

    The other arguments are those of `log_likelihood`. A draw has a derivative where Q, R and P0
    are positive definite.
    """
    z, resolution = as_series(model, z)
    samples = None if samples is None else check_count(samples, "samples", most=limits.DRAWS)
    check_size((samples or 0) * math.prod(z.shape[:1]) * sizes(model).n, f"samples={samples}")
    paths, status = _sample(
        model, z, as_key(key), samples=samples, method=method, resolution=resolution
    )
    raise_failure(status, throw)
    return paths


def _draw(key: Array, cov: Matrix, *steps: int) -> Matrix:
    return mm(square_root(cov), jax.random.normal(key, (*steps, cov.shape[-2], 1, 1), cov.dtype))


def _perturbed(
    model: StateSpaceModel, key: Array, steps: int
) -> tuple[Matrix, Affine, Affine, Status]:
    """A draw of the prior's proper part, and the two maps with draws of noise in their offsets."""
    keys = iter(jax.random.split(key, 3))

    def noisy(affine: Affine, loading: str, noise: str) -> Affine:
        draw = _draw(
            next(keys), checked_covariance(getattr(model, noise), noise, False)[0].cov, steps
        )
        if getattr(model, loading) is not None:
            draw = mm(checked(getattr(model, loading), loading)[0], draw)
        return affine._replace(offset=affine.offset + draw)

    transition, transition_status = transition_of(model, False)
    measurement, measurement_status = measurement_of(model, False)
    (x, P), prior_status = proper_prior(model, first_row(transition))
    status = first_failure(transition_status, measurement_status, prior_status)
    x += _draw(next(keys), P.cov)
    return x, noisy(transition, "W", "Q"), noisy(measurement, "U", "R"), status


@compiled
def _simulate(
    model: StateSpaceModel, start: Array | None, key: Array, *, steps: int
) -> tuple[tuple[Array, Array], Status]:
    n, prior = check_steps(model, steps, f"{steps} steps").n, prior_of(model)
    if start is None and prior.masks(n)[0].any():
        raise ValueError(
            "A diffuse state has no distribution to draw from. Give simulate a start=."
        )
    if start is not None and (start.shape or (1,)) != (n,):
        raise ValueError(
            f"start must have shape {(n,)}, one entry for each state; got {start.shape}."
        )
    x, transition, (H, d, _), status = _perturbed(model, key, steps)
    if start is not None:
        x, start_status = checked(start, "start")
        status = first_failure(start_status, status)
    first, (A, c, _) = into_and_out(transition)
    if prior.at == "before":
        x = mm(first.matrix, x) + first.offset
    states = recur(A, c, x, parallel=False)[1]
    z = mm(H, states) + d
    status = first_failure(status, failure(Cause.OVERFLOW, ~jnp.isfinite(z)))
    return nan_unless(status.ok, (states[..., 0, 0], z[..., 0, 0])), status


@compiled
def _sample(
    model: StateSpaceModel, z: Array, key: Array, *, samples: int | None, **options: Any
) -> tuple[Array, Status]:
    T, _ = series_shape(z, sizes(model).m)
    check_steps(model, T, f"z of shape {z.shape}")

    def draw(key: Array) -> tuple[Array, Status]:
        # Move the prior mean and both offsets by draws of their noise. The smoothed mean of that
        # model is a draw from the posterior (Durbin and Koopman, 2002).
        x, transition, measurement, status = _perturbed(model, key, T)
        c, d = transition.offset[..., 0, 0], measurement.offset[..., 0, 0]
        found = smooth(
            model.replace(x0=x[:, 0, 0], state_offset=c, measurement_offset=d), z, **options
        )
        status = first_failure(status, found.status, failure(Cause.DIFFUSE, found.diffuse))
        return nan_unless(status.ok, found.mean), status

    if samples is None:
        return draw(key)
    paths, status = jax.vmap(draw)(jax.random.split(key, samples))
    return paths, first_in_batch(status)
