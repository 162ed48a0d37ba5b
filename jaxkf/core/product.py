"""The product of matrices laid out as (..., rows, columns, lanes).

It is a primitive, so that the way to compute it is chosen last, from the shapes that `vmap` and
`grad` have left. A wrong choice can be forty times slower.
"""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float, Shaped

from jaxkf.core.platform import on_cpu
from jaxkf.core.programs import bounded_jit

Matrix = Float[Array, "... _rows _columns _lanes"]

# On an accelerator, a product with a side this short fuses with its neighbours and saves a launch.
_SMALL_ON_ACCELERATOR = 16
# The longest sum that XLA:CPU keeps in one piece.
_FUSED_ON_CPU = 32
# From these numbers of rows, a CPU's library is the faster.
_LARGE, _LARGE_FOR_LANES, _LARGE_FOR_VECTORS = 28, 20, 12


def product(a: Matrix, b: Matrix) -> Matrix:
    """a b, broadcast over leading axes and lanes."""
    if a.shape[-2] == 1:
        return a * b
    # Inside `shard_map`, only JAX's own operations know on which devices a result differs.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return _by_library(a, b)
    return _product.bind(a, b, cpu=on_cpu())


def tr(a: Shaped[Array, "*stack m n lanes"]) -> Shaped[Array, "*stack n m lanes"]:
    """The transpose."""
    return lax.transpose(a, (*range(a.ndim - 3), a.ndim - 2, a.ndim - 3, a.ndim - 1))


def _terms(a: Matrix, b: Matrix) -> Array:
    return a[..., :, :, None, :] * b[..., None, :, :, :]


def _add(total: Array, term: Array) -> Array:
    # XLA:CPU would write out the terms of a large plain sum, and hand them to its library.
    return total - (-term)


def _fused(a: Matrix, b: Matrix) -> Matrix:
    terms = _terms(a, b)
    # JAX keeps a trace of each reducing function, so a new one for each product would pile up.
    return lax.reduce(terms, np.zeros((), terms.dtype), _add, (terms.ndim - 3,))


def _in_runs(a: Matrix, b: Matrix) -> Matrix:
    """A long sum as short ones, which needs no transposes of the lanes."""
    inner = a.shape[-2]
    length = min(range(_FUSED_ON_CPU, 9, -1), key=lambda length: -inner % length)

    def cut(a: Matrix) -> Matrix:
        a = jnp.pad(a, [(0, 0)] * (a.ndim - 3) + [(0, -inner % length), (0, 0), (0, 0)])
        return a.reshape(*a.shape[:-3], -1, length, *a.shape[-2:])

    return _fused(tr(cut(tr(a))), cut(b)).sum(-4)


def _by_library(a: Matrix, b: Matrix) -> Matrix:
    if a.shape[-1] > 1 or b.shape[-1] > 1:
        return jnp.einsum("...ijb,...jkb->...ikb", a, b, precision="highest")
    if a.ndim == 3 and b.shape[-2] == 1:
        return jnp.matmul(b[..., 0, 0], a[..., 0].T, precision="highest")[..., None, None]
    # Left to itself, XLA would transpose the whole stack to share one left factor.
    left = jnp.broadcast_to(a[..., 0], (*_shape(a, b)[:-2], a.shape[-2]))
    return jnp.matmul(left, b[..., 0], precision="highest")[..., None]


def _compute(a: Matrix, b: Matrix, *, cpu: bool) -> Matrix:
    (rows, inner, _), (*_, columns, lanes) = a.shape[-3:], _shape(a, b)
    if not cpu:
        small = min(rows, inner, columns) <= _SMALL_ON_ACCELERATOR
        return _terms(a, b).sum(-3) if small else _by_library(a, b)
    large = min(rows, inner, columns) >= _LARGE
    if a.shape == (rows, inner, 1):
        # One left factor for many lanes, or for many vectors, makes one large product.
        large |= b.ndim == 3 and lanes > 1 and min(rows, inner) >= _LARGE_FOR_LANES
        large |= b.ndim > 3 and columns == lanes == 1 and min(rows, inner) >= _LARGE_FOR_VECTORS
    if large:
        return _by_library(a, b)
    if inner <= _FUSED_ON_CPU:
        return _fused(a, b)
    if min(a.shape[-1], b.shape[-1]) == 1:
        return _by_library(a, b)
    # For so few sums, writing out the terms costs little.
    return _terms(a, b).sum(-3) if rows * columns <= 4 else _in_runs(a, b)


def _shape(a: Any, b: Any) -> tuple[int, ...]:
    *stack, lanes = np.broadcast_shapes(a.shape[:-3] + a.shape[-1:], b.shape[:-3] + b.shape[-1:])
    return (*stack, a.shape[-3], b.shape[-2], lanes)


def _summed_product(a: Matrix, b: Matrix, like: Any) -> Matrix:
    """a b, summed over the leading axes and lanes along which `like` was broadcast."""
    shape = _shape(a, b)
    kept = (1,) * (len(shape) - like.ndim) + like.shape
    axes = tuple(i for i, size in enumerate(kept) if size != shape[i])
    return product(a, b).sum(axes).reshape(like.shape)


def _transpose(cotangent: Any, a: Any, b: Any, *, cpu: bool) -> tuple[Any, Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(a):
        return _summed_product(cotangent, tr(b), a.aval), None
    return None, _summed_product(tr(a), cotangent, b.aval)


def _batch(arrays: Any, axes: Any, *, cpu: bool) -> tuple[Matrix, int]:
    pairs = list(zip(arrays, axes, strict=True))
    rank = max(a.ndim + (axis is None) for a, axis in pairs)

    def leading(a: Matrix, axis: int | None) -> Matrix:
        if axis is None:
            return a
        return jnp.expand_dims(jnp.moveaxis(a, axis, 0), range(1, 1 + rank - a.ndim))

    return _product.bind(*(leading(*pair) for pair in pairs), cpu=cpu), 0


_product = Primitive("jaxkf_product")
_product.def_impl(bounded_jit(_compute))
_product.def_abstract_eval(
    lambda a, b, cpu: jax.core.ShapedArray(_shape(a, b), jnp.result_type(a.dtype, b.dtype))
)
mlir.register_lowering(_product, mlir.lower_fun(_compute, multiple_results=False))
ad.defjvp(
    _product,
    lambda moved, a, b, cpu: _product.bind(moved, b, cpu=cpu),
    lambda moved, a, b, cpu: _product.bind(a, moved, cpu=cpu),
)
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
