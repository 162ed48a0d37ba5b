"""Running a search from Python, a stretch at a time, to show progress and drop finished series."""

import dataclasses
import sys
import time
from typing import Any

import jax
import numpy as np

from jaxkf.core.precision import transformed
from jaxkf.estimation.search import Search
from jaxkf.estimation.task import Settings, Task, advance

# Seconds of work, compilation apart, before a fit shows its progress.
_QUIET = 3.0
_TURNS = 6
_STRAGGLING = 60


class Progress:
    """One line on standard error, which appears only when the work has gone on for a while."""

    def __init__(self) -> None:
        self.began: float | None = None
        self.shown = 0.0

    def show(self, text: str) -> None:
        now = time.monotonic()
        self.began = now if self.began is None else self.began
        if now - self.began >= _QUIET and (not self.shown or now - self.shown > 0.5):
            print(f"\rjaxkf: {text:<60}", end="", file=sys.stderr, flush=True)
            self.shown = now

    def close(self) -> None:
        if self.shown:
            print(file=sys.stderr)


def _for(settings: Settings, turns: float) -> Settings:
    return settings._replace(turns=np.asarray(turns, float))


def run(task: Task, state: Search, settings: Settings, width: int) -> Search:
    """Go on to the end, or for `settings.turns` if that is 1. `width` series run side by side."""
    if transformed():
        return advance(task, state, settings)
    if task.data.mode == "each":
        return _run_each(task, state, settings, width)
    progress, turns = Progress(), min(settings.turns, max(2e6 // task.data.z.size // 100, 1))
    while not np.all(state.done):
        began = time.monotonic()
        state = jax.block_until_ready(advance(task, state, _for(settings, turns)))
        if settings.turns == 1:
            break
        turns *= 2 if time.monotonic() - began < 0.25 else 1
        value, iterations = -np.asarray(state.best.f).min(), np.asarray(state.iterations).max()
        progress.show(f"iteration {iterations}, log-likelihood {value:.4f}")
    progress.close()
    return state


def side_by_side(states: int, count: int) -> int:
    """How many series to search at once: on a CPU, as many as keep a step in cache."""
    most = max(256 // states, 16) if jax.default_backend() == "cpu" else count
    return min(count, 2 ** (int(most).bit_length() - 1) if most < count else count)


def _run_each(task: Task, state: Search, settings: Settings, width: int) -> Search:
    leaves, structure = jax.tree.flatten(state)
    leaves, data = [np.array(leaf) for leaf in leaves], task.data
    waiting, taken = ~np.asarray(state.done), np.zeros(len(data.z), int)
    progress = Progress()
    while waiting.any():
        chosen = np.flatnonzero(waiting)
        # A narrower batch needs compiling, which is worth it only for a long search.
        if len(chosen) <= width // 8 and taken[chosen].min() >= _STRAGGLING:
            width //= 8
        chosen = chosen[np.argsort(taken[chosen], kind="stable")[:width]]
        rows = np.resize(chosen, width)

        def take(array: Any, rows: np.ndarray = rows) -> Any:
            return array[rows]

        part = dataclasses.replace(task, data=jax.tree.map(take, data))
        turns = min(settings.turns, _TURNS + taken[chosen].min() // 4)
        moved = advance(
            part, jax.tree.unflatten(structure, map(take, leaves)), _for(settings, turns)
        )
        for leaf, new in zip(leaves, jax.tree.leaves(moved), strict=True):
            leaf[chosen] = np.asarray(new)[: len(chosen)]
        taken[chosen] += int(turns)
        waiting[chosen] = ~np.asarray(moved.done)[: len(chosen)] & (settings.turns > 1)
        progress.show(f"{(~waiting).sum()} of {len(waiting)} series finished")
    progress.close()
    return jax.tree.unflatten(structure, leaves)
