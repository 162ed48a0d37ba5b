"""Constrained parameters: whatever numbers an optimizer puts in them, they unwrap to valid values.

Each is a smooth function of unconstrained coordinates that reaches its boundary at a finite
point: a variance is a square, not an exponential. An optimum on the boundary is then an
ordinary stationary point, and an optimizer meets no plateau on the way to it.

Users only construct and unwrap parameters. The methods with an underscore serve `coordinates.py`.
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
from jaxtyping import Array, Bool, Float

from jaxkf.core import checks
from jaxkf.core.linalg import square_root, triangularize
from jaxkf.core.precision import compiled
from jaxkf.core.snapshot import Constant
from jaxkf.core.status import Status, nan_unless, raise_failure
from jaxkf.data.arrays import as_array, namespace, own_array, require
from jaxkf.data.labels import entry_names


class Parameter(paramax.AbstractUnwrappable):
    """A value that is held as unconstrained coordinates, `raw * exp(log_scale)`.

    Coordinates that are standard deviations have a `log_scale`, so that an optax optimizer can
    change their order of magnitude in a few steps. For all others it is None.
    """

    raw: Any
    log_scale: Any

    max_step: ClassVar[float] = math.inf
    """The longest useful step in one coordinate. It is finite for angles, which are periodic."""

    @abc.abstractmethod
    def _decode(self, coordinates: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """The constrained value at these coordinates."""

    def _movable(self) -> Bool[np.ndarray, "..."]:
        """Which coordinates are estimated."""
        return np.ones(np.shape(self.raw), bool)

    def _on_boundary(self, coordinates: Array, tolerance: Array) -> Array:
        """Which entries of the value are on a boundary, given a tolerance for each coordinate."""
        return self._margin(coordinates) < tolerance

    def _margin(self, coordinates: Array) -> Array:
        """How far each coordinate is from a boundary."""
        return jnp.full_like(coordinates, jnp.inf)

    def _coordinates(self) -> Array:
        """The current coordinates. No gradient reaches those that are fixed."""
        scaled = self.raw if self.log_scale is None else self.raw * jnp.exp(self.log_scale)
        return jnp.where(self._movable(), scaled, lax.stop_gradient(self._fixed_entries()))

    def _fixed_entries(self) -> Any:
        """An array in the shape of `raw` that is correct wherever a coordinate is fixed."""
        return self.raw

    def unwrap(self) -> Array:
        """Compute the value of this parameter. `kf.unwrap` does so for a whole tree.

        Returns:
            The constrained value, in the shape of the starting value.
        """
        return _value(self)


@compiled
def _value(parameter: Parameter) -> Array:
    return parameter._decode(parameter._coordinates())


def _floating(value: Any, name: str) -> Any:
    array = own_array(value, name)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def _split_scale(coordinates: Any, size: Any) -> tuple[Any, Any]:
    """Split coordinates of about this size into `raw` and `log_scale`."""
    size = namespace(size).where(size == 0, 1, size)
    return coordinates / size, namespace(size).log(size)


class Free(Parameter):
    """An unconstrained array, of which some entries may be held fixed.

    Args:
        value: the starting value, of any shape.
        where: booleans in the shape of `value`, True for the entries to estimate. By default all
            are estimated.

    >>> import jaxkf as kf
    >>> print(kf.unwrap(kf.Free([[1.0, 0.5]], where=[[False, True]])))
    [[1.  0.5]]
    """

    where: tuple[bool, ...] | None = eqx.field(static=True)
    constant: Constant | None = eqx.field(static=True)
    """A static copy of the fixed entries. Weight decay would shrink them in the leaf `raw`."""
    decay: Any
    """Takes the place of `constant` for a traced value, which cannot be static. This leaf starts at
    1 and decays just as `raw` does, so `raw / decay` gives the fixed entries back."""
    names: tuple[str, ...] | None = eqx.field(static=True)
    """The names of the entries, if the value was a pandas object with names."""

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
        self.constant = self.decay = None
        if (movable := self._movable()).all():
            return
        if isinstance(self.raw, jax.core.Tracer):
            self.decay = jnp.ones((), self.raw.dtype)
        else:
            self.constant = Constant(np.where(movable, 0, self.raw))

    def _fixed_entries(self) -> Any:
        if self.constant is not None:
            return self.constant.array.astype(self.raw.dtype)
        return self.raw if self.decay is None else self.raw / self.decay

    def _movable(self) -> np.ndarray:
        return super()._movable() if self.where is None else np.reshape(self.where, self.raw.shape)

    def _decode(self, coordinates: Array) -> Array:
        return coordinates


def with_fixed_as_leaves(tree: Any) -> Any:
    """Move the fixed entries of a tree's parameters from static fields back into `raw`.

    Static values are part of a compiled program, so each new fixed value would compile it again.
    `fit` puts the fixed entries back itself, and so does not need the static copy.
    """

    def convert(node: Any) -> Any:
        if not isinstance(node, Free) or node.constant is None and node.decay is None:
            return node
        raw = namespace(node.raw).where(node._movable(), node.raw, node._fixed_entries())
        node = copy.copy(node)
        vars(node).update(raw=raw, constant=None, decay=None)
        return node

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, Free))


class Fixed(Free):
    """An array that is not estimated.

    Args:
        value: the value that it keeps, of any shape.

    >>> import jaxkf as kf
    >>> noiseless = kf.models.local_level().with_params({"noise.variance": kf.Fixed(0.0)})
    """

    def __init__(self, value: Any) -> None:
        super().__init__(value)

    def _movable(self) -> np.ndarray:
        return np.zeros(np.shape(self.raw), bool)


class Loading(Free):
    """A noise loading, W or U. It is unconstrained, but each row scales as a standard deviation."""

    def __init__(self, value: Any, *, where: Any = None) -> None:
        super().__init__(value, where=where)
        column = self.raw[..., :1] if self.raw.ndim else self.raw
        self.log_scale = namespace(column).zeros_like(column)


class Positive(Free):
    """Numbers of 0 or more, such as variances. Their coordinates are their square roots.

    Args:
        value: the starting value, of any shape.
        where: booleans in the shape of `value`, True for the entries to estimate. By default all
            are estimated.

    >>> import jaxkf as kf
    >>> print(kf.unwrap(kf.Positive([4.0, 0.0])).round(6))
    [4. 0.]
    """

    def __init__(self, value: Any, *, where: Any = None) -> None:
        super().__init__(value, where=where)
        value = self.raw
        require((value >= 0) & (value < np.inf), "A Positive must start finite and not negative.")
        unit, self.log_scale = _split_scale(value**0.5, value**0.5)
        self.raw = namespace(value).where(self._movable(), unit, value)

    def _decode(self, coordinates: Array) -> Array:
        return jnp.where(self._movable(), coordinates**2, coordinates)

    def _margin(self, coordinates: Array) -> Array:
        return jnp.abs(coordinates)


class Weights(Free):
    """The weights of a mixture: numbers of 0 or more that sum to 1."""

    def __init__(self, value: Any) -> None:
        super().__init__(_floating(value, "weights") ** 0.5)

    def _decode(self, coordinates: Array) -> Array:
        return coordinates**2 / (coordinates**2).sum(-1, keepdims=True)


class _Angles(Parameter):
    """A parameter whose coordinates are angles. Their sines, from −1 to 1, give the value."""

    max_step = 0.5

    def _margin(self, coordinates: Array) -> Array:
        return jnp.abs(jnp.cos(coordinates))


class Bounded(_Angles):
    """Numbers in a closed interval, such as a damping factor.

    Args:
        value: the starting value, of any shape.
        low: the least value, a finite Python number.
        high: the greatest value, a finite Python number.

    >>> import jaxkf as kf
    >>> print(kf.unwrap(kf.Bounded(0.9, 0, 1)).round(6))
    0.9
    """

    low: float = eqx.field(static=True)
    high: float = eqx.field(static=True)

    def __init__(self, value: Any, low: float, high: float) -> None:
        value, self.low, self.high = _floating(value, "Bounded"), float(low), float(high)
        ordered = -np.inf < low < high < np.inf
        require(ordered, f"Bounded needs finite low < high; got {low}, {high}.")
        require((value >= low) & (value <= high), f"A Bounded must start from {low} to {high}.")
        self.raw = namespace(value).arcsin(2 * (value - self.low) / (self.high - self.low) - 1)
        self.log_scale = None

    def _decode(self, coordinates: Array) -> Array:
        share = (1 + jnp.sin(coordinates)) / 2
        return jnp.clip(self.low + (self.high - self.low) * share, self.low, self.high)


class StationaryAR(_Angles):
    """Coefficients (p,) of a stationary x[t] = a[0] x[t-1] + ... + a[p-1] x[t-p] + noise.

    The coordinates are the arcsines of its partial autocorrelations (Monahan, 1984).

    Args:
        value: the starting coefficients a, of shape (p,). They must be stationary.

    >>> import jaxkf as kf
    >>> print(kf.unwrap(kf.StationaryAR([0.5, 0.3])).round(6))
    [0.5 0.3]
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

    def _decode(self, coordinates: Array) -> Array:
        partial = jnp.sin(coordinates)
        a = partial[:1]
        for k in range(1, len(partial)):
            a = jnp.append(a - partial[k] * a[::-1], partial[k])
        return self.sign * a

    def _on_boundary(self, coordinates: Array, tolerance: Array) -> Array:
        return jnp.full(coordinates.shape, super()._on_boundary(coordinates, tolerance).any())


class InvertibleMA(StationaryAR):
    """Coefficients (q,) of an invertible w[t] + b[0] w[t-1] + ... + b[q-1] w[t-q].

    Args:
        value: the starting coefficients b, of shape (q,). They must be invertible.

    >>> import jaxkf as kf
    >>> print(kf.unwrap(kf.InvertibleMA([0.4])).round(6))
    [0.4]
    """

    sign = -1

    def __init__(self, value: Any) -> None:
        super().__init__(value)


class Covariance(Parameter):
    """A symmetric positive semidefinite matrix. Its coordinates are its Cholesky factor.

    Args:
        value: the starting matrix (n, n), or a stack of them (..., n, n).
        name: what an error calls the matrix, if the starting value is no covariance.

    >>> import jaxkf as kf
    >>> print(kf.unwrap(kf.Covariance([[4.0, 1.0], [1.0, 2.0]])).round(6))
    [[4. 1.]
     [1. 2.]]
    """

    def __init__(self, value: Any, *, name: str = "Covariance") -> None:
        value = as_array(value, "Covariance")
        if value.ndim < 2 or value.shape[-1] != value.shape[-2]:
            raise ValueError(f"A Covariance must be a square matrix; got shape {value.shape}.")
        (self.raw, self.log_scale), status = _cholesky(value)
        raise_failure(status, array=name)

    def _movable(self) -> np.ndarray:
        return np.tril(super()._movable())

    def _decode(self, coordinates: Array) -> Array:
        L = jnp.tril(coordinates)
        return jnp.matmul(L, L.mT, precision="highest")

    def _margin(self, coordinates: Array) -> Array:
        return jnp.where(np.eye(coordinates.shape[-1], dtype=bool), jnp.abs(coordinates), jnp.inf)

    def _on_boundary(self, coordinates: Array, tolerance: Array) -> Array:
        singular = super()._on_boundary(coordinates, tolerance).any((-2, -1), keepdims=True)
        return jnp.broadcast_to(singular, coordinates.shape)


@compiled
def _cholesky(cov: Array) -> tuple[tuple[Array, Array], Status]:
    cov, status = checks.covariance(cov, "covs")
    L = triangularize(square_root(cov[..., None]), cov.shape[-1]).L[..., 0]
    size = jnp.linalg.norm(L, axis=-1, keepdims=True)
    return nan_unless(status.ok, _split_scale(jnp.tril(L), size)), status
