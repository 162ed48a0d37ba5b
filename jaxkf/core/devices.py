"""Which device runs a call, and the facts about it that `tuning.py` needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax
import numpy as np
from jax.core import Tracer

LARGE_JOB = 2**20
"""The `job_size` from which NumPy inputs repay their way to an accelerator and back."""

PROVEN_GPUS: set[str] = set()
"""The compute capabilities on which the fused kernels have passed `python -m bench.gpu --kernels`
and were faster. On those, `method="auto"` chooses them."""

# The memory that is assumed where no device can be asked. The CPU's is a share of the host's.
_ASSUMED_MEMORY = {"cpu": 2**32, "gpu": 60 * 2**30, "tpu": 12 * 2**30}

# JAX makes this part of the key of everything that it traces.
_target = jax.make_user_context(None)


@contextlib.contextmanager
def tuned_for(platform: Literal["cpu", "gpu", "tpu"]) -> Iterator[None]:
    """Choose methods, chunk sizes and unrolling for another platform than the default device's.

    The answers stay the same. Use it around `jax.export` for another platform, or around your own
    `jit` of arrays that lie on the CPU of a machine with an accelerator.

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


def inside_kernel() -> AbstractContextManager[Any]:
    """A context for tracing the body of a GPU kernel."""
    return _target("kernel")


def in_kernel() -> bool:
    """Whether the body of a GPU kernel is being traced."""
    return _target.value == "kernel"


def _kind(name: str) -> Any:
    return name if name in ("cpu", "tpu") else "gpu"


def _default_device() -> Any:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def platform() -> Any:
    """The platform that programs are now tuned for, as `tuned_for` takes it."""
    return _kind(_target.value or _default_device().platform)


def _tuned_device() -> Any:
    """The device that programs are tuned for, or None if it is not the default one."""
    device = _default_device()
    return device if _kind(device.platform) == platform() else None


def memory() -> int:
    """The bytes that programs may use on the device."""
    statistics = (device := _tuned_device()) and device.memory_stats()
    return (statistics or {}).get("bytes_limit") or _ASSUMED_MEMORY[platform()]


def kernels_are_proven() -> bool:
    """Whether the GPU is one of `PROVEN_GPUS`. With none to ask, an H100 is assumed."""
    generation = getattr(_tuned_device(), "compute_capability", "9.0")
    return platform() == "gpu" and generation in PROVEN_GPUS


@functools.singledispatch
def job_size(*args: Any) -> float:
    """The numbers in the arguments of a call that can be worked on side by side.

    A kind of first argument for which that is not all of them registers its own count.
    """
    return sum(map(np.size, jax.tree.leaves(args)))


def following(arrays: list[Any]) -> AbstractContextManager[Any]:
    """A context that tunes for the device to which any of these arrays is committed."""
    if jax.default_backend() != "cpu" and _target.value is None:
        for array in arrays:
            if isinstance(array, jax.Array) and not isinstance(array, Tracer) and array.committed:
                kind = _kind(next(iter(array.devices())).platform)
                return contextlib.nullcontext() if kind == platform() else _target(kind)
    return contextlib.nullcontext()


def chosen_for(args: tuple[Any, ...], float64: bool) -> AbstractContextManager[Any]:
    """A context whose default device is the fastest for a call on NumPy arrays.

    A small job runs on the CPU, unless the user has set `jax.default_device`. So does float64 work
    beside a TPU, which has no float64.
    """
    if (backend := jax.default_backend()) == "cpu" or _cpu() is None:
        return contextlib.nullcontext()
    small = jax.default_device.value is None and job_size(*args) < LARGE_JOB
    on_cpu = small or float64 and backend == "tpu"
    return jax.default_device(_cpu()) if on_cpu else contextlib.nullcontext()


@functools.cache
def _cpu() -> Any:
    """The CPU, unless `jax_platforms` leaves it out."""
    allowed = jax.config.values["jax_platforms"] or "cpu"
    return jax.local_devices(backend="cpu")[0] if "cpu" in allowed else None


def with_these_settings[T](function: Callable[..., T]) -> Callable[..., T]:
    """The function, for another thread, which the caller's `with` blocks would not reach."""
    x64, device, target = jax.enable_x64.value, jax.default_device.value, _target.value

    def call(*args: Any) -> T:
        with jax.enable_x64(x64), jax.default_device(device), _target(target):
            return function(*args)

    return call
