"""Regression on known series."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkf.data.arrays import namespace, own_array, require
from jaxkf.data.labels import (
    Labels,
    OpaqueLabels,
    check_found,
    entry_names,
    find_rows,
    is_labelled,
    is_pandas,
)
from jaxkf.data.time_axis import check_order
from jaxkf.data.timeline import Timeline
from jaxkf.estimation.parameters import Positive
from jaxkf.estimation.spec import Future
from jaxkf.models.component import Block, Component, Term, check_one_column
from jaxkf.models.statistics import centred, step_variance


def _as_regressors(value: Any) -> tuple[Any, Labels]:
    """The regressors as (T, k), and their labels."""
    if isinstance(value, list | tuple) and any(map(is_pandas, value)):
        raise ValueError(
            "regressors is a list of pandas objects, which may be its columns or its rows. Make "
            "one table, with pd.concat(columns, axis=1) or pd.DataFrame(rows)."
        )
    X = own_array(value, "regressors")
    if X.ndim not in (1, 2) or 0 in X.shape:
        raise ValueError(f"regressors must have shape (T,) or (T, k); got {X.shape}.")
    finite = namespace(X).isfinite(X)
    require(finite, "regressors hold NaN or infinity. Fill those rows, and make z NaN there.")
    labels = Labels.of(value)
    return X.reshape(len(X), -1), OpaqueLabels(labels.index, labels.columns)


class Table(NamedTuple):
    """The columns of the user's new regressors that earlier terms of the sum have not used."""

    X: Any
    labels: Labels
    optional: bool = False
    """Whether they may stay unused, which they may if the others were picked by name."""


class Regression(Term):
    name = "regression"
    X: Any
    """The regressors, (T, k)."""
    drifting: bool = eqx.field(static=True)
    labels: Labels = eqx.field(static=True)

    def parameters(self, z: Array) -> dict[str, Any]:
        check_one_column(z, "regression")
        size = jnp.sqrt((self.X**2).reshape(-1, self.X.shape[-1]).mean(0))
        size = jnp.where(size > 0, size, 1)
        if self.drifting:
            return {"variance": Positive(0.01 * step_variance(z) / size**2)}
        # Regress the differences, so that a trend in another component does not bias the start.
        steps = jnp.diff(z, axis=1)
        design = jnp.isfinite(steps) * jnp.diff(self.X, axis=-2) / size
        solution = jnp.linalg.lstsq(design.reshape(-1, len(size)), centred(steps).ravel())[0]
        return {"coefficients": solution / size}

    def block(self, p: dict[str, Array]) -> Block:
        if self.drifting:
            return Block(np.eye(self.X.shape[1]), jnp.diag(p["variance"]), self.X[:, None])
        empty, offset = np.zeros((0, 0)), self.X @ p["coefficients"][:, None]
        return Block(empty, empty, np.zeros((1, 0)), measurement_offset=offset)

    def plain_regressors(self) -> Any:
        return None if self.drifting else self.X

    def regressor_names(self) -> tuple[Any, ...] | None:
        return self.labels.columns

    def count_regressors(self) -> int:
        return 0 if self.drifting else self.X.shape[-1]

    def _take_columns(self, given: dict[str, Any]) -> tuple[Any, Labels]:
        """Remove this term's columns from the given regressors. The rest stay for later terms."""
        table = given.pop("regressors")
        k, names = self.X.shape[1], self.labels.columns
        # A Series that is indexed by the regressors' names is one row, as `.iloc` gives it.
        if names and is_pandas(table) and table.ndim == 1:
            table = table.to_frame().T if names[0] in (entry_names(table) or ()) else table
        X, labels = table[:2] if isinstance(table, Table) else _as_regressors(table)
        own, columns = list(range(min(k, X.shape[1]))), labels.columns
        # pandas calls a column that was given no name 0.
        by_name = bool(names and columns) and not (k == 1 and (0,) in (names, columns))
        if names and columns and by_name:
            own = [columns.index(name) for name in names if name in columns]
            if len(set(own)) < k or any(columns.count(name) > 1 for name in names):
                raise ValueError(
                    f"regressors must have the columns {names}, each once; got {columns}."
                )
        if len(own) < k:
            raise ValueError(f"regressors must have {k} columns; got {X.shape[1]}.")
        if rest := [j for j in range(X.shape[1]) if j not in own]:
            left = OpaqueLabels(labels.index, columns and tuple(columns[j] for j in rest))
            given["regressors"] = Table(X[:, np.array(rest)], left, optional=by_name)
        return X[:, np.array(own)], OpaqueLabels(labels.index, names)

    def for_new_data(self, given: dict[str, Any], fitted: Timeline, new: Timeline) -> Self:
        if "regressors" in given:
            X, labels = self._take_columns(given)
            return replace(self, X=X, labels=labels)
        if not is_labelled(self.labels.index):
            raise ValueError("This model needs regressors=, with a row for each row of z.")
        return self

    def rows(self, timeline: Timeline, future: Future | None) -> list[Any]:
        past = timeline.rows_of(self.X, self.labels.index, "regressors")
        if future is None:
            return past
        steps = future.timeline.rows
        if "regressors" in future.given:
            X, labels = self._take_columns(future.given)
        elif len(self.X) > timeline.rows and timeline.indexes[0] is not None:
            X, labels = self.X, self.labels  # The fitted table has rows beyond the series.
        else:
            raise ValueError(f"This model needs regressors=, with {steps} rows.")
        if timeline.indexes[0] is None and self.labels.index is not None:
            timeline = Timeline((self.labels.index,), (len(self.X),))
            ahead = self._ahead(timeline, timeline.following(steps), X, labels.index)
            return [namespace(self.X, X).concatenate([self.X, *ahead])]
        ahead = self._ahead(timeline, future.timeline, X, labels.index)
        return [namespace(a, b).concatenate([a, b]) for a, b in zip(past, ahead, strict=True)]

    def _ahead(self, timeline: Timeline, future: Timeline, X: Any, index: Any) -> list[Any]:
        """Each series' future rows, out of the new regressors X with this index.

        A series that ends before the others first goes through the remaining rows of `self.X`.
        """
        both, steps = namespace(self.X, X).concatenate([self.X, X]), future.rows
        by_position = len(X) == steps and not is_labelled(index) or index is None
        if by_position or not timeline.continued_by(future, index):
            check_order(index, "regressors")
            if len(X) != steps:
                raise ValueError(f"regressors must have {steps} rows; got {len(X)}.")
            if len(timeline.indexes) == 1:
                return [X]
            if not timeline.continued_by(future, None):
                return [both[length : length + steps] for length in timeline.lengths]
            index = max(future.indexes, key=lambda own: own[0])
        known = max(timeline.indexes, key=len) if self.labels.index is None else self.labels.index
        end, rows = max(own[-1] for own in timeline.indexes), []
        for own in future.indexes:
            new = find_rows(own, index, "regressors")
            old = np.where(own <= end, find_rows(own, known, "regressors"), -1)
            positions = np.where(new < 0, old, len(self.X) + new)
            rows.append(both[check_found(positions, own, index, "regressors")])
        return rows

    def with_rows(self, rows: Any) -> Self:
        return replace(self, X=rows)


def regression(regressors: Any, drifting: bool = False) -> Component:
    """A linear function of known series.

    Args:
        regressors: (T,) or (T, k), with no NaN. A pandas table is matched to each series by its
            index, so it may cover more rows than they do, the steps of a forecast among them.
        drifting: whether the coefficients are random walks that start diffuse, and not constants.

    Returns:
        A component with the parameter `regression.coefficients` (k,), or if drifting,
        `regression.variance` (k,).

    >>> import jaxkf as kf
    >>> values = {"regression.coefficients": [2.0], "noise.variance": 9.0}
    >>> print(kf.models.regression([1.0, 0.0, 3.0]).model(values).measurement_offset.ravel())
    [2. 0. 6.]
    """
    X, labels = _as_regressors(regressors)
    return Regression(X, bool(drifting), labels)
