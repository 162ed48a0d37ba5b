"""How a pass over time takes a batch of series."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core import tuning
from jaxkf.core.fast_primal import fast_primal
from jaxkf.core.transforms import map_chunks
from jaxkf.kalman.forward import covariance_inputs
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of
from jaxkf.kalman.start import Moments

T = TypeVar("T")

# This many series keep an accelerator busy without working in parallel over time.
_MANY = 256
# How many states and measurements, summed over series, a CPU works on at once.
_CACHED = 512
# The least group of series that share covariances, as every group computes those again.
_SHARING = 128


def over_series(function: Callable[..., T]) -> Callable[..., T]:
    """A `fast_primal` for `function(steps, start, method=)`, with the fast paths for batches."""

    @fast_primal
    @functools.wraps(function)
    def call(steps: Steps, start: Moments, *, method: str, fast: bool, **options: Any) -> T:
        if method == "guarded" and lanes_of(steps, start) >= _MANY:
            method = "sequential"
        run = jax.jit(functools.partial(function, method=method, fast=fast, **options))
        *matrices, observed = covariance_inputs(steps)
        if not fast or lanes_of(observed) == 1 or lanes_of(matrices, start.P) > 1:
            return _in_cache(run, steps, start) if fast else run(steps, start)

        # Series that share a model share its covariances too, if they have the same gaps.
        common = observed.min(-1, keepdims=True)

        def shared() -> T:
            found = _in_cache(run, steps._replace(observed=common), start, _SHARING)
            shapes = run.eval_shape(steps, start)
            return jax.tree.map(lambda a, like: jnp.broadcast_to(a, like.shape), found, shapes)

        return lax.cond((observed == common).all(), shared, lambda: _in_cache(run, steps, start))

    return call


def _in_cache(run: Any, steps: Steps, start: Moments, least: int = 16) -> Any:
    """On a CPU, take as many series at a time as keep a step in cache."""
    lanes, (m, n, _) = lanes_of(steps, start), steps.H.shape[-3:]
    width = max(_CACHED // (n + m), least)
    if not tuning.loops_are_cheap() or lanes < 2 * width:
        return run(steps, start)
    given = steps, start
    rows = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0) if a.shape[-1] > 1 else None, given)

    def some(rows: Any) -> Any:
        pick = lambda a, row: a if row is None else jnp.moveaxis(row, 0, -1)  # noqa: E731
        found = run(*jax.tree.map(pick, given, rows))
        count = len(jax.tree.leaves(rows)[0])
        return jax.tree.map(
            lambda a: jnp.moveaxis(jnp.broadcast_to(a, (*a.shape[:-1], count)), -1, 0), found
        )

    found = map_chunks(some, rows, width)
    return jax.tree.map(
        lambda a, like: jnp.moveaxis(a, 0, -1)[..., : like.shape[-1]],
        found,
        run.eval_shape(steps, start),
    )
