"""Samples that do not fit in memory: a memory-mapped array, or a function that yields chunks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxkf.core import tuning
from jaxkf.core.precision import transformed
from jaxkf.data.labels import Labels, match_columns
from jaxkf.mixture.samples import Dataset

# The size of the random subset from which `init` and further starts are computed.
_SUBSET_BYTES = 2**26


class Stream:
    """Samples that are read again at each pass, in blocks of one length."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read
        self.rows: int | None = None
        """The number of rows, which is known after the first pass."""

    def _chunks(self) -> Iterator[Dataset]:
        """The user's chunks, checked against each other and against earlier passes."""
        first_shapes, rows, columns = None, 0, {}
        for number, item in enumerate(self._read()):
            chunk = _as_chunk(item, number, columns)
            shapes = {name: a.shape[1:] for name, a in chunk._asdict().items() if a is not None}
            if shapes != (first_shapes := first_shapes or shapes):
                raise ValueError(
                    f"Chunk {number} has rows of shape {shapes}, but the first has {first_shapes}."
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

    def _blocks(self) -> Iterator[Dataset]:
        """The same rows, regrouped into blocks of one length and a shorter last one."""
        parts, held = [], 0
        for chunk in self._chunks():
            length = _rows_in(tuning.STREAM_BLOCK_BYTES, chunk)
            while len(chunk.X):
                # The rows are copied, as the user's reader may fill the same buffer again.
                parts.append(jax.tree.map(np.array, _take(chunk, slice(length - held))))
                chunk, held = _take(chunk, slice(length - held, None)), held + len(parts[-1].X)
                if held == length:
                    yield _join(parts)
                    parts, held = [], 0
        if parts:
            yield _join(parts)

    def __iter__(self) -> Iterator[Dataset]:
        """The blocks. The last is padded with rows of weight 0, so that all share a program."""
        length = None
        for block in self._blocks():
            length = length or len(block.X)
            if block.sample_weights is None:
                kind = block.X.dtype if block.X.dtype.kind == "f" else int
                block = block._replace(sample_weights=np.ones(len(block.X), kind))
            extra = length - len(block.X)
            padding = jax.tree.map(lambda a, n=extra: np.zeros((n, *a.shape[1:]), a.dtype), block)
            yield _join([block, padding]) if extra else block

    def subset(self) -> Dataset:
        """All the samples if they are few, and otherwise a random choice of them, in order."""
        # Each row draws a number, and the lowest draws stay. Rows of weight 0 rank last.
        rng, kept, draws = np.random.default_rng(0), [], np.zeros(0)
        for block in self._blocks():
            new = rng.random(len(block.X))
            if block.sample_weights is not None:
                new += block.sample_weights == 0
            kept, draws = [*kept, block], np.append(draws, new)
            if len(draws) > (most := _rows_in(_SUBSET_BYTES, block)):
                chosen = np.sort(np.argpartition(draws, most)[:most])
                kept, draws = [_take(_join(kept), chosen)], draws[chosen]
        return _join(kept)


def _rows_in(size: int, data: Dataset) -> int:
    """How many samples fit in `size` bytes of float64."""
    return max(size // (8 * max(np.prod(data.X.shape[1:]), 1)), 1)


def _take(data: Dataset, rows: Any) -> Dataset:
    return jax.tree.map(lambda a: a[rows], data)


def _join(parts: list[Dataset]) -> Dataset:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *parts)


def _as_chunk(item: Any, number: int, columns: dict[str, Any]) -> Dataset:
    """One chunk as arrays. A table's columns are put in the order first seen, kept in `columns`."""
    named = dict(item) if isinstance(item, Mapping) else {"X": item}
    if isinstance(item, tuple) or not {"X"} <= set(named) <= set(Dataset._fields):
        raise ValueError(
            f"Chunk {number} must be an array of samples, or a dict with X and any of "
            f"{', '.join(Dataset._fields[1:])}."
        )
    try:
        arrays = jax.tree.map(np.asarray, Dataset(**named).as_arrays())._asdict()
        for name in {"X", "features"} & set(named):
            if (own := Labels.of(named[name]).columns) is not None:
                order = match_columns(columns.setdefault(name, own), own, name)
                arrays[name] = arrays[name][:, order]
        return Dataset(**arrays)
    except ValueError as error:
        raise ValueError(f"Chunk {number}: {error}") from None


def as_samples(given: Dataset) -> Dataset | Stream:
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
