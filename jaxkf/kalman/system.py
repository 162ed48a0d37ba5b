"""A model's transition and measurement as the filter reads them: checked, and laid out in lanes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkf.core import checks
from jaxkf.core.linalg import Matrix, mm, square_root, symmetric, tr
from jaxkf.core.status import Cause, Status, failure, first_failure, together
from jaxkf.kalman.matrices import Dense, DiagonalMatrix, Structured, dense, varies
from jaxkf.kalman.model import Diagonal, StateSpaceModel, full_shape, rank
from jaxkf.kalman.step import Affine, Cov


def needs_roots(like: Any) -> bool:
    """Whether arrays of this dtype take the square-root form."""
    return jax.tree.leaves(like)[0].dtype != jnp.float64


def checked(value: Array, name: str) -> tuple[Matrix, Status]:
    """A matrix or a vector of the model, as a matrix."""
    shape = full_shape(value, name)
    array, status = checks.finite(value.reshape(shape), name, rows=len(shape) > rank(name))
    return array.reshape(*shape, *(1,) * (3 - rank(name))), status


def _checked_matrix(value: Any, name: str) -> tuple[Structured, Status]:
    if not isinstance(value, Structured):
        array, status = checked(value, name)
        return Dense(array), status
    return _unless_failed(value, checked(value.dense()[..., 0], name)[1])


def _unless_failed(matrix: Structured, status: Status) -> tuple[Structured, Status]:
    return jax.tree.map(lambda a: jnp.where(status.ok, a, 0), matrix), status


def checked_covariance(value: Any, name: str, roots: bool) -> tuple[Cov, Status]:
    """A covariance of the model in its structure, with its root if asked."""
    shape = full_shape(value, name)
    if isinstance(value, Diagonal) or shape[-1] == 1:
        given = value.variances if isinstance(value, Diagonal) else value
        variances, status = checks.finite(given.reshape(shape[:-1]), name, rows=len(shape) > 2)
        negative = failure(Cause.NOT_SEMIDEFINITE, (variances < 0).any(-1), name)
        cov = DiagonalMatrix(jnp.where(variances < 0, 1, variances)[..., None, None])
        root = jax.tree.map(jnp.sqrt, lax.stop_gradient(cov)) if roots else None
        return Cov(cov, root), first_failure(status, negative)
    if isinstance(value, Structured):
        status = checks.covariance(value.dense()[..., 0], name)[1]
        cov = _unless_failed(jax.tree.map(symmetric, value), status)[0]
    else:
        array, status = checks.covariance(value, name)
        cov = Dense(array[..., None])
    root = Dense(square_root(lax.stop_gradient(cov.dense()))) if roots else None
    return Cov(cov, root), status


def affine_of(model: StateSpaceModel, names: tuple[str, ...], roots: bool) -> tuple[Affine, Status]:
    """The `TRANSITION`, with W Q W' for its noise, or the `MEASUREMENT`, with U R U'."""
    matrix, loading, noise, offset = (getattr(model, name) for name in names)
    parts = _checked_matrix(matrix, names[0]), checked_covariance(noise, names[2], roots)
    (matrix, noise), status = together(*parts)
    if offset is None:
        offset = jnp.zeros_like(jax.tree.leaves(matrix)[0], shape=(matrix.shape[-3], 1, 1))
    else:
        offset, offset_status = checked(offset, names[3])
        status = first_failure(status, offset_status)
    if loading is not None:
        (loading, loading_status), (cov, root) = checked(loading, names[1]), dense(noise)
        root = Dense(mm(lax.stop_gradient(loading), root)) if roots else None
        noise = Cov(Dense(mm(loading, cov, tr(loading))), root)
        status = first_failure(status, loading_status)
    return Affine(matrix, offset, noise), status


def into_and_out(transition: Affine) -> tuple[Affine, Affine]:
    """The transition into the first step, and those out of each step; the last is not used."""
    arrays, structure = jax.tree.flatten(transition)
    first, out = zip(*(_rotated(a) if varies(a) else (a, a) for a in arrays), strict=True)
    return dense(jax.tree.unflatten(structure, first)), jax.tree.unflatten(structure, out)


@jax.custom_jvp
def _rotated(a: Matrix) -> tuple[Matrix, Matrix]:
    rotated = a.at[(jnp.arange(len(a)) + 1) % len(a)].get(mode="promise_in_bounds")
    return rotated[-1], rotated


@_rotated.defjvp
def _rotated_jvp(primals: Any, tangents: Any) -> Any:
    # Written so that the gradient is a gather and a select, which need no copies of their own.
    a, order = tangents[0], jnp.arange(len(tangents[0]))
    first = jnp.where(order[:, None, None, None] == 0, a, 0).sum(0)
    places = jnp.zeros_like(a).at[(order - 1) % len(a)]
    return _rotated(*primals), (first, places.add(a, unique_indices=True, mode="promise_in_bounds"))
