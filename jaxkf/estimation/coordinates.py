"""Convert between a tree of parameters and the vector x of the coordinates that are estimated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Int

from jaxkf.estimation.parameters import Free, Parameter


class _Static(paramax.AbstractUnwrappable):
    """Carries a leaf that is not an array, such as an activation function, through `jit`."""

    value: Any = eqx.field(static=True)

    def unwrap(self) -> Any:
        return self.value


def is_parameter(node: Any) -> bool:
    return isinstance(node, Parameter)


def _is_wrapped(node: Any) -> bool:
    """Whether a node is a parameter, or a leaf that has been marked as not to be estimated."""
    return isinstance(node, Parameter | paramax.NonTrainable | _Static)


def as_parameters(tree: Any) -> Any:
    """Make each plain number or array of a tree a free parameter."""

    def wrap(leaf: Any) -> Any:
        if _is_wrapped(leaf):
            return leaf
        return Free(leaf) if eqx.is_array_like(leaf) and type(leaf) is not bool else _Static(leaf)

    return jax.tree.map(wrap, tree, is_leaf=_is_wrapped)


def hide_static(tree: Any) -> Any:
    """Wrap the leaves that are not arrays, so that a compiled function can return the tree."""
    return jax.tree.map(lambda leaf: leaf if eqx.is_array(leaf) else _Static(leaf), tree)


class CoordinateInfo(NamedTuple):
    """What the search knows of each coordinate before it has evaluated anything."""

    groups: Int[np.ndarray, " p"]
    """Coordinates that scale together as one standard deviation share a number. Others have -1."""
    max_step: Float[np.ndarray, " p"]
    """The longest useful step."""
    used: Any = None
    """A mask, which may be traced, of the coordinates that the search may move; None for all."""

    def n_used(self) -> Any:
        """How many coordinates are used."""
        return len(self.groups) if self.used is None else self.used.sum(dtype=jnp.int32)

    def next_used(self, axis: Any) -> Any:
        """The first axis from this one on that is used, or else the number of axes."""
        if self.used is None:
            return axis
        axes = np.arange(len(self.used), dtype=np.int32)
        return jnp.where(self.used & (axes >= axis), axes, len(axes)).min()


def _parameters(tree: Any) -> list[Parameter]:
    return list(filter(is_parameter, jax.tree.leaves(tree, is_leaf=is_parameter)))


def coordinate_info(tree: Any) -> CoordinateInfo:
    """Describe the coordinates that `flatten` gives for this tree."""
    groups, max_step, used = [], [], 0
    for parameter in _parameters(tree):
        movable, group = parameter._movable(), np.array(-1)
        if parameter.log_scale is not None:
            group = used + np.arange(parameter.log_scale.size).reshape(parameter.log_scale.shape)
            used += group.size
        groups += np.broadcast_to(group, movable.shape)[movable].tolist()
        max_step += [parameter.max_step] * int(movable.sum())
    if not groups:
        raise ValueError("There is nothing to estimate: no parameter is free.")
    renumbered = np.unique(groups, return_inverse=True)[1]
    return CoordinateInfo(np.where(np.less(groups, 0), -1, renumbered), np.array(max_step))


def flatten(tree: Any) -> Float[Array, " p"]:
    """The coordinates that are estimated, as one vector."""
    parts = [a._coordinates().ravel()[a._movable().ravel()] for a in _parameters(tree)]
    return jnp.concatenate(parts)


def unflatten(tree: Any, function: Callable[..., Any], *vectors: Float[Array, " p"]) -> Any:
    """Replace each parameter by `function(parameter, *parts)`, given its part of each vector.

    The parts have the parameter's shape. A fixed coordinate holds its own value in the first part,
    and 0 in the others.
    """
    ends = np.cumsum([parameter._movable().sum() for parameter in _parameters(tree)])
    parts = zip(*(jnp.split(vector, ends[:-1]) for vector in vectors), strict=True)

    def replace(leaf: Any) -> Any:
        if not is_parameter(leaf):
            return leaf
        own, movable = next(parts), leaf._movable()
        if not movable.all():
            raw, at = jnp.ravel(leaf.raw).astype(own[0].dtype), np.flatnonzero(movable)
            own = [(0 * raw if i else raw).at[at].set(part) for i, part in enumerate(own)]
        return function(leaf, *(part.reshape(movable.shape) for part in own))

    return jax.tree.map(replace, tree, is_leaf=is_parameter)


def values_at(tree: Any, x: Float[Array, " p"]) -> Any:
    """The tree with each parameter replaced by its value at the coordinates x."""
    return paramax.unwrap(unflatten(tree, lambda parameter, part: parameter._decode(part), x))


def only_parameters(tree: Any) -> Any:
    """The tree with None in place of everything that is not a parameter."""
    return eqx.filter(tree, is_parameter, is_leaf=_is_wrapped)


def margins(tree: Any, x: Float[Array, " p"]) -> Float[Array, " p"]:
    """How far each coordinate is from a boundary."""
    parts = unflatten(only_parameters(tree), lambda a, part: a._margin(part)[a._movable()], x)
    return jnp.concatenate([margin.ravel() for margin in jax.tree.leaves(parts)])
