"""The fields of objects in files of an older format, converted to those of today."""

from typing import Any

import numpy as np

from jaxkf.core.snapshot import Constant
from jaxkf.core.status import Cause, encode
from jaxkf.data.labels import Labels, Unseen

# A status of format 1 names its array by a position in this list.
_NAMES = (
    *("", "A", "W", "Q", "H", "U", "R", "x0", "P0", "state_offset", "measurement_offset", "z"),
    *("start", "F", "L", "q", "dt", "X", "x", "weights", "means", "covs", "sample_weights"),
    *("frames.A", "frames.b", "the query", "phase", "loadings", "noise", "maps", "features"),
    *("matrix", "offset", "quat", "via.phase", "via.value", "via.cov", "path.mean", "path.cov"),
    *("control_cost", "duration", "velocity"),
)


def from_format_1(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of an object of this kind. Those that are objects have been converted."""
    if kind == "Status":
        return {"code": np.apply_along_axis(_status_code, -1, fields["code"])}
    if kind in ("Labels", "Unseen"):
        return fields | {"series": None, "listed": False, "matched": True}
    if kind in ("Free", "Fixed", "Loading", "Positive"):
        held = _held(kind, fields["raw"], fields["where"])
        return fields | {"held": held, "unit": None, "names": None}
    if kind in ("Frames", "Via", "Skill", "Path"):
        return fields | {"columns": None}
    if kind == "models.motion":
        return fields | {"labels": Unseen()}
    if kind in ("Labelled", "FittedForecast") and fields["mean"].ndim == 3:
        return fields | {"labels": _of_many(fields["labels"])}
    if kind == "FitResult":
        labels = fields["labels"] if fields["mode"] == "one" else _of_many(fields["labels"])
        return fields | {"labels": labels, "input_columns": ()}
    return fields


def _status_code(code: np.ndarray) -> np.ndarray:
    cause, name, index = code.tolist()
    return encode(Cause(cause), index, _NAMES[name], cause > 0 and name < _NAMES.index("X"))


def _held(kind: str, raw: np.ndarray, where: tuple[bool, ...] | None) -> Constant | None:
    movable = np.reshape(where, raw.shape) if where else np.full(raw.shape, kind != "Fixed")
    return None if movable.all() else Constant(np.where(movable, 0, raw))


def _of_many(labels: Labels) -> Labels:
    """Format 1 kept the names of many series as those of columns.

    It also paired a list of series with regressors and times row for row, whatever their dates.
    The saved estimates belong to that pairing, so it stays.
    """
    listed = isinstance(labels.index, tuple)
    return Labels(labels.index, None, labels.columns, listed, matched=not listed)
