"""The EM loop, driven from Python with one block of samples at a time."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxkf.core.precision import compiled
from jaxkf.core.progress import progress
from jaxkf.core.transforms import select
from jaxkf.mixture import loop
from jaxkf.mixture.base import Mixture
from jaxkf.mixture.loop import Setting, State
from jaxkf.mixture.moments import combine
from jaxkf.mixture.samples import Data
from jaxkf.mixture.shapes import check_data
from jaxkf.mixture.stream import Stream
from jaxkf.mixture.survey import Tally, tally


def run(
    starts: Any, stream: Stream, reg: Any, tol: Any, *, max_iter: int, many: bool, end: Any
) -> Any:
    """Fit one start, or with `many` a stack of them, which then share each pass."""
    total, status, rows, block = None, None, 0, None
    with progress() as show:
        for block in stream:
            total, status = _tally_block(starts, total, block, many=many)
            if not status.ok:
                # The message counts rows from the start of the stream.
                status = jax.device_get(status.at(status.index + rows * (status.index >= 0)))
                break
            rows += len(block.X)
            show(f"checking row {rows:,}")
    state, setting = _begin(starts, total, status, block, reg, tol, max_iter=max_iter, many=many)
    going, passes = np.any(state.status.ok), 0
    with progress() as show:
        while going:
            found, rows, passes = None, 0, passes + 1
            score = f", log-likelihood {np.max(state.history[..., passes - 2]):.6g}"
            for block in stream:
                # Waiting keeps the blocks from piling up on the device.
                found = jax.block_until_ready(
                    _expect_block(state, setting, found, block, many=many)
                )
                rows += len(block.X)
                share = min(rows / (stream.rows or rows), 1)
                show(f"pass {passes}, {share:.0%}" + score * (passes > 1))
            state, going = _advance(state, setting, found, many=many)
    return _end(state, setting, many=many, end=end)


def _first(starts: Any, many: bool) -> Mixture:
    return jax.tree.map(lambda a: a[0], starts) if many else starts


@compiled
def _tally_block(starts: Any, total: Tally | None, block: Data, *, many: bool) -> Any:
    check_data(_first(starts, many), block, "em")
    found, status = tally(block)
    return found if total is None else total.merge(found), status


@compiled
def _begin(
    starts: Any,
    total: Any,
    status: Any,
    block: Any,
    reg: Any,
    tol: Any,
    *,
    max_iter: int,
    many: bool,
) -> tuple[State, Setting]:
    setting = Setting.of(_first(starts, many), total, status, reg, tol)
    begin = loop.each(lambda start: loop.begin(start, block, setting, max_iter), many)
    return begin(starts), setting


@compiled
def _expect_block(state: State, setting: Setting, total: Any, block: Data, *, many: bool) -> Any:
    def add(model: Mixture, total: Any) -> Any:
        found, singular = loop.expect(model, block, setting)
        return found if total is None else combine(total[0], found, model._product()), singular

    return loop.each(add, many)(state.next, total)


@compiled
def _advance(state: State, setting: Setting, found: Any, *, many: bool) -> Any:
    def advance(state: State, found: Any) -> tuple[State, Array]:
        new = loop.advance(state, setting, found[0], found[1] > 0)
        state = select(loop.unfinished(state), new, state)
        return state, loop.unfinished(state)

    state, going = loop.each(advance, many)(state, found)
    return state, going.any()


@compiled
def _end(state: State, setting: Setting, *, many: bool, end: Any) -> Any:
    found = loop.each(functools.partial(end, setting=setting), many)(state)
    return loop.best(found) if many else found
