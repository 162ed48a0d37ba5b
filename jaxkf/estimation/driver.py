"""Running a search from Python, a stretch at a time, to show progress and drop finished series."""

import dataclasses
import os
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxkf.core import tuning
from jaxkf.core.precision import transformed
from jaxkf.core.progress import progress
from jaxkf.core.sharding import is_sharded
from jaxkf.estimation.search import Search
from jaxkf.estimation.task import Settings, Task, advance

# The measurements that one search evaluates before it first returns to Python.
_FIRST_STRETCH = 20_000
# The turns that a batch takes at a time, and after which a series counts as slow.
_TURNS, _STRAGGLING = 6, 60


def _for(settings: Settings, turns: float) -> Settings:
    return settings._replace(turns=np.asarray(turns, float))


def run(task: Task, state: Search, settings: Settings, width: int) -> Search:
    """Go on to the end, or for one turn if `settings.turns` is 1, on `width` series at a time."""
    # Processes that share the work must all take the same steps, whatever their clocks say.
    if transformed() or is_sharded(task.data.z):
        return advance(task, state, settings)
    if task.data.mode == "each":
        return _run_each(task, state, settings, width)
    turns = min(settings.turns, max(_FIRST_STRETCH // task.data.z.size, 1))
    with progress() as show:
        while not np.all(state.done):
            began = time.monotonic()
            state = jax.block_until_ready(advance(task, state, _for(settings, turns)))
            if settings.turns == 1:
                break
            turns *= 2 if time.monotonic() - began < 0.25 else 1
            value, iterations = -np.asarray(state.best.f).min(), np.asarray(state.iterations).max()
            show(f"iteration {iterations}, log-likelihood {value:.4f}")
    return state


def side_by_side(states: int, count: int) -> int:
    """How many series to search at once: on a CPU, as many as keep a step in cache."""
    return int(min(count, tuning.searches_per_group(states)))


def _run_each(task: Task, state: Search, settings: Settings, width: int) -> Search:
    leaves, structure = jax.tree.flatten(state)
    # Where a series has several starts, each is a search of its own and ends on its own.
    lead, searches = np.shape(state.done), np.size(state.done)
    leaves = [np.array(leaf).reshape(searches, *leaf.shape[len(lead) :]) for leaf in leaves]
    starts = searches // lead[0]
    x64, platform = jax.enable_x64.value, tuning.platform()
    waiting, taken = ~np.ravel(state.done), np.zeros(searches, int)

    def stretch(chosen: np.ndarray) -> None:
        rows, turns = (
            np.resize(chosen, width),
            min(settings.turns, _TURNS + taken[chosen].min() // 4),
        )
        # The caller's `with` blocks do not reach other threads.
        with jax.enable_x64(x64), tuning.tuned_for(platform):
            part = dataclasses.replace(
                task, data=jax.tree.map(lambda a: a[rows // starts], task.data)
            )
            states = jax.tree.unflatten(structure, [leaf[rows] for leaf in leaves])
            moved = jax.device_get(advance(part, states, _for(settings, turns)))
        for leaf, new in zip(leaves, jax.tree.leaves(moved), strict=True):
            leaf[chosen] = new[: len(chosen)]
        taken[chosen] += int(turns)
        waiting[chosen] = ~moved.done[: len(chosen)] & (settings.turns > 1)

    # One program of small steps keeps only one core busy.
    cores = os.cpu_count() or 1
    with ThreadPoolExecutor(cores) as pool, progress() as show:
        while len(chosen := np.flatnonzero(waiting)):
            # A narrower batch needs compiling, which is worth it only for a long search.
            if len(chosen) <= width // 8 and taken[chosen].min() >= _STRAGGLING:
                width //= 8
            # The first batch runs alone, so that only it compiles.
            chosen = chosen[: width * (cores if taken.any() else 1)]
            list(pool.map(stretch, np.array_split(chosen, -(-len(chosen) // width))))
            left = waiting.reshape(-1, starts).any(1)
            show(f"{(~left).sum()} of {lead[0]} series finished")
    return jax.tree.unflatten(structure, [a.reshape(*lead, *a.shape[1:]) for a in leaves])
