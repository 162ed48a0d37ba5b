"""Regression on known series."""

import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkf.data.arrays import namespace, own_array, require
from jaxkf.data.labels import (
    Labels,
    Unseen,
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
from jaxkf.models.component import Block, Component, check_one_column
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
    require(
        namespace(X).isfinite(X),
        "regressors hold NaN or infinity. Fill those rows, and make z NaN there.",
    )
    labels = Labels.of(value)
    return X.reshape(len(X), -1), Unseen(labels.index, labels.columns)


class Table(NamedTuple):
    """Regressors that the user gave for a forecast or for other data, less those already taken."""

    X: Any
    labels: Labels
    optional: bool = False
    """Whether columns were picked by name, so that it is no mistake if these are left over."""


class _Regression(Component):
    name = "regression"
    X: Any
    drifting: bool = eqx.field(static=True)
    labels: Labels = eqx.field(static=True)

    def parameters(self, z: Array) -> dict[str, Any]:
        check_one_column(z, "regression")
        size = jnp.sqrt((self.X**2).reshape(-1, self.X.shape[-1]).mean(0))
        size = jnp.where(size > 0, size, 1)
        if self.drifting:
            return {"variance": Positive(0.01 * step_variance(z) / size**2)}
        # On steps, so that a trend in another component does not mislead it.
        steps = jnp.diff(z, axis=1)
        design = jnp.isfinite(steps) * jnp.diff(self.X, axis=-2) / size
        found = jnp.linalg.lstsq(design.reshape(-1, len(size)), centred(steps).ravel())[0]
        return {"coefficients": found / size}

    def block(self, p: dict[str, Array]) -> Block:
        if self.drifting:
            return Block(np.eye(self.X.shape[1]), jnp.diag(p["variance"]), self.X[:, None])
        empty = np.zeros((0, 0))
        return Block(
            empty, empty, np.zeros((1, 0)), measurement_offset=self.X @ p["coefficients"][:, None]
        )

    def entry_names(self) -> tuple[Any, ...] | None:
        return self.labels.columns

    def coefficients(self) -> int:
        return 0 if self.drifting else self.X.shape[-1]

    def _taken_from(self, given: dict[str, Any]) -> Table:
        """This term's columns of the given regressors. The others are left for later terms."""
        table = given.pop("regressors")
        k, names = self.X.shape[1], self.labels.columns
        if (
            names
            and is_pandas(table)
            and table.ndim == 1
            and names[0] in (entry_names(table) or ())
        ):
            table = table.to_frame().T  # One row, as .iloc gives it.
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
            others = columns and tuple(columns[j] for j in rest)
            given["regressors"] = Table(X[:, np.array(rest)], Unseen(labels.index, others), by_name)
        return Table(X[:, np.array(own)], Unseen(labels.index, names))

    def taking(self, given: dict[str, Any], fitted: Timeline, other: Timeline) -> Self:
        if "regressors" in given:
            X, labels, _ = self._taken_from(given)
            return dataclasses.replace(self, X=X, labels=labels)
        if not is_labelled(self.labels.index):
            raise ValueError("This model needs regressors=, with a row for each row of z.")
        return self

    def rows(self, timeline: Timeline, future: Future | None) -> list[Any]:
        past = timeline.rows_of(self.X, self.labels.index, "regressors")
        if future is None:
            return past
        steps = future.timeline.rows
        if "regressors" in future.given:
            X, labels, _ = self._taken_from(future.given)
        elif len(self.X) > timeline.rows and timeline.indexes[0] is not None:
            X, labels = self.X, self.labels  # The table that was fitted goes on past the series.
        else:
            raise ValueError(f"This model needs regressors=, with {steps} rows.")
        if timeline.indexes[0] is None and self.labels.index is not None:
            timeline = Timeline((self.labels.index,), (len(self.X),))
            ahead = self._ahead(timeline, timeline.following(steps), X, labels.index)
            return [namespace(self.X, X).concatenate([self.X, *ahead])]
        ahead = self._ahead(timeline, future.timeline, X, labels.index)
        return [namespace(a, b).concatenate([a, b]) for a, b in zip(past, ahead, strict=True)]

    def _ahead(self, timeline: Timeline, future: Timeline, X: Any, index: Any) -> list[Any]:
        """Each series' future rows. One that ends early goes on with rows that were fitted."""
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
        return dataclasses.replace(self, X=rows)


def regression(regressors: Any, drifting: bool = False) -> Component:
    """A linear function of known series, (T,) or (T, k).

    Fixed coefficients are the parameter `regression.coefficients`. With `drifting` they are
    random walks that start diffuse, and the parameter is `regression.variance`.

    A pandas table is matched to each series by its index, so it may cover more rows than they do,
    the steps of a forecast among them.
    """
    X, labels = _as_regressors(regressors)
    return _Regression(X, bool(drifting), labels)
