"""EM on a stream: Python drives the loop, and each E-step reads the samples a block at a time."""

import functools
from typing import Any

import jax
import numpy as np

from jaxkf.core.precision import compiled
from jaxkf.core.progress import progress
from jaxkf.core.status import at_index
from jaxkf.core.transforms import select
from jaxkf.mixture import loop
from jaxkf.mixture.loop import EMState
from jaxkf.mixture.problem import MixtureProblem, begin, best_start
from jaxkf.mixture.samples import Dataset
from jaxkf.mixture.scaling import DataSummary, summarize
from jaxkf.mixture.stream import Stream
from jaxkf.mixture.validation import check_data

_begin = compiled(begin)


def fit(starts: Any, stream: Stream, reg: Any, tol: Any, *, max_iter: int, finish: Any) -> Any:
    """Fit one start, or a stack of starts that share each pass over the samples."""
    summary, status, rows, block = None, None, 0, Dataset(None)
    with progress() as show:
        for block in stream:
            summary, status = _add_summary(starts, summary, block)
            if not status.ok:
                # The message must count rows from the start of the stream, not of the block.
                status = jax.device_get(at_index(status, status.index + rows * (status.index >= 0)))
                break
            rows += len(block.X)
            show(f"checking row {rows:,}")
    problem, state = _begin(starts, block, (summary, status), reg, tol, max_iter=max_iter)
    unfinished, passes = np.any(state.status.ok), 0
    with progress() as show:
        while unfinished:
            total, rows, passes = None, 0, passes + 1
            score = f", log-likelihood {np.max(state.history[..., passes - 2]):.6g}"
            for block in stream:
                # Waiting for each result keeps the blocks from piling up on the device.
                total = jax.block_until_ready(_add_e_step(problem, state.next, total, block))
                rows += len(block.X)
                share = min(rows / (stream.rows or rows), 1)
                show(f"pass {passes}, {share:.0%}" + score * (passes > 1))
            state, unfinished = _advance(problem, state, total)
    return _finish(problem, state, finish=finish)


@compiled
def _add_summary(starts: Any, total: DataSummary | None, block: Dataset) -> Any:
    check_data(starts, block)
    summary, status = summarize(block)
    return summary if total is None else total.merge(summary), status


@compiled
def _add_e_step(problem: MixtureProblem, models: Any, total: Any, block: Dataset) -> Any:
    def add(model: Any, total: Any) -> Any:
        part = problem.e_step(model, block)
        return part if total is None else model._combine(model._precompute()[0], total, part)

    return models._vmap(add)(models, total)


@compiled
def _advance(problem: MixtureProblem, state: EMState, expectation: Any) -> Any:
    def advance(state: EMState, expectation: Any) -> Any:
        # A start that has finished keeps its state while the others go on.
        state = select(loop.unfinished(state), loop.advance(problem, state, expectation), state)
        return state, loop.unfinished(state)

    state, unfinished = state.model._vmap(advance)(state, expectation)
    return state, unfinished.any()


@compiled
def _finish(problem: MixtureProblem, state: EMState, *, finish: Any) -> Any:
    return best_start(state.model._vmap(functools.partial(finish, problem))(state))
