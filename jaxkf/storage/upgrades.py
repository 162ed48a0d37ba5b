"""The fields of objects in files of an older format, converted to those of today."""

from typing import Any

import numpy as np

from jaxkf.core.snapshot import Constant
from jaxkf.data.labels import Labels, Unseen


def from_format_1(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of an object of this kind. Those that are objects have been converted."""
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
