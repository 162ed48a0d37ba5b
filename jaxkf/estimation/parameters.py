"""Constrained parameters: whatever numbers an optimizer puts in them, they unwrap to valid values.

Each is a smooth function of unconstrained coordinates that reaches its boundary at a finite
point: a variance is a square, not an exponential. An optimum on the boundary is then an
ordinary one, and an optimizer finds no plateau on the way to it.
"""

import abc
import copy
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
from jaxkf.core.linalg import square_root, triangularize
from jaxkf.core.precision import compiled
from jaxkf.core.snapshot import Constant
from jaxkf.core.status import Status, nan_unless, raise_failure
from jaxkf.data.arrays import as_array, namespace, own_array, require
from jaxkf.data.labels import entry_names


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

    def on_boundary(self, coordinates: Array, tolerance: Array) -> Array:
        """Which entries of the value are on a boundary, given a tolerance for each coordinate."""
        return self.margin(coordinates) < tolerance

    def margin(self, coordinates: Array) -> Array:
        """How far each coordinate is from a boundary."""
        return jnp.full_like(coordinates, jnp.inf)

    def coordinates(self) -> Array:
        moved = self.raw if self.log_scale is None else self.raw * jnp.exp(self.log_scale)
        return jnp.where(self.movable(), moved, lax.stop_gradient(self.fixed_entries()))

    def fixed_entries(self) -> Any:
        """An array that holds the coordinates that are not estimated, at their places."""
        return self.raw

    def unwrap(self) -> Array:
        return _value(self)


@compiled
def _value(parameter: Parameter) -> Array:
    return parameter.decode(parameter.coordinates())


def _floating(value: Any, name: str) -> Any:
    array = own_array(value, name)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def _by_size(coordinates: Any, size: Any) -> tuple[Any, Any]:
    size = namespace(size).where(size == 0, 1, size)
    return coordinates / size, namespace(size).log(size)


class Free(Parameter):
    """An unconstrained array. With `where`, only the entries marked True are estimated.

    >>> import jaxkf as kf
    >>> H = kf.Free([[1.0, 0.5]], where=[[False, True]])
    """

    where: tuple[bool, ...] | None = eqx.field(static=True)
    # An optimizer may move any leaf, even one with a zero gradient, as weight decay does. So the
    # fixed entries are read from a static copy. A traced array cannot be static: it is divided by
    # `unit` instead, a leaf that starts at 1 and decays as it does.
    held: Constant | None = eqx.field(static=True)
    unit: Any
    names: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(self, value: Any, *, where: Any = None) -> None:
        self.raw, self.log_scale = _floating(value, "Free"), None
        self.names = entry_names(value)
        mask = None if where is None else np.asarray(where)
        if mask is not None and (mask.dtype != bool or mask.shape != self.raw.shape):
            raise ValueError(
                f"A mask must hold booleans in the shape of its array, {self.raw.shape}; got "
                f"{mask.dtype} in shape {mask.shape}."
            )
        self.where = None if mask is None else tuple(mask.ravel().tolist())
        self.held, self.unit = _held(self)

    def fixed_entries(self) -> Any:
        if self.held is not None:
            return self.held.array.astype(self.raw.dtype)
        return self.raw if self.unit is None else self.raw / self.unit

    def movable(self) -> np.ndarray:
        return super().movable() if self.where is None else np.reshape(self.where, self.raw.shape)

    def decode(self, coordinates: Array) -> Array:
        return coordinates


def _held(parameter: Free) -> tuple[Constant | None, Any]:
    if parameter.movable().all():
        return None, None
    if isinstance(parameter.raw, jax.core.Tracer):
        return None, jnp.ones((), parameter.raw.dtype)
    return Constant(np.where(parameter.movable(), 0, parameter.raw)), None


def with_fixed_as_leaves(tree: Any) -> Any:
    """The tree with its fixed entries in plain leaves, so that other values compile nothing."""

    def released(node: Any) -> Any:
        if not isinstance(node, Free) or node.held is None and node.unit is None:
            return node
        raw = namespace(node.raw).where(node.movable(), node.raw, node.fixed_entries())
        node = copy.copy(node)
        for name, value in ("raw", raw), ("held", None), ("unit", None):
            object.__setattr__(node, name, value)
        return node

    return jax.tree.map(released, tree, is_leaf=lambda node: isinstance(node, Free))


class Fixed(Free):
    """An array that is not estimated."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)

    def movable(self) -> np.ndarray:
        return np.zeros(np.shape(self.raw), bool)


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
        require((value >= 0) & (value < np.inf), "A Positive must start finite and not negative.")
        unit, self.log_scale = _by_size(value**0.5, value**0.5)
        self.raw = namespace(value).where(self.movable(), unit, value)

    def decode(self, coordinates: Array) -> Array:
        return jnp.where(self.movable(), coordinates**2, coordinates)

    def margin(self, coordinates: Array) -> Array:
        return jnp.abs(coordinates)


class Weights(Free):
    """Numbers of 0 or more that sum to 1."""

    def __init__(self, value: Any) -> None:
        super().__init__(_floating(value, "weights") ** 0.5)

    def decode(self, coordinates: Array) -> Array:
        return coordinates**2 / (coordinates**2).sum(-1, keepdims=True)


class _Angles(Parameter):
    """Coordinates whose sines, from −1 to 1, give the value."""

    reach = 0.5

    def margin(self, coordinates: Array) -> Array:
        return jnp.abs(jnp.cos(coordinates))


class Bounded(_Angles):
    """Numbers from `low` to `high`, which are plain finite numbers."""

    low: float = eqx.field(static=True)
    high: float = eqx.field(static=True)

    def __init__(self, value: Any, low: float, high: float) -> None:
        value, self.low, self.high = _floating(value, "Bounded"), float(low), float(high)
        require(
            -np.inf < low < high < np.inf, f"Bounded needs finite low < high; got {low}, {high}."
        )
        require((value >= low) & (value <= high), f"A Bounded must start from {low} to {high}.")
        self.raw = namespace(value).arcsin(2 * (value - self.low) / (self.high - self.low) - 1)
        self.log_scale = None

    def decode(self, coordinates: Array) -> Array:
        share = (1 + jnp.sin(coordinates)) / 2
        return jnp.clip(self.low + (self.high - self.low) * share, self.low, self.high)


class StationaryAR(_Angles):
    """Coefficients (p,) of a stationary x[t] = a[0] x[t-1] + ... + a[p-1] x[t-p] + noise.

    The coordinates are the arcsines of its partial autocorrelations (Monahan, 1984).
    """

    sign: ClassVar[int] = 1

    def __init__(self, value: Any) -> None:
        a, name = self.sign * _floating(value, type(self).__name__), type(self).__name__
        if a.ndim != 1 or a.size == 0:
            raise ValueError(f"{name} takes a vector of coefficients; got shape {a.shape}.")
        partial = []
        while a.size:
            require(abs(a[-1]) < 1, f"{name} must start with its roots outside the unit circle.")
            partial.insert(0, a[-1])
            a = (a[:-1] + a[-1] * a[:-1][::-1]) / (1 - a[-1] ** 2)
        self.raw, self.log_scale = namespace(a).arcsin(namespace(a).stack(partial)), None

    def decode(self, coordinates: Array) -> Array:
        partial = jnp.sin(coordinates)
        a = partial[:1]
        for k in range(1, len(partial)):
            a = jnp.append(a - partial[k] * a[::-1], partial[k])
        return self.sign * a

    def on_boundary(self, coordinates: Array, tolerance: Array) -> Array:
        return jnp.full(coordinates.shape, super().on_boundary(coordinates, tolerance).any())


class InvertibleMA(StationaryAR):
    """Coefficients (q,) of an invertible w[t] + b[0] w[t-1] + ... + b[q-1] w[t-q]."""

    sign = -1

    def __init__(self, value: Any) -> None:
        super().__init__(value)


class Covariance(Parameter):
    """A symmetric positive semidefinite matrix, or a stack of them. Errors call it `name`."""

    def __init__(self, value: Any, *, name: str = "Covariance") -> None:
        value = as_array(value, "Covariance")
        if value.ndim < 2 or value.shape[-1] != value.shape[-2]:
            raise ValueError(f"A Covariance must be a square matrix; got shape {value.shape}.")
        (self.raw, self.log_scale), status = _cholesky(value)
        raise_failure(status, array=name)

    def movable(self) -> np.ndarray:
        return np.tril(super().movable())

    def decode(self, coordinates: Array) -> Array:
        L = jnp.tril(coordinates)
        return jnp.matmul(L, L.mT, precision="highest")

    def margin(self, coordinates: Array) -> Array:
        return jnp.where(np.eye(coordinates.shape[-1], dtype=bool), jnp.abs(coordinates), jnp.inf)

    def on_boundary(self, coordinates: Array, tolerance: Array) -> Array:
        singular = super().on_boundary(coordinates, tolerance).any((-2, -1), keepdims=True)
        return jnp.broadcast_to(singular, coordinates.shape)


@compiled
def _cholesky(cov: Array) -> tuple[tuple[Array, Array], Status]:
    cov, status = checks.covariance(cov, "covs")
    L = triangularize(square_root(cov[..., None]), cov.shape[-1]).L[..., 0]
    size = jnp.linalg.norm(L, axis=-1, keepdims=True)
    return nan_unless(status.ok, _by_size(jnp.tril(L), size)), status
