"""Constrained parameters: whatever numbers an optimizer puts in them, they unwrap to valid values.

Each is a smooth function of unconstrained coordinates that reaches its boundary at a finite
point: a variance is a square, not an exponential. An optimum on the boundary is then an
ordinary one, and an optimizer finds no plateau on the way to it.
"""

import abc
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import paramax
from jax import lax
from jaxtyping import Array

from jaxkf.core import checks
from jaxkf.core.arrays import as_array, namespace
from jaxkf.core.linalg import square_root, triangularize
from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, nan_unless, raise_failure


class Parameter(paramax.AbstractUnwrappable):
    """A value held as coordinates: `raw`, times exp(`log_scale`) for those that have units."""

    raw: Any
    log_scale: Any

    reach: ClassVar[float] = math.inf
    """The longest step that means something in one coordinate."""

    @abc.abstractmethod
    def decode(self, coordinates: Array) -> Array:
        """The value at these coordinates."""

    def movable(self) -> np.ndarray:
        """Which coordinates are estimated."""
        return np.ones(np.shape(self.raw), bool)

    def coordinates(self) -> Array:
        moved = self.raw if self.log_scale is None else self.raw * jnp.exp(self.log_scale)
        return jnp.where(self.movable(), moved, lax.stop_gradient(self.raw))

    def unwrap(self) -> Array:
        return self.decode(self.coordinates())


def _floating(value: Any, name: str) -> Any:
    array = as_array(value, name)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def _require(holds: Any, message: str) -> None:
    """Check a starting value, unless it is traced: then a bad one gives NaN."""
    if not isinstance(holds, jax.core.Tracer) and not np.all(holds):
        raise ValueError(message)


def _by_size(coordinates: Any, size: Any) -> tuple[Any, Any]:
    size = namespace(size).where(size == 0, 1, size)
    return coordinates / size, namespace(size).log(size)


class Free(Parameter):
    """An unconstrained array. With `where`, only the entries marked True are estimated.

    >>> import jaxkf as kf
    >>> H = kf.Free([[1.0, 0.5]], where=[[False, True]])
    """

    where: tuple[bool, ...] | None = eqx.field(static=True)

    def __init__(self, value: Any, *, where: Any = None) -> None:
        self.raw, self.log_scale = _floating(value, "Free"), None
        mask = None if where is None else np.asarray(where)
        if mask is not None and (mask.dtype != bool or mask.shape != self.raw.shape):
            raise ValueError(
                f"A mask must hold booleans in the shape of its array, {self.raw.shape}; got "
                f"{mask.dtype} in shape {mask.shape}."
            )
        self.where = None if mask is None else tuple(mask.ravel().tolist())

    def movable(self) -> np.ndarray:
        return super().movable() if self.where is None else np.reshape(self.where, self.raw.shape)

    def decode(self, coordinates: Array) -> Array:
        return coordinates


class Loading(Free):
    """W or U: unconstrained, but with rows whose size is that of a standard deviation."""

    def __init__(self, value: Any, *, where: Any = None) -> None:
        super().__init__(value, where=where)
        self.log_scale = namespace(self.raw).zeros_like(
            self.raw[..., :1] if self.raw.ndim else self.raw
        )


class Positive(Free):
    """Numbers of 0 or more, such as variances. `where` is as for `Free`."""

    def __init__(self, value: Any, *, where: Any = None) -> None:
        super().__init__(value, where=where)
        value = self.raw
        _require((value >= 0) & (value < np.inf), "A Positive must start finite and not negative.")
        unit, self.log_scale = _by_size(value**0.5, value**0.5)
        self.raw = namespace(value).where(self.movable(), unit, value)

    def decode(self, coordinates: Array) -> Array:
        return jnp.where(self.movable(), coordinates**2, coordinates)


class Covariance(Parameter):
    """A symmetric positive semidefinite matrix, or a stack of them."""

    def __init__(self, value: Any, *, name: str = "covs") -> None:
        value = as_array(value, "Covariance")
        if value.ndim < 2 or value.shape[-1] != value.shape[-2]:
            raise ValueError(f"A Covariance must be a square matrix; got shape {value.shape}.")
        (self.raw, self.log_scale), status = _cholesky(value, name=name)
        raise_failure(status)

    def movable(self) -> np.ndarray:
        return np.tril(super().movable())

    def decode(self, coordinates: Array) -> Array:
        L = jnp.tril(coordinates)
        return jnp.matmul(L, L.mT, precision="highest")


@compiled
def _cholesky(cov: Array, *, name: str) -> tuple[tuple[Array, Array], Status]:
    cov, status = checks.covariance(cov, name)
    L = triangularize(square_root(cov[..., None]), cov.shape[-1]).L[..., 0]
    size = jnp.linalg.norm(L, axis=-1, keepdims=True)
    return nan_unless(status.ok, _by_size(jnp.tril(L), size)), status
