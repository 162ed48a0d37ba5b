"""The product of matrices laid out as (..., rows, columns, lanes).

It is a primitive, so that the way to compute it is chosen last, from the shapes that `vmap` and
`grad` have left.
"""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array, Float, Shaped

from jaxkf.core import devices, tuning
from jaxkf.core.transforms import define_primitive

Matrix = Float[Array, "... _rows _columns _lanes"]


def product(a: Matrix, b: Matrix) -> Matrix:
    """a b, broadcast over leading axes and lanes."""
    return _bind(a, b, devices.platform())


def _bind(a: Matrix, b: Matrix, platform: str) -> Matrix:
    if a.shape[-2] == 1:
        return a * b
    # Inside `shard_map`, only JAX's own operations know on which devices a result differs.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return _by_library(a, b)
    return _product.bind(a, b, platform=platform)


def tr(a: Shaped[Array, "*stack m n lanes"]) -> Shaped[Array, "*stack n m lanes"]:
    """The transpose."""
    return lax.transpose(a, (*range(a.ndim - 3), a.ndim - 2, a.ndim - 3, a.ndim - 1))


def _terms(a: Matrix, b: Matrix) -> Array:
    return a[..., :, :, None, :] * b[..., None, :, :, :]


def _in_runs(a: Matrix, b: Matrix) -> Matrix:
    """A long sum as short ones, which needs no transposes of the lanes."""
    inner = a.shape[-2]
    length = min(range(tuning.LONGEST_FUSED_SUM, 9, -1), key=lambda length: -inner % length)

    def cut(a: Matrix) -> Matrix:
        a = jnp.pad(a, [(0, 0)] * (a.ndim - 3) + [(0, -inner % length), (0, 0), (0, 0)])
        return a.reshape(*a.shape[:-3], -1, length, *a.shape[-2:])

    return tuning.fused_sum(_terms(tr(cut(tr(a))), cut(b)), -3).sum(-4)


def _by_library(a: Matrix, b: Matrix) -> Matrix:
    if a.shape[-1] > 1 or b.shape[-1] > 1:
        return jnp.einsum("...ijb,...jkb->...ikb", a, b, precision="highest")
    if a.ndim == 3 and b.shape[-2] == 1:
        return jnp.matmul(b[..., 0, 0], a[..., 0].T, precision="highest")[..., None, None]
    # Left to itself, XLA would transpose the whole stack to share one left factor.
    left = jnp.broadcast_to(a[..., 0], (*_shape(a, b)[:-2], a.shape[-2]))
    return jnp.matmul(left, b[..., 0], precision="highest")[..., None]


_METHODS = {
    "sum": lambda a, b: _terms(a, b).sum(-3),
    "fused": lambda a, b: tuning.fused_sum(_terms(a, b), -3),
    "runs": _in_runs,
    "library": _by_library,
}


def _compute(a: Matrix, b: Matrix, *, platform: str) -> Matrix:
    return _METHODS[tuning.product_method(a, b, platform)](a, b)


def _shape(a: Any, b: Any) -> tuple[int, ...]:
    *stack, lanes = np.broadcast_shapes(a.shape[:-3] + a.shape[-1:], b.shape[:-3] + b.shape[-1:])
    return (*stack, a.shape[-3], b.shape[-2], lanes)


def _transpose(cotangent: Any, a: Any, b: Any, *, platform: str) -> tuple[Any, Any]:
    def summed(left: Matrix, right: Matrix, like: Any) -> Matrix:
        """The product, summed over the leading axes and lanes along which `like` was broadcast."""
        terms = _bind(left, right, platform=platform)
        kept = (1,) * (terms.ndim - like.ndim) + like.shape
        axes = tuple(i for i, size in enumerate(kept) if size != terms.shape[i])
        return terms.sum(axes).reshape(like.shape)

    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(a):
        return summed(cotangent, tr(b), a.aval), None
    return None, summed(tr(a), cotangent, b.aval)


def _batch(arrays: Any, axes: Any, *, platform: str) -> tuple[Matrix, int]:
    pairs = list(zip(arrays, axes, strict=True))
    rank = max(a.ndim + (axis is None) for a, axis in pairs)

    def leading(a: Matrix, axis: int | None) -> Matrix:
        if axis is None:
            return a
        return jnp.expand_dims(jnp.moveaxis(a, axis, 0), range(1, 1 + rank - a.ndim))

    return _product.bind(*(leading(*pair) for pair in pairs), platform=platform), 0


def _abstract(a: Any, b: Any, *, platform: str) -> Any:
    return jax.core.ShapedArray(_shape(a, b), jnp.result_type(a.dtype, b.dtype))


_product = define_primitive("product", _compute, _abstract, None, _batch, many=False)
ad.defjvp(
    _product,
    lambda tangent, a, b, platform: _product.bind(tangent, b, platform=platform),
    lambda tangent, a, b, platform: _product.bind(a, tangent, platform=platform),
)
ad.primitive_transposes[_product] = _transpose
