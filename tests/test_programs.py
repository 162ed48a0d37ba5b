"""What jaxkf compiles is bounded, and what is in use stays compiled."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.backend import get_backend

import jaxkf as kf
from jaxkf.core import programs, tuning
from jaxkf.core.fast_primal import fast_primal
from jaxkf.core.precision import compiled

LEVEL = kf.StateSpaceModel(A=1.0, H=1.0, Q=1.0, R=1.0, P0=1.0)
# The budget of these tests holds this many of the smallest programs.
ROOM = 4


@pytest.fixture(autouse=True)
def small_store(monkeypatch):
    monkeypatch.setattr(programs, "_programs", {})
    monkeypatch.setattr(tuning, "PROGRAM_BUDGET", (ROOM + 0.9) * programs._BASE_WEIGHT)


def executables():
    gc.collect()
    return len(get_backend().live_executables())


@compiled
def total(x, *, scale=1):
    return scale * (x * x).sum()


@compiled
def apply(x, *, function):
    return function(x)


def chain(x):
    for _ in range(3 * programs._BASE_WEIGHT):
        x = lax.sin(x)
    return x


DTYPES = [np.float64, np.float32, np.float16, np.int64, np.int32, np.int16, np.int8, np.uint8, bool]
VARIATIONS = {
    "length": lambda i: total(np.ones(1 + i)),
    "dtype": lambda i: total(np.ones(3, DTYPES[i])),
    "option": lambda i: total(np.ones(3), scale=i),
    "function": lambda i: apply(np.ones(3), function=lambda x: x + i),
    "structure": lambda i: apply({i: np.ones(3)}, function=jax.tree.leaves),
    "batch": lambda i: jax.vmap(total)(np.ones((1 + i, 3))),
    "outer batch": lambda i: jax.vmap(jax.vmap(total))(np.ones((1 + i, 2, 3))),
    "batch of tangents": lambda i: jax.vmap(lambda t: jax.jvp(total, (np.ones(3),), (t,))[1])(
        np.ones((1 + i, 3))
    ),
    "batch of linearizations": lambda i: jax.vmap(lambda x: jax.vjp(total, x)[0])(
        np.ones((1 + i, 3))
    ),
    "derivative of a batch": lambda i: jax.vjp(jax.vmap(total), np.ones((1 + i, 3)))[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("variation", VARIATIONS)
def test_executables_level_off_whatever_makes_programs_differ(variation, compilations):
    call = VARIATIONS[variation]
    for i in range(ROOM + 1):
        call(i)
    before = executables()
    compilations.clear()
    for i in range(ROOM + 1, len(DTYPES)):
        call(i)
    assert len(compilations) >= len(DTYPES) - ROOM - 1
    assert executables() <= before


def test_programs_in_use_stay_compiled_and_idle_ones_go(compilations):
    x, stack = np.ones(3), np.ones((2, 3))

    def regulars():
        return total(x), jax.vmap(total)(stack), jax.grad(total)(x)

    total(np.ones(50))
    regulars()
    for size in range(4, 10):
        jax.vmap(total)(np.ones((size, 3)))
        compilations.clear()
        regulars()
        assert not compilations
    assert total(np.ones(50)) == 50
    assert len(compilations) == 1


def test_the_users_own_programs_stay_compiled(compilations):
    own = jax.jit(lambda x: total(x) + 1)
    own(np.ones(3))
    for length in range(4, 4 + 2 * ROOM):
        total(np.ones(length))
    compilations.clear()
    assert float(own(np.ones(3))) == 4
    assert not compilations


@pytest.mark.parametrize(
    "large",
    [
        chain,
        lambda x: lax.fori_loop(0, 2, lambda _, x: chain(x), x),
        fast_primal(lambda x, fast: chain(x)),
    ],
    ids=["plain", "in a loop", "in a fast path"],
)
def test_a_large_program_takes_the_room_of_many_small_ones(large):
    for length in range(1, 1 + ROOM):
        total(np.ones(length))
    full = executables()
    apply(np.ones(1), function=large)
    assert executables() <= full - ROOM + 1
    assert (
        max(program.weight for program in programs._programs.values())
        >= 300 + programs._BASE_WEIGHT
    )


def test_a_program_larger_than_the_budget_is_kept_while_it_is_in_use(monkeypatch, compilations):
    monkeypatch.setattr(tuning, "PROGRAM_BUDGET", 1)
    assert total(np.ones(3)) == total(np.ones(3)) == 3
    assert len(compilations) == 1


def test_a_dropped_trace_is_freed():
    def trace(call):
        constant = np.arange(3.0)
        jax.eval_shape(lambda x: call(x, function=lambda x: x + constant), np.ones(3))
        return weakref.ref(constant)

    constant = trace(compiled(lambda x, function: function(x)))
    gc.collect()
    assert constant() is not None
    for length in range(1, 1 + ROOM):
        total(np.ones(length))
    gc.collect()
    assert constant() is None


def test_a_call_that_raises_keeps_nothing():
    with pytest.raises(ValueError, match="z must have shape"):
        kf.log_likelihood(LEVEL, np.ones((5, 2)))
    assert not programs._programs


def test_the_probe_stays_out_of_the_users_jaxpr():
    for function in (total, jax.vmap(total), jax.vmap(jax.grad(total))):
        assert "jaxkf_probe" not in str(jax.make_jaxpr(function)(jnp.ones((2, 3))))


def test_threads_share_the_store_while_it_drops_programs():
    lengths = np.random.default_rng(0).integers(1, ROOM + 3, 120)
    before, interval = executables(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            totals = list(pool.map(lambda length: total(np.ones(length)), lengths))
    finally:
        sys.setswitchinterval(interval)
    assert totals == list(lengths)
    assert executables() <= before + ROOM


def test_the_budget_holds_three_dozen_fits_with_forecasts(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(programs, "_programs", {})
    job = lambda z: kf.fit(kf.models.local_level(), z).forecast(12).mean  # noqa: E731
    jax.eval_shape(job, np.ones(100))
    assert (
        36 * sum(program.weight for program in programs._programs.values()) <= tuning.PROGRAM_BUDGET
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc/self/maps.")
def test_memory_maps_stay_level_over_300_lengths(monkeypatch):
    monkeypatch.setattr(tuning, "PROGRAM_BUDGET", 10_000)
    counts, maps = [], []
    for length in range(10, 310):
        assert np.isfinite(kf.log_likelihood(LEVEL, np.ones(length)))
        counts.append(len(get_backend().live_executables()))
        maps.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert max(counts[50:]) <= max(counts[:50]) + 2
    # Keeping every program would add at least three maps for each of the 250 later lengths.
    assert max(maps[50:]) <= max(maps[:50]) + 250
