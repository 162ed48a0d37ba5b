"""Models as trees of unconstrained arrays, for a training loop that the user writes."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import paramax

from jaxkf.estimation.adapters import as_masks, free_arrays, with_arrays
from jaxkf.estimation.parameters import Covariance, Fixed, Free, Positive, Weights
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.mixture.base import Mixture

_CONSTRAINED = {"weights": Weights, "covs": Covariance, "noise": Positive}


def trainable[T](model: T, free: Any = None) -> T:
    """Prepare a model for a training loop of your own, such as one with optax.

    Args:
        model: a `StateSpaceModel` or a mixture.
        free: the arrays to train. For a `StateSpaceModel` it is as for `fit`, and required. For a
            mixture it names any of its arrays, and by default all. The other arrays keep their
            values, even under an optimizer with weight decay.

    Returns:
        A tree of unconstrained arrays. Whatever they hold, `unwrap` turns it into a valid model.

    >>> import jaxkf as kf
    >>> tree = kf.trainable(kf.StateSpaceModel(A=1, H=1, Q=4, R=1, P0=1), free=("A", "Q"))
    >>> print(kf.unwrap(tree).Q)
    4.0
    """
    if isinstance(model, StateSpaceModel):
        if free is None:
            raise ValueError('free must name the arrays to train, such as ("Q", "R").')
        return with_arrays(jax.tree.map(Fixed, model), free_arrays(model, free))  # pyright: ignore[reportReturnType]
    if not isinstance(model, Mixture):
        raise ValueError(f"model must be a StateSpaceModel or a mixture; got {type(model)}.")
    names = tuple(field.name for field in dataclasses.fields(model))
    masks = as_masks(names if free is None else free, names)
    if any(mask is not None for mask in masks.values()):
        raise ValueError("A mixture's arrays are free as a whole; give their names, not masks.")
    params = [_CONSTRAINED.get(name, Free)(getattr(model, name)) for name in masks]
    fixed = jax.tree.map(Fixed, model)
    return eqx.tree_at(lambda m: [getattr(m, name) for name in masks], fixed, params)


def unwrap[T](tree: T) -> T:
    """Replace each parameter in a tree by its constrained value.

    Args:
        tree: what `trainable` gave, or any pytree that holds `Positive`, `Bounded` and the like.

    Returns:
        The same tree with an array in place of each parameter.

    >>> import jaxkf as kf
    >>> print(kf.unwrap({"variance": kf.Positive(4.0)})["variance"])
    4.0
    """
    return paramax.unwrap(tree)
