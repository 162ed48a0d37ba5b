"""Convert the entries of an object in a file of an older format to those of `schema.py`."""

from typing import Any

import numpy as np

from jaxkf.core.snapshot import Constant
from jaxkf.data.labels import Labels, OpaqueLabels

# A status of format 1 holds its cause and the name of its array as positions in these lists.
_CAUSES = (
    *("OK", "NOT_FINITE", "INFINITE", "NOT_SYMMETRIC", "NOT_SEMIDEFINITE", "NOT_DEFINITE"),
    *("NOT_WEIGHTS", "NOT_INVERTIBLE", "NEGATIVE", "NOT_STATIONARY", "COUPLED", "SINGULAR"),
    *("PRECISION", "OVERFLOW", "NOT_PARALLEL", "DIFFUSE", "OUT_OF_RANGE", "NO_DATA", "CONSTANT"),
    *("NOT_POSITIVE", "NOT_ROTATION", "NOT_UNIT", "NOT_PHASE", "CLASH", "COLLINEAR"),
)
_NAMES = (
    *("", "A", "W", "Q", "H", "U", "R", "x0", "P0", "state_offset", "measurement_offset", "z"),
    *("start", "F", "L", "q", "dt", "X", "x", "weights", "means", "covs", "sample_weights"),
    *("frames.A", "frames.b", "the query", "phase", "loadings", "noise", "maps", "features"),
    *("matrix", "offset", "quat", "via.phase", "via.value", "via.cov", "path.mean", "path.cov"),
    *("control_cost", "duration", "velocity"),
)


def from_format_1(kind: str, entries: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the entries of one object. The objects inside it are already upgraded and built."""
    if kind == "Status":
        outcomes = [_outcome(*code) for code in entries["code"].reshape(-1, 3).tolist()]
        which = np.arange(len(outcomes)).reshape(entries["code"].shape[:-1])
        return {"outcomes": outcomes, "which": which}
    if kind in ("Labels", "Unseen"):
        return entries | {"series": None, "listed": False, "matched": True}
    if kind in ("Free", "Fixed", "Loading", "Positive"):
        raw, where = entries["raw"], entries["where"]
        free = np.reshape(where, raw.shape) if where else np.full(raw.shape, kind != "Fixed")
        held = None if free.all() else Constant(np.where(free, 0, raw))
        return entries | {"held": held, "unit": None, "names": None}
    if kind in ("Frames", "Via", "Skill", "Path"):
        return entries | {"columns": None}
    if kind == "models.motion":
        return entries | {"labels": OpaqueLabels()}
    if kind in ("Labelled", "FittedForecast") and entries["mean"].ndim == 3:
        return entries | {"labels": _of_many(entries["labels"])}
    if kind == "FitResult":
        labels = entries["labels"] if entries["mode"] == "one" else _of_many(entries["labels"])
        return entries | {"labels": labels, "input_columns": ()}
    return entries


def _outcome(cause: int, name: int, index: int) -> tuple[str, int, str, bool]:
    """The arrays that come before "X" in `_NAMES` have a row for each time step."""
    return _CAUSES[cause], index, _NAMES[name], cause > 0 and name < _NAMES.index("X")


def _of_many(labels: Labels) -> Labels:
    """Upgrade the labels of many series, whose names format 1 kept as column names.

    Format 1 also paired a list of series with regressors and times by position, whatever their
    dates. The saved estimates belong to that pairing, so the labels are marked as not matched.
    """
    listed = isinstance(labels.index, tuple)
    return Labels(labels.index, None, labels.columns, listed, matched=not listed)
