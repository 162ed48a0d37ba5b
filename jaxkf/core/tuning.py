"""Every choice that is made for speed alone: thresholds, cache budgets, and hints to XLA.

Nothing here changes an answer beyond rounding, and no other module asks which platform this is.
The figures for a CPU were measured with `python -m bench`. Those for an accelerator aim at few
kernel launches, and have not been measured on one.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

# JAX makes this part of the key of everything that it traces.
_target = jax.make_user_context(None)


@contextlib.contextmanager
def tuned_for(platform: Literal["cpu", "gpu", "tpu"]) -> Iterator[None]:
    """Choose methods, chunk sizes and unrolling for another platform than JAX's default one.

    The answers stay the same. Use it around `jax.export` for another platform, or for work that
    is placed on the CPU of a machine with an accelerator.

    Args:
        platform: "cpu", "gpu" or "tpu".

    Returns:
        A context manager. The choice holds inside its `with` block, in this thread.

    >>> import jaxkf as kf
    >>> with kf.tuned_for("gpu"):
    ...     print(kf.log_likelihood(kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0=1), [1.0]).round(4))
    -1.6349
    """
    if platform not in ("cpu", "gpu", "tpu"):
        raise ValueError(f'platform must be "cpu", "gpu" or "tpu"; got {platform!r}.')
    with _target(platform):
        yield


def platform() -> Any:
    """The platform that programs are now tuned for, as `tuned_for` takes it."""
    name = _target.value or jax.default_backend()
    return name if name in ("cpu", "tpu") else "gpu"


def _on_cpu() -> bool:
    return platform() == "cpu"


def float64_device() -> contextlib.AbstractContextManager[Any]:
    """A context in which float64 work can run. A TPU has no float64, so it uses the CPU."""
    return jax.default_device("cpu") if jax.default_backend() == "tpu" else contextlib.nullcontext()


# Memory

PROGRAM_BUDGET = 240_000
"""The equations of all the compiled programs that are kept. On a CPU each takes up to 7 kB and
0.17 memory maps, of the 65,530 that Linux allows. A fit with its forecast has 5,000 to 8,000."""

STREAM_BLOCK_BYTES = 2**23
"""The streamed samples that go to the device at once: enough to hide the cost of a call."""

SMALL_HISTORY, LARGE_HISTORY = 2**25, 2**28
"""The bytes of the gains that a gradient keeps for its backward pass. A small history is kept, and
a large one computed again. So is one in between, if a steady state makes that cheap."""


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


def searches_per_group(states: int) -> float:
    """How many fits to run in one batch. It is small on a CPU, as each waits for the slowest."""
    return max(128 // states, 16) if _on_cpu() else math.inf


# Loops and branches


def loops_are_cheap() -> bool:
    """Whether to skip work by a branch, and to run a batch as a loop over its members.

    An accelerator would wait for the host at every branch, and wants its batches whole.
    """
    return _on_cpu()


def unrolled_steps() -> int:
    """The time steps in one turn of a loop. On an accelerator, kernels then fuse across steps."""
    return 1 if _on_cpu() else 4


UNROLLED_PIVOTS = 8
"""Up to this size, a Cholesky factorization is written out and not looped."""


def unrolled_gram_schmidt(many_lanes: bool) -> int:
    """The same for Gram-Schmidt, which is slow to compile. On a CPU it pays only on many lanes."""
    return 4 * many_lanes if _on_cpu() else UNROLLED_PIVOTS


def block_length(steps: int, states: int, measurements: int) -> int:
    """The steps in a block, after which the filter may find that it has reached a steady state.

    It is near 64, and divides the series if it can. A short series gains nothing from blocks, and
    a step of a scalar model costs less than keeping track of them.
    """
    if steps <= 320 or states == measurements == 1:
        return steps
    return min(range(40, 81), key=lambda length: (-steps % length, abs(length - 64)))


def should_run_in_parallel(steps: int, series: int) -> bool:
    """Whether an accelerator would wait on the launches of a sequential loop over time."""
    return not _on_cpu() and steps >= 2048 and series < 256


PARALLEL_RUN = 16
"""The steps that a parallel scan takes in turn. It then does at most half as much work again as
the leanest scan, and launches about as many kernels."""


def should_collapse(states: int, measurements: int) -> bool:
    """Whether reducing each step's measurements to `states + 1` saves more than it costs."""
    return measurements >= max(3 * states, 20)


def should_blank_in_place(size: int) -> bool:
    """Whether fresh memory for a copy of a result can cost more than computing it did."""
    return _on_cpu() and size >= 2**18


# Matrices


def should_call_lapack(size: int) -> bool:
    """Whether a factorization is large enough to repay a call that costs a whole filter step."""
    return _on_cpu() and size > 16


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
    return array / jnp.where(keep > 0, 1, jnp.inf)
