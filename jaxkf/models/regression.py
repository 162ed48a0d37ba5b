"""Regression on known series."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkf.core.arrays import as_array, namespace, require
from jaxkf.core.tables import Labels, Unseen
from jaxkf.estimation.parameters import Positive
from jaxkf.models.component import Block, Component, check_one_column
from jaxkf.models.statistics import centred, step_variance


def _as_regressors(value: Any) -> Any:
    X = as_array(value, "regressors")
    if X.ndim not in (1, 2) or 0 in X.shape:
        raise ValueError(f"regressors must have shape (T,) or (T, k); got {X.shape}.")
    require(
        namespace(X).isfinite(X),
        "regressors hold NaN or infinity. Fill those rows, and make z NaN there.",
    )
    return X.reshape(len(X), -1)


class _Regression(Component):
    name = "regression"
    X: Any
    drifting: bool = eqx.field(static=True)
    labels: Labels = eqx.field(static=True)

    def parameters(self, z: Array) -> dict[str, Any]:
        check_one_column(z, "regression")
        if len(self.X) != z.shape[1]:
            raise ValueError(
                f"regressors must have {z.shape[1]} rows, as z has; got {len(self.X)}."
            )
        size = jnp.sqrt((self.X**2).mean(0))
        size = jnp.where(size > 0, size, 1)
        if self.drifting:
            return {"variance": Positive(0.01 * step_variance(z) / size**2)}
        # On steps, so that a trend in another component does not mislead it.
        steps = jnp.diff(z, axis=1)
        design = jnp.isfinite(steps) * jnp.diff(self.X, axis=0) / size
        found = jnp.linalg.lstsq(design.reshape(-1, len(size)), centred(steps).ravel())[0]
        return {"coefficients": found / size}

    def block(self, p: dict[str, Array]) -> Block:
        if self.drifting:
            return Block(np.eye(self.X.shape[1]), jnp.diag(p["variance"]), self.X[:, None])
        empty = np.zeros((0, 0))
        return Block(
            empty, empty, np.zeros((1, 0)), measurement_offset=self.X @ p["coefficients"][:, None]
        )

    def reading(self, given: dict[str, Any], rows: int, append: bool) -> Self:
        k, names = self.X.shape[1], self.labels.columns
        if "regressors" not in given:
            raise ValueError(f"This model needs regressors=, with {rows} rows.")
        table = given.pop("regressors")
        labels = Labels.of(table)
        if names and labels.columns and np.ndim(table) == 2:
            if not set(names) <= set(labels.columns):
                raise ValueError(f"regressors must have the columns {names}; got {labels.columns}.")
            others = [name for name in labels.columns if name not in names]
            X, rest = _as_regressors(table[list(names)]), table[others]
        else:
            X, rest = (whole := _as_regressors(table))[:, :k], whole[:, k:]
        if X.shape != (rows, k):
            raise ValueError(f"regressors must have shape {(rows, k)}; got {X.shape}.")
        if rest.shape[1]:
            given["regressors"] = rest
        X = (
            namespace(X if namespace(self.X) is np else self.X).concatenate([self.X, X])
            if append
            else X
        )
        return dataclasses.replace(self, X=X, labels=Unseen(labels.index, names))

    def on_index(self, index: Any) -> Self:
        own = self.labels.index
        if own is not None and hasattr(index, "equals") and not own.equals(index):
            raise ValueError("regressors and z have different indexes. Align them first.")
        return self


def regression(regressors: Any, drifting: bool = False) -> Component:
    """A linear function of known series, (T,) or (T, k).

    Fixed coefficients are the parameter `regression.coefficients`. With `drifting` they are
    random walks that start diffuse, and the parameter is `regression.variance`.
    """
    labels = Labels.of(regressors)
    return _Regression(
        _as_regressors(regressors), bool(drifting), Unseen(labels.index, labels.columns)
    )
