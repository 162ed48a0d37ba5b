"""Every choice that is made for speed alone: thresholds, cache budgets, and hints to XLA.

Nothing here changes an answer beyond rounding. `devices.py` says which device runs the work, and no
other module asks. A CPU's figures were measured with `python -m bench`. An accelerator's follow
from the counts of `python -m bench.launches`, and have not been timed.
"""

import math
import os
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkf.core import devices


def _on_cpu() -> bool:
    return devices.platform() == "cpu"


# Memory

PROGRAM_BUDGET = 240_000
"""The equations of all the compiled programs that are kept. On a CPU each takes up to 7 kB and
0.17 memory maps, of the 65,530 that Linux allows. A fit with its forecast has 5,000 to 8,000."""

STREAM_BLOCK_BYTES = 2**23
"""The streamed samples that go to the device at once: enough to hide the cost of a call."""


def history_limits() -> tuple[int, int]:
    """Two sizes in bytes, for the gains that a gradient keeps for its backward pass.

    A smaller history is kept, and a larger one computed again. So is one in between, if a steady
    state makes that cheap.
    """
    return (2**25, 2**28) if _on_cpu() else (devices.memory() // 4, devices.memory() // 4)


def series_in_memory(steps: int, size: int, like: Any) -> int:
    """How many series the memory holds with their results, at `size` states and measurements."""
    return max(devices.memory() // (12 * steps * size**2 * like.dtype.itemsize), 16)


def rows_per_chunk(numbers: int, like: Any, least: int = 1) -> int:
    """How many rows to work on at once, if each needs this many numbers of the dtype of `like`.

    A CPU is fastest while the work stays in its cache. An accelerator only needs bounded memory.
    """
    budget = 2**18 if _on_cpu() else 2**29
    return max(budget // (max(numbers, 1) * like.dtype.itemsize), least)


def even_length(rows: int, most: int) -> int:
    """The length of equal chunks of about `most` rows. A multiple of 16 fills vector registers."""
    return min(rows, 16 * math.ceil(rows / (16 * math.ceil(rows / most))))


def series_per_group(size: int, shared: bool = False) -> float:
    """How many series to filter at once, if each has `size` states and measurements.

    On a CPU, a step of them all should stay in cache. Series that share their covariances come in
    larger groups, as every group computes those again.
    """
    return max(512 // size, 128 if shared else 16) if _on_cpu() else math.inf


def fit_size(z: Any) -> float:
    """The `devices.job_size` of a fit to z (B, T, m), which reads z many times.

    A few series leave an accelerator waiting on the many small steps of the search.
    """
    return 8 * z.size if len(z) >= 256 else 0


def searches_per_group(searches: int, states: int, in_memory: int) -> int:
    """How many fits to run in one batch. It is small on a CPU, as each waits for the slowest."""
    if _on_cpu():
        return min(searches, max(128 // states, 16))
    return math.ceil(searches / math.ceil(searches / in_memory))


def concurrent_groups() -> int:
    """How many such batches to run at once. A program of small steps keeps only one core busy."""
    return (os.process_cpu_count() or 1) if _on_cpu() else 1


def should_narrow(width: int, evaluations: int, steps: int) -> bool:
    """Whether the last few fits of a batch have run long enough to repay compiling a narrower one.

    An accelerator compiles for longer, and is no faster on a few thousand fits than on a few.
    """
    if _on_cpu():
        return evaluations >= 60 and evaluations * steps >= 60_000
    return evaluations >= 250 and width >= 4096


def _rounded_up(count: int, unit: int) -> int:
    """A multiple of the unit. A large count grows by at most a quarter."""
    step = max(2 ** ((count - 1).bit_length() - 3), unit)
    return int(step * math.ceil(count / step))


def shared_length(rows: int) -> int:
    """The length to which a series is padded, so that series of similar lengths share programs."""
    return max(_rounded_up(rows, 64), 128)


def shared_horizon(steps: int) -> int:
    """The same for the steps of a forecast."""
    return 32 if steps <= 32 else shared_length(steps)


def shared_order(order: int) -> int | None:
    """The same for the larger of an ARMA model's two orders; None if that is too rare to share."""
    return next((shared for shared in (3, 5) if order <= shared), None)


def shared_demonstrations(count: int, by_em: bool) -> int:
    """The same for the demonstrations of a skill. Each iteration of EM pays for the padding."""
    return 1 if count == 1 else _rounded_up(count, 4 if by_em else 16)


# Loops and branches


def loops_are_cheap() -> bool:
    """Whether to skip work by a branch, and to run a batch as a loop over its members.

    An accelerator would wait for the host at every branch, and wants its batches whole.
    """
    return _on_cpu()


def unrolled_steps() -> int:
    """The time steps in one turn of a loop. On an accelerator, kernels then fuse across steps."""
    return 1 if _on_cpu() else 4


def unrolled_pivots() -> float:
    """Up to this size, a Cholesky factorization is written out and not looped."""
    return math.inf if devices.in_kernel() else 8


def unrolled_gram_schmidt(many_lanes: bool) -> float:
    """The same for Gram-Schmidt, which is slow to compile. On a CPU it pays only on many lanes."""
    return 4 * many_lanes if _on_cpu() else unrolled_pivots()


SHORT_SERIES = 320
"""Up to this many steps, a series gains nothing from blocks."""


def block_length(steps: int, states: int, measurements: int) -> int:
    """The steps in a block, after which the filter may find that it has reached a steady state.

    It is near 64, and divides the series if it can. A step of a scalar model costs less than
    keeping track of blocks.
    """
    if steps <= SHORT_SERIES or states == measurements == 1:
        return steps
    return min(range(40, 81), key=lambda length: (-steps % length, abs(length - 64)))


FUSED_STATES, FUSED_MEASUREMENTS = 8, 9
"""The largest model that a kernel takes. Its code grows with the cube of the size."""


def should_fuse(states: int, measurements: int) -> bool:
    """Whether to run the loops over time inside GPU kernels."""
    small = states <= FUSED_STATES and measurements <= FUSED_MEASUREMENTS
    return small and devices.kernels_are_proven()


def should_trim(steps: int) -> bool:
    """Whether a padded series should run in a loop that stops at its own end."""
    return _on_cpu() and steps <= SHORT_SERIES


def should_run_in_parallel(z: Any, series: int, states: int, fused: bool) -> bool:
    """Whether a sequential loop over z (T, m, 1, lanes) would leave an accelerator waiting.

    A fused loop waits far less, so the series must then be longer.
    """
    steps, size = len(z), states + z.shape[1]
    idle = steps >= 4096 and series < 256 if fused else steps >= 200 and series * size**2 < 2**17
    return (
        not _on_cpu()
        and idle
        and 48 * series * steps * size**2 * z.dtype.itemsize < devices.memory()
    )


def parallel_run(steps: int, in_kernels: bool) -> int:
    """The steps that a parallel scan takes in turn.

    With 16, it does at most half as much work again as the leanest scan, and launches about as
    many kernels. Inside a kernel a turn costs little, so the fewest levels are best.
    """
    levels = math.ceil(math.log(max(steps, 2), 256))
    return max(math.ceil(steps ** (1 / levels)), 2) if in_kernels else 16


def should_collapse(states: int, measurements: int) -> bool:
    """Whether reducing each step's measurements to `states + 1` saves more than it costs."""
    return measurements >= max(3 * states, 20)


def should_fuse_e_step(numbers: int) -> bool:
    """Whether the fused E-step pays, where the generic one would hold this many numbers.

    It must be checked, and an accelerator waits on the host for the result of each check.
    """
    return _on_cpu() or numbers >= 2**23


def should_blank_in_place(size: int) -> bool:
    """Whether fresh memory for a copy of a result can cost more than computing it did."""
    return _on_cpu() and size >= 2**18


# Matrices


def should_call_lapack(size: int) -> bool:
    """Whether a factorization is large enough to repay a call that costs a whole filter step."""
    return _on_cpu() and size > 16


def should_write_out_solve(size: int) -> bool:
    """Whether to solve many small systems by array arithmetic, which a kernel can hold too."""
    return not _on_cpu() and size <= unrolled_pivots()


LONGEST_FUSED_SUM = 32
"""XLA:CPU splits a longer sum, and then writes out its terms."""


def product_method(a: Any, b: Any, platform: str) -> Literal["sum", "fused", "runs", "library"]:
    """How to multiply matrices (..., rows, columns, lanes). A wrong way can be 40 times slower."""
    (rows, inner, a_lanes), (columns, b_lanes) = a.shape[-3:], b.shape[-2:]
    shortest = min(rows, inner, columns)
    if platform != "cpu":
        # A product with a short side fuses with its neighbours, which saves a launch.
        return "sum" if shortest <= 16 else "library"
    # One left factor for many lanes, or for many vectors, makes one large product.
    shared = a.shape == (rows, inner, 1)
    many_lanes = shared and b.ndim == 3 and b_lanes > 1 and min(rows, inner) >= 20
    many_vectors = shared and b.ndim > 3 and columns == b_lanes == 1 and min(rows, inner) >= 12
    if shortest >= 28 or many_lanes or many_vectors:
        return "library"
    if inner <= LONGEST_FUSED_SUM:
        return "fused"
    if min(a_lanes, b_lanes) == 1:
        return "library"
    # For so few sums, writing out the terms costs little.
    return "sum" if rows * columns <= 4 else "runs"


def _add(total: Array, term: Array) -> Array:
    return total - (-term)


def fused_sum(terms: Array, axis: int) -> Array:
    """A sum that XLA:CPU does not recognize. It would write out the terms, and call its library."""
    # JAX keeps a trace of each reducing function, so this must not be a new one for each sum.
    return lax.reduce(terms, np.zeros((), terms.dtype), _add, (axis % terms.ndim,))


def stored_mask(array: Array, keep: Array) -> Array:
    """`array * keep` as a quotient, which XLA stores. It would repeat a product at every use."""
    return array * keep if devices.in_kernel() else array / jnp.where(keep > 0, 1, jnp.inf)
