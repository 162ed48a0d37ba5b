"""Tasks that give the same answers as another, for less work or with fewer programs to compile.

They are made in Python from concrete data. Under a transformation, a task stays as it is.
"""

from dataclasses import replace

import equinox as eqx
import numpy as np

from jaxkf.core import tuning
from jaxkf.core.precision import transformed, working_precision
from jaxkf.core.sharding import is_sharded, placed_like
from jaxkf.estimation.data import largest
from jaxkf.estimation.nesting import Nesting
from jaxkf.estimation.task import Task
from jaxkf.kalman.solvers.trimmed import Trimmed


def _is_concrete(task: Task) -> bool:
    return not transformed() and not is_sharded(task.data.z)


def is_paddable(task: Task) -> bool:
    """Whether a task is of one series, and can share its programs with those of other lengths."""
    # JAX integers have no say in the precision of a call, and would have one as floats.
    plain = isinstance(task.data.z, np.ndarray) or eqx.is_inexact_array(task.data.z)
    return task.data.mode == "one" and plain and _is_concrete(task) and task.spec.takes_any_length()


def padded(task: Task) -> Task:
    """The task with missing rows after its series, up to a length that many series share."""
    if not is_paddable(task):
        return task
    z, rows = np.asarray(task.data.z), tuning.shared_length(T := task.data.z.shape[1])
    with working_precision(task) as dtype:
        z = np.pad(z.astype(dtype), [(0, 0), (0, rows - T), (0, 0)], constant_values=np.nan)
        data = replace(task.data, z=placed_like(z, task.data.z), lengths=np.array([T]))
        trimmed = task.method == "auto" and tuning.should_trim(rows)
    return Task(task.spec, data, Trimmed() if trimmed else task.method)


def simplified(task: Task) -> Task:
    """The task on a shorter series, such as its differences, if the spec finds one."""
    if not _is_concrete(task):
        return task
    spec, z = task.spec.simplify(original := np.asarray(task.data.z))
    if spec is task.spec:
        return task
    lengths, lost = task.data.lengths, original.shape[1] - z.shape[1]
    z, magnitude = (placed_like(array, task.data.z) for array in (z, largest(original)))
    lengths = None if lengths is None else np.asarray(lengths) - lost
    data = replace(task.data, z=z, lengths=lengths, magnitude=magnitude)
    return replace(task, spec=spec, data=data)


def by_recursion(task: Task) -> Task | None:
    """The task with the spec's own recursion, if it has one. That fails sooner than the filter."""
    if not _is_concrete(task) or task.method not in ("auto", Trimmed()):
        return None
    if (method := task.spec.recursion(np.asarray(task.data.z))) is None:
        return None
    with working_precision(task) as dtype:
        return replace(task, method=method) if dtype == np.float64 else None


def widened(task: Task) -> tuple[Task, Nesting]:
    """The task in a wider family, if the spec has one and its recursion makes that cheap."""
    # To cut the results of JAX arrays back to size would itself compile.
    bare = isinstance(task.data.z, np.ndarray) and is_paddable(task)
    if not bare or (wider := task.spec.widen()) is None or by_recursion(task) is None:
        return task, Nesting()
    spec, nesting = wider
    counts = {name: np.float64(count) for name, count in nesting.counts.items()}
    return replace(task, spec=spec, counts=counts), nesting
