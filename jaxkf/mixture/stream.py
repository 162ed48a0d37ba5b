"""Samples that do not fit in memory: a memory-mapped array, or a function that yields chunks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxkf.core import tuning
from jaxkf.core.precision import transformed
from jaxkf.data.labels import Labels, match_columns
from jaxkf.mixture.samples import Data

_SUBSET_BYTES = 2**26


class Stream:
    """Samples that are read again at each pass, in blocks of one length."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read
        self.rows: int | None = None
        """Known after the first pass."""

    def _chunks(self) -> Iterator[Data]:
        layout, rows, columns = None, 0, {}
        for number, item in enumerate(self._read()):
            chunk = _as_chunk(item, number, columns)
            shapes = {name: a.shape[1:] for name, a in chunk._asdict().items() if a is not None}
            if shapes != (layout := layout or shapes):
                raise ValueError(
                    f"Chunk {number} has rows of shape {shapes}, but the first has {layout}."
                )
            rows += len(chunk.X)
            yield chunk
        if self.rows not in (None, rows):
            raise ValueError(
                f"X gave {self.rows} rows on its first pass and {rows} on a later one. It must "
                "start again from the beginning each time that it is called."
            )
        if rows == 0:
            raise ValueError("X has no rows.")
        self.rows = rows

    def _regrouped(self) -> Iterator[Data]:
        parts, held = [], 0
        for chunk in self._chunks():
            length = _rows_in(tuning.STREAM_BLOCK_BYTES, chunk)
            while len(chunk.X):
                # A copy, as the reader may fill the same buffer again.
                parts.append(jax.tree.map(np.array, _take(chunk, slice(length - held))))
                chunk, held = _take(chunk, slice(length - held, None)), held + len(parts[-1].X)
                if held == length:
                    yield _join(parts)
                    parts, held = [], 0
        if parts:
            yield _join(parts)

    def __iter__(self) -> Iterator[Data]:
        """The blocks. The last is padded with rows of no weight, so that it compiles nothing."""
        length = None
        for block in self._regrouped():
            length = length or len(block.X)
            if block.sample_weights is None:
                kind = block.X.dtype if block.X.dtype.kind == "f" else int
                block = block._replace(sample_weights=np.ones(len(block.X), kind))
            extra = length - len(block.X)
            padding = jax.tree.map(lambda a, n=extra: np.zeros((n, *a.shape[1:]), a.dtype), block)
            yield _join([block, padding]) if extra else block

    def subset(self) -> Data:
        """All the samples if they are few, and otherwise a random choice of them, in order."""
        rng, kept, draws = np.random.default_rng(0), [], np.zeros(0)
        for block in self._regrouped():
            new = rng.random(len(block.X))
            if block.sample_weights is not None:
                new += block.sample_weights == 0
            kept, draws = [*kept, block], np.append(draws, new)
            if len(draws) > (most := _rows_in(_SUBSET_BYTES, block)):
                chosen = np.sort(np.argpartition(draws, most)[:most])
                kept, draws = [_take(_join(kept), chosen)], draws[chosen]
        return _join(kept)


def _rows_in(size: int, data: Data) -> int:
    return max(size // (8 * max(np.prod(data.X.shape[1:]), 1)), 1)


def _take(data: Data, rows: Any) -> Data:
    return jax.tree.map(lambda a: a[rows], data)


def _join(parts: list[Data]) -> Data:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *parts)


def _as_chunk(item: Any, number: int, columns: dict[str, Any]) -> Data:
    """One chunk as arrays. `columns` keeps the first names seen, whose order later ones take."""
    named = dict(item) if isinstance(item, Mapping) else {"X": item}
    if isinstance(item, tuple) or not {"X"} <= set(named) <= set(Data._fields):
        raise ValueError(
            f"Chunk {number} must be an array of samples, or a dict with X and any of "
            f"{', '.join(Data._fields[1:])}."
        )
    try:
        arrays = jax.tree.map(np.asarray, Data(**named).as_arrays())._asdict()
        for name in {"X", "features"} & set(named):
            if (own := Labels.of(named[name]).columns) is not None:
                order = match_columns(columns.setdefault(name, own), own, name)
                arrays[name] = arrays[name][:, order]
        return Data(**arrays)
    except ValueError as error:
        raise ValueError(f"Chunk {number}: {error}") from None


def as_samples(given: Data) -> Data | Stream:
    """The user's arguments as arrays, or as a stream if X is not held in memory."""
    if isinstance(given.X, Iterator):
        raise ValueError(
            "X is an iterator, which can be read only once, and EM needs many passes. Pass the "
            "function that makes it, without calling it."
        )
    if callable(given.X):
        if transformed() or any(array is not None for array in given[1:]):
            raise ValueError(
                "Where X is a function, its chunks must carry any sample_weights, features or "
                "phase, as dicts with X, and the call cannot be under jit, vmap or grad."
            )
        return Stream(given.X)
    data = given.as_arrays()
    if isinstance(given.X, np.memmap) and not transformed():
        return Stream(lambda: [data._asdict()])
    return data
