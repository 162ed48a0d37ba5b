"""Checks that a mixture's arrays are valid and fit each other, and that samples fit the mixture."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxkf.core import checks
from jaxkf.core.status import Cause, Status, failure
from jaxkf.data.arrays import own_array
from jaxkf.mixture.samples import Dataset


def as_weights(weights: Any) -> Any:
    """Mixing weights as an array (..., K)."""
    weights = own_array(weights, "weights")
    if weights.ndim == 0 or weights.shape[-1] == 0:
        raise ValueError(f"weights must have shape (K,) with K > 0; got {weights.shape}.")
    return weights


def with_shape(value: Any, name: str, axes: tuple[int | str, ...], fitting: str) -> Any:
    """The value as an array with these axes. A named axis may have any length but 0."""
    array = own_array(value, name)
    ok = (n > 0 if isinstance(a, str) else n == a for n, a in zip(array.shape, axes, strict=True))
    if array.ndim != len(axes) or not all(ok):
        fits = ", ".join(map(str, axes))
        raise ValueError(f"{name} must have shape ({fits}), to fit {fitting}; got {array.shape}.")
    return array


def check_array(array: Array, name: str, definite: bool) -> tuple[Array, Status]:
    """Check the values in a mixture's field, by the rule for the field's name.

    Weights come back scaled to sum to 1. Without `definite`, a covariance may be singular.
    """
    if name == "covs":
        return checks.covariance(array, name, definite=definite)
    if name == "noise":
        return checks.positive(array, name)
    if name != "weights":
        return checks.finite(array, name, rows=True)
    total = array.sum(-1, keepdims=True)
    bad = ~((array >= 0) & (total > 0) & jnp.isfinite(total)).all()
    weights = jnp.where(bad, 1, array)
    return weights / weights.sum(-1, keepdims=True), failure(Cause.NOT_WEIGHTS, bad, name)


def check_single(model: Any, needed_by: str) -> None:
    """Refuse a stack of mixtures."""
    if model.weights.ndim != 1:
        raise ValueError(
            f"{needed_by} takes one mixture, with weights of shape (K,); got a stack with weights "
            f"of shape {model.weights.shape}. Use jax.vmap."
        )


def check_data(model: Any, data: Dataset) -> None:
    """Check that the samples and their features have the shapes that the mixture needs."""
    if data.X.shape[1:] != model.sample_shape:
        fits = ", ".join(map(str, model.sample_shape))
        raise ValueError(f"X must have shape (N, {fits}) for this mixture; got {data.X.shape}.")
    feature_rows(model, data.features, data.X.shape[:1])


def feature_rows(model: Any, features: Array | None, rows: tuple[int, ...]) -> Array | None:
    """The features, if the mixture takes any, with one row for each sample."""
    q = model.n_features
    if (features is None) != (q == 0):
        raise ValueError(f"{type(model).__name__} {'needs' if q else 'takes no'} features.")
    if features is not None and features.shape not in ((q,), (*rows, q)):
        raise ValueError(f"features must have shape {(q,)} or {(*rows, q)}; got {features.shape}.")
    return None if features is None else jnp.broadcast_to(features, (*rows, q))
