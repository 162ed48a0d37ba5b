"""Run the compiled search from Python, pausing it to show progress and to drop finished series."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core import devices, tuning
from jaxkf.core.precision import compiled, resident, transformed
from jaxkf.core.progress import progress
from jaxkf.core.sharding import is_sharded
from jaxkf.data.arrays import namespace
from jaxkf.estimation.data import Inputs
from jaxkf.estimation.search import Search, Settings
from jaxkf.estimation.task import Task, advance

_FIRST_PAUSE = 20_000
"""A single fit first reports its progress after it has filtered this many measurements."""
_REGROUP_AFTER = 6
"""The evaluations after which `fit_each` first regroups its series."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Driver:
    """Runs the searches of a task, all through one compiled program."""

    task: Task
    settings: Settings
    width: int = field(metadata={"static": True})
    """How many searches that program takes at once."""

    def run(self, state: Search) -> Search:
        """Run each search to its end."""
        # Processes that share the work must all take the same steps, whatever their clocks say.
        if transformed() or is_sharded(self.task.data.z):
            starts = np.size(state.done) // len(self.task.data.z) or 1
            return advance(self.task, state, self.settings, most=max(self.width // starts, 1))
        with resident(self.task) as (task, to_caller):
            driver = replace(self, task=task)
            run = driver._run_each if task.data.mode == "each" else driver._run_one
            return to_caller(run(state))

    def gradients(self, state: Search, offsets: np.ndarray, unit: Any) -> Float[Array, "*B k p"]:
        """The objective's gradient at `state.best.x + offset * unit`, for each of k offsets (p,).

        `state` holds one search for each estimate. A gradient is NaN where the model is invalid.
        """
        xp, (k, p), each = namespace(unit), offsets.shape, self.task.data.mode == "each"

        def gradient(offset: Any, state: Search = state) -> Any:
            state = state.evaluating(state.best.x + offset * unit)
            return (self.run(state) if each else advance(self.task, state, self.settings)).best.g

        if transformed():
            return jnp.moveaxis(jax.lax.map(gradient, offsets), 0, -2)
        if each or self.width == 1:
            return xp.stack([gradient(offset) for offset in offsets], -2)
        # The program was compiled for `width` starting points, so it takes as many offsets.
        stack = jax.tree.map(lambda a: xp.broadcast_to(a, (self.width, *a.shape)), state)
        groups = np.resize(offsets, (-(-k // self.width), self.width, p))
        return xp.concatenate([gradient(group, stack) for group in groups])[:k]

    def _pausing_after(self, evaluations: float) -> Settings:
        return self.settings._replace(max_evaluations=np.asarray(evaluations, float))

    def _run_one(self, state: Search) -> Search:
        """Run the searches of one estimate, with a pause every quarter of a second or so."""
        evaluations = max(_FIRST_PAUSE // self.task.data.z.size, 1)
        state = advance(self.task, state, self._pausing_after(evaluations))
        with progress() as show:
            while not np.all(state.done):
                began = time.monotonic()
                state = advance(self.task, state, self._pausing_after(evaluations))
                value = -np.asarray(state.best.f).min()  # This waits for the device.
                evaluations *= 2 if time.monotonic() - began < 0.25 else 1
                show(f"iteration {np.asarray(state.iterations).max()}, log-likelihood {value:.4f}")
        return state

    def _run_each(self, state: Search) -> Search:
        """Run the searches of `fit_each` in batches, which are refilled with unfinished ones.

        Each starting point of each series is a search of its own.
        """
        shape, width, spent = np.shape(state.done), self.width, np.zeros(np.size(state.done), int)
        cores, on_host = tuning.concurrent_groups(), tuning.loops_are_cheap()
        state = jax.tree.map(np.array, state) if on_host else state

        @devices.with_these_settings
        def run_batch(chosen: np.ndarray) -> None:
            nonlocal state
            where = np.unravel_index(np.resize(chosen, width), shape)
            settings = self._pausing_after(evaluations := _REGROUP_AFTER + spent[chosen].min() // 4)
            spent[chosen] += evaluations
            if not on_host:
                state = _advance_on_device(self.task, state, Inputs(where), settings)
                return
            batch = jax.device_get(_advance_some(self.task, state, where, settings))
            for leaf, new in zip(jax.tree.leaves(state), jax.tree.leaves(batch), strict=True):
                leaf[where] = new

        with ThreadPoolExecutor(cores) as pool, progress() as show:
            while not (done := np.asarray(state.done)).all():
                if spent.any():
                    show(f"{done.reshape(shape[0], -1).all(1).sum()} of {shape[0]} series finished")
                chosen = np.flatnonzero(~done)
                few, steps = len(chosen) <= width // 8, self.task.data.z.shape[1]
                if few and tuning.should_narrow(width, spent[chosen].min(), steps):
                    width //= 8
                # The first batch runs alone, so that the program is compiled only once.
                chosen = chosen[: width * (cores if spent.any() else 1)]
                list(pool.map(run_batch, np.array_split(chosen, -(-len(chosen) // width))))
        return state


def _advance_some(task: Task, state: Search, where: tuple[Any, ...], settings: Settings) -> Search:
    """Advance the searches at these indexes of series and starts, and give them as one batch."""
    batch = jax.tree.map(lambda a: a[where], state)
    return advance(replace(task, data=task.data.take(where[0])), batch, settings)


@compiled
def _advance_on_device(task: Task, state: Search, where: Inputs, settings: Settings) -> Search:
    """The same, with the batch put back among the others, so that nothing crosses to the host."""
    batch = _advance_some(task, state, where.tree, settings)
    return jax.tree.map(lambda a, new: a.at[where.tree].set(new), state, batch)
