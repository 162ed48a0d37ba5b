"""A tree of parameters as one vector for an optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from jaxkf.core.precision import cast
from jaxkf.estimation.parameters import Free, Parameter


class _Static(paramax.AbstractUnwrappable):
    """A leaf that is no number, such as a network's activation function."""

    value: Any = eqx.field(static=True)

    def unwrap(self) -> Any:
        return self.value


def _is_parameter(node: Any) -> bool:
    return isinstance(node, Parameter)


def as_parameters(tree: Any) -> Any:
    """Make each plain number or array of a tree a free parameter."""

    def wrap(leaf: Any) -> Any:
        if isinstance(leaf, Parameter | paramax.NonTrainable):
            return leaf
        return Free(leaf) if eqx.is_array_like(leaf) and type(leaf) is not bool else _Static(leaf)

    return jax.tree.map(
        wrap, tree, is_leaf=lambda a: isinstance(a, Parameter | paramax.NonTrainable)
    )


def hide_static(tree: Any) -> Any:
    """The tree with only arrays for leaves, as a compiled function must return it."""
    return jax.tree.map(lambda leaf: leaf if eqx.is_array(leaf) else _Static(leaf), tree)


class Layout(NamedTuple):
    """What an optimizer may know of each coordinate."""

    groups: np.ndarray
    """Coordinates of one group scale together as a standard deviation does; -1 for the others."""
    reach: np.ndarray


def _parameters(tree: Any) -> list[Parameter]:
    return list(filter(_is_parameter, jax.tree.leaves(tree, is_leaf=_is_parameter)))


def layout(tree: Any) -> Layout:
    """The layout of a tree's coordinates."""
    groups, reach, used = [], [], 0
    for parameter in _parameters(tree):
        movable, group = parameter.movable(), np.array(-1)
        if parameter.log_scale is not None:
            group = used + np.arange(parameter.log_scale.size).reshape(parameter.log_scale.shape)
            used += group.size
        groups += np.broadcast_to(group, movable.shape)[movable].tolist()
        reach += [parameter.reach] * int(movable.sum())
    if not groups:
        raise ValueError("There is nothing to estimate: no parameter is free.")
    groups = np.array(groups)
    return Layout(
        np.where(groups < 0, -1, np.unique(groups, return_inverse=True)[1]), np.array(reach)
    )


def flatten(tree: Any) -> Float[Array, " p"]:
    """The coordinates that are estimated."""
    return jnp.concatenate(
        [a.coordinates().ravel()[a.movable().ravel()] for a in _parameters(tree)]
    )


def unflatten(tree: Any, function: Callable[..., Any], *vectors: Float[Array, " p"]) -> Any:
    """Replace each parameter by a function of it and of its part of each vector.

    A fixed coordinate has its own value in the first vector's part, and 0 in the others.
    """
    ends = np.cumsum([parameter.movable().sum() for parameter in _parameters(tree)])
    parts = zip(*(jnp.split(vector, ends[:-1]) for vector in vectors), strict=True)

    def replace(leaf: Any) -> Any:
        if not _is_parameter(leaf):
            return leaf
        own, movable = next(parts), leaf.movable()
        if not movable.all():
            raw, at = jnp.ravel(leaf.raw).astype(own[0].dtype), np.flatnonzero(movable)
            own = [(0 * raw if i else raw).at[at].set(part) for i, part in enumerate(own)]
        return function(leaf, *(part.reshape(movable.shape) for part in own))

    return jax.tree.map(replace, tree, is_leaf=_is_parameter)


def values_at(tree: Any, x: Float[Array, " p"]) -> Any:
    """The tree with each parameter replaced by its value at the coordinates x."""
    return paramax.unwrap(unflatten(tree, lambda parameter, part: parameter.decode(part), x))


def shapes_of_values(tree: Any, dtype: Any) -> Any:
    """The tree of values that `values_at` gives, with shapes in place of the arrays."""
    return eqx.filter_eval_shape(lambda tree: paramax.unwrap(cast(tree, dtype)), tree)


def only_parameters(tree: Any) -> Any:
    """The tree with None for all but its parameters."""
    wrapper = lambda node: isinstance(node, Parameter | paramax.NonTrainable | _Static)  # noqa: E731
    return jax.tree.map(lambda leaf: leaf if _is_parameter(leaf) else None, tree, is_leaf=wrapper)


def margins(tree: Any, x: Float[Array, " p"]) -> Float[Array, " p"]:
    """How far each coordinate is from a boundary."""
    found = unflatten(only_parameters(tree), lambda a, part: a.margin(part)[a.movable()], x)
    return jnp.concatenate([margin.ravel() for margin in jax.tree.leaves(found)])
