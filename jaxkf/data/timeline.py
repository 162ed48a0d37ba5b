"""The rows of one or many series, and which rows of another table belong to each of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkf.data.labels import Labels, is_labelled, match_rows
from jaxkf.data.time_axis import as_index, check_order, following, is_time, step_of


class Timeline(NamedTuple):
    """The index and the length of each series. If all share both, there is a single entry."""

    indexes: tuple[Any, ...]
    """A pandas index for each series, or None for one without."""
    lengths: tuple[int, ...]

    @property
    def rows(self) -> int:
        """The length of the longest series, to which the others are padded."""
        return max(self.lengths)

    def following(self, steps: int, times: Any = None) -> "Timeline":
        """The timeline of a forecast: the steps after each series' own end, or the given times."""
        given = None if times is None or self.indexes[0] is None else as_index(times)
        ahead = (
            given if a is None or given is not None else following(a, steps) for a in self.indexes
        )
        return Timeline(tuple(ahead), (steps,) * len(self.lengths))

    def rows_after(self, table: Any) -> int:
        """How many rows of a table are dated after the series end; all, if that is unknown."""
        index, own = Labels.of(table).index, self.indexes[0]
        if not (is_labelled(index) and is_time(own) and index.inferred_type == own.inferred_type):
            return len(table)
        if (getattr(index, "tz", None) is None) != (getattr(own, "tz", None) is None):
            return len(table)
        return int((index > max(own[-1] for own in self.indexes)).sum()) or len(table)

    def continued_by(self, future: "Timeline", index: Any) -> bool:
        """Whether the steps of `future` can be matched by label to a table with this index.

        They cannot if the series are indexed by names or by uneven times, since the future steps
        are then only numbered. Nor can pandas' default row numbers be matched to dates.
        """
        if self.indexes[0] is None:
            return False
        timed = all(
            step_of(past) is not None or not isinstance(getattr(ahead, "start", None), int)
            for past, ahead in zip(self.indexes, future.indexes, strict=True)
        )
        numbered = not any(map(is_labelled, self.indexes))
        return timed and not (numbered and index is not None and index.dtype.kind not in "iu")

    def rows_of(self, values: Any, index: Any, name: str) -> list[Any]:
        """Each series' rows of the table `name`: by label if it has an index, else by position."""
        if index is not None and self.indexes[0] is not None:
            picks = [match_rows(own, index, name) for own in self.indexes]
            if not all(isinstance(pick, slice) for pick in picks):
                return [values[pick][:n] for pick, n in zip(picks, self.lengths, strict=True)]
        check_order(index, name)
        labelled = list(filter(is_labelled, self.indexes))
        longest = max(labelled, key=len, default=None)
        if not all(own.equals(longest[: len(own)]) for own in labelled):  # pyright: ignore[reportOptionalSubscript]
            raise ValueError(
                f"The series have different indexes, and {name} has none, so it is not clear "
                f"which of its rows belong to which. Give {name} an index, or pass the series as "
                "arrays to count rows from the start of each."
            )
        if len(values) != self.rows:
            raise ValueError(f"{name} must have {self.rows} rows, as z has; got {len(values)}.")
        return [values[:length] for length in self.lengths]


def share_or_stack(rows: Sequence[Any]) -> tuple[Any, Any]:
    """Combine the rows of many series into one array, as `(shared, None)` or `(None, stacked)`.

    They are shared if every series has the first rows of the longest. Otherwise they are stacked
    on a leading axis, and the shorter ones are padded with their last row.
    """
    longest = max(rows, key=len)
    prefixes = (np.array_equal(own, longest[: len(own)]) for own in rows)
    if len(rows) == 1 or isinstance(longest, np.ndarray) and all(prefixes):
        return longest, None
    padded = [own[np.minimum(np.arange(len(longest)), len(own) - 1)] for own in rows]
    return None, longest.__array_namespace__().stack(padded)
