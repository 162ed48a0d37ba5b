"""A model in the form that the recursions read: checked, dense, and laid out in lanes.

A constant array is (rows, columns, lanes), and a time-varying one has time before that.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkf.core import checks
from jaxkf.core.linalg import Matrix, eye, mm, square_root, tr
from jaxkf.core.status import Cause, Status, failure, first_failure, in_steps
from jaxkf.kalman.model import (
    MEASUREMENT,
    TRANSITION,
    Diagonal,
    StateSpaceModel,
    full_shape,
    rank,
)
from jaxkf.kalman.step import Covariance


class Affine(NamedTuple):
    """A noisy affine map, x → matrix x + offset + noise: a transition or a measurement."""

    matrix: Matrix
    offset: Matrix
    noise: Covariance


def needs_roots(like: Array) -> bool:
    """Whether arrays of this dtype take the square-root form."""
    return like.dtype != jnp.float64


def checked(value: Array, name: str) -> tuple[Matrix, Status]:
    """A matrix or vector of the model, as a matrix."""
    shape = full_shape(value, name)
    array, status = checks.finite(value.reshape(shape), name, rows=len(shape) > rank(name))
    return array.reshape(*shape, *(1,) * (3 - rank(name))), in_steps(status)


def checked_covariance(value: Any, name: str, roots: bool) -> tuple[Covariance, Status]:
    """A covariance of the model, with its root if asked."""
    shape = full_shape(value, name)
    if isinstance(value, Diagonal) or shape[-1] == 1:
        given = value.variances if isinstance(value, Diagonal) else value
        variances, status = checks.finite(given.reshape(shape[:-1]), name, rows=len(shape) > 2)
        negative = failure(Cause.NOT_SEMIDEFINITE, (variances < 0).any(-1), name)
        cov = eye(shape[-1], given) * jnp.where(variances < 0, 1, variances)[..., None, None]
        root = jnp.sqrt(lax.stop_gradient(cov)) if roots else None
        return Covariance(cov, root), in_steps(first_failure(status, negative))
    cov, status = checks.covariance(value, name)
    cov = cov[..., None]
    return Covariance(cov, square_root(lax.stop_gradient(cov)) if roots else None), in_steps(status)


def _affine(model: StateSpaceModel, names: tuple[str, ...], roots: bool) -> tuple[Affine, Status]:
    matrix_name, loading_name, noise_name, offset_name = names
    matrix, status = checked(getattr(model, matrix_name), matrix_name)
    noise, noise_status = checked_covariance(getattr(model, noise_name), noise_name, roots)
    statuses = [status, noise_status]
    offset = jnp.zeros((matrix.shape[-3], 1, 1), matrix.dtype)
    if getattr(model, offset_name) is not None:
        offset, status = checked(getattr(model, offset_name), offset_name)
        statuses.append(status)
    if getattr(model, loading_name) is not None:
        loading, status = checked(getattr(model, loading_name), loading_name)
        statuses.append(status)
        root = None if noise.root is None else mm(lax.stop_gradient(loading), noise.root)
        noise = Covariance(mm(loading, noise.cov, tr(loading)), root)
    return Affine(matrix, offset, noise), first_failure(*statuses)


def transition_of(model: StateSpaceModel, roots: bool) -> tuple[Affine, Status]:
    """A, the state offset and W Q W'."""
    return _affine(model, TRANSITION, roots)


def measurement_of(model: StateSpaceModel, roots: bool) -> tuple[Affine, Status]:
    """H, the measurement offset and U R U'."""
    return _affine(model, MEASUREMENT, roots)


def varies(array: Matrix) -> bool:
    """Whether an array has a time axis."""
    return array.ndim == 4
