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
from jaxkf.core.status import Cause, Status, failure, first_failure, nan_unless, value_or_raise
from jaxkf.data.arrays import optional_array
from jaxkf.kalman.matrices import dense
from jaxkf.kalman.model import StateSpaceModel, check_steps, prior_of, sizes
from jaxkf.kalman.problem import System, as_series, series_shape
from jaxkf.kalman.smoother import smooth
from jaxkf.kalman.solvers.choose import Method, propagate
from jaxkf.kalman.step import Affine
from jaxkf.kalman.system import checked, checked_covariance, into_and_out


def simulate(
    model: StateSpaceModel, steps: int, *, key: Any, start: Any = None, throw: bool = True
) -> tuple[Float[Array, "steps n"], Float[Array, "steps m"]]:
    """Draw a series of states and measurements from a model.

    Args:
        model: the model.
        steps: T, the length of the series.
        key: a PRNG key.
        start: (n,), a known state to take the place of the prior, and so on the step before the
            first unless the prior has at="first". A model with diffuse states needs it.
        throw: raise `NumericalError` on failure; otherwise the result is NaN.

    Returns:
        The states, (T, n), and the measurements, (T, m).

    >>> import jax, jaxkf as kf
    >>> model = kf.StateSpaceModel(A=2, H=1, Q=0, R=1, P0="diffuse")
    >>> kf.simulate(model, 3, key=jax.random.key(0), start=1)[0].ravel()
    array([2., 4., 8.])
    """
    steps, start = check_count(steps, "steps", most=limits.DRAWS), optional_array(start, "start")
    check_size(steps * sum(sizes(model)[:2]), f"steps={steps}")
    return value_or_raise(_simulate(model, start, as_key(key), steps=steps), throw)


def sample_posterior(
    model: StateSpaceModel,
    z: Any,
    *,
    key: Any,
    samples: int | None = None,
    method: Method = "auto",
    throw: bool = True,
) -> Float[Array, "*samples T n"]:
    """Draw whole paths of the states, given the measurements.

    A draw has a derivative where Q, R and P0 are positive definite.

    Args:
        model: the model.
        z: (T, m), or (T,) where m = 1. NaN marks a missing entry.
        key: a PRNG key.
        samples: how many paths to draw. By default it is one, with no axis of its own.
        method: as in `log_likelihood`.
        throw: raise `NumericalError` on failure; otherwise the result is NaN.

    Returns:
        The states, (T, n) or (samples, T, n).

    >>> import jax, jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=0, P0="diffuse")
    >>> paths = kf.sample_posterior(model, [1.0, None, 4.0], key=jax.random.key(0), samples=5)
    >>> paths.shape, paths[:, -1, 0].round(3)
    ((5, 3, 1), array([4., 4., 4., 4., 4.]))
    """
    z, resolution = as_series(model, z)
    samples = None if samples is None else check_count(samples, "samples", most=limits.DRAWS)
    check_size((samples or 0) * math.prod(z.shape[:1]) * sizes(model).n, f"samples={samples}")
    paths = _sample(model, z, as_key(key), samples=samples, method=method, resolution=resolution)
    return value_or_raise(paths, throw)


def _draw(key: Array, cov: Matrix, *steps: int) -> Matrix:
    return mm(square_root(cov), jax.random.normal(key, (*steps, cov.shape[-2], 1, 1), cov.dtype))


def _perturbed(
    model: StateSpaceModel, key: Array, steps: int
) -> tuple[Matrix, Affine, Affine, Status]:
    """A draw of the prior's proper part, and the two maps with draws of noise in their offsets."""
    system, keys = System.of(model, roots=False), jax.random.split(key, 3)

    def noisy(affine: Affine, key: Array, loading: str, noise: str) -> Affine:
        cov = checked_covariance(getattr(model, noise), noise, False)[0].cov
        draw = _draw(key, cov.dense(), steps)
        if getattr(model, loading) is not None:
            draw = mm(checked(getattr(model, loading), loading)[0], draw)
        return dense(affine._replace(offset=affine.offset + draw))

    x = system.prior.x + _draw(keys[0], system.prior.P.cov)
    transition = noisy(system.transition, keys[1], "W", "Q")
    return x, transition, noisy(system.measurement, keys[2], "U", "R"), system.status


@compiled
def _simulate(
    model: StateSpaceModel, start: Array | None, key: Array, *, steps: int
) -> tuple[tuple[Array, Array], Status]:
    n, prior = check_steps(model, steps, f"{steps} steps").n, prior_of(model)
    if start is None and prior.masks(n)[0].any():
        raise ValueError("A diffuse state has no distribution to draw from. Pass a start=.")
    if start is not None and (start.shape or (1,)) != (n,):
        raise ValueError(f"start must have shape {(n,)}, one for each state; got {start.shape}.")
    x, transition, (H, d, _), status = _perturbed(model, key, steps)
    if start is not None:
        x, start_status = checked(start, "start")
        status = first_failure(start_status, status)
    first, (A, c, _) = into_and_out(transition)
    if prior.at == "before":
        x = mm(first.matrix, x) + first.offset
    states = propagate(A, c, x)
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
        moved = model.replace(x0=x[:, 0, 0], state_offset=c, measurement_offset=d)
        smoothed = smooth(moved, z, **options)
        status = first_failure(status, smoothed.status, failure(Cause.DIFFUSE, smoothed.diffuse))
        return nan_unless(status.ok, smoothed.mean), status

    if samples is None:
        return draw(key)
    paths, status = jax.vmap(draw)(jax.random.split(key, samples))
    return paths, first_failure(status)
