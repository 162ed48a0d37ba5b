"""The one place that chooses a solver, from facts that are known while tracing."""

from typing import Literal

from jaxkf.core import tuning
from jaxkf.core.fast_primal import fast_primal
from jaxkf.core.linalg import Matrix
from jaxkf.kalman.matrices import DiagonalMatrix
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of
from jaxkf.kalman.solvers.batched import InGroups, SharedCovariances
from jaxkf.kalman.solvers.collapsed import Collapsed
from jaxkf.kalman.solvers.fused import Fused
from jaxkf.kalman.solvers.interface import Answer, Query, Recursion, Solver
from jaxkf.kalman.solvers.parallel import Parallel
from jaxkf.kalman.solvers.sequential import Sequential
from jaxkf.kalman.solvers.steady import Steady
from jaxkf.kalman.step import Moments

_NAMES = "auto", "sequential", "parallel", "fused"
Method = Literal["auto", "sequential", "parallel", "fused"] | Solver
"""What users pass as `method=`. A solver is used as it is, which is how tests compare them."""


@fast_primal
def solve(steps: Steps, start: Moments, *, query: Query, method: Method, fast: bool) -> Answer:
    """Answer a query. `fast_primal` has put the batch of any `vmap` into the lanes by now."""
    if not fast:
        return plain(method, steps, start).solve(query.under_derivative(), steps, start)
    solver = method if isinstance(method, Solver) else fastest(method, steps, start)
    return solver.solve(query, steps, start)


def propagate(A: Matrix, c: Matrix, x: Matrix) -> Matrix:
    """Each x of the recurrence x ← A x + c, which is all that a simulation runs over time."""
    fuses = tuning.should_fuse(len(x), 0)
    return _propagate_in_kernel(A, c, x) if fuses else Sequential().recur(A, c, x)[1]


@fast_primal
def _propagate_in_kernel(A: Matrix, c: Matrix, x: Matrix, *, fast: bool) -> Matrix:
    return (Fused("unless exported") if fast else Sequential()).recur(A, c, x)[1]


def plain(method: Method, steps: Steps, start: Moments) -> Recursion:
    """The solver for a method that JAX can differentiate."""
    if method not in _NAMES and not isinstance(method, Solver):
        raise ValueError(f"method must be one of {', '.join(map(repr, _NAMES))}; got {method!r}.")
    if method == "auto" and _leaves_idle(steps, start, fused=False):
        return Parallel(fallback=Sequential())
    return Parallel() if method == "parallel" else Sequential()


def fastest(method: Method, steps: Steps, start: Moments) -> Solver:
    """The solver for a method, with every fast path that these steps allow."""
    A, Q, H, R, observed = steps.covariance_inputs
    series, T, (m, n, _) = lanes_of(steps, start), len(observed), H.shape[-3:]
    # A collapse depends on y, so series that could share their covariances would no longer.
    wide = isinstance(R.cov, DiagonalMatrix) and tuning.should_collapse(n, m)
    collapses = wide and lanes_of(observed) == lanes_of(steps.y)
    whole = _in_xla(method, steps, start)
    fused = _in_kernels(method, steps, start, n + 1 if collapses else m)
    solver = Collapsed(fused or whole, whole) if collapses else fused or whole

    def in_groups(solver: Solver, size: float) -> Solver:
        return InGroups(solver, int(size)) if series >= 2 * size else solver

    if fused:
        return in_groups(solver, tuning.series_in_memory(T, n + m, observed))
    separate = in_groups(solver, tuning.series_per_group(n + m, shared=False))
    if lanes_of(observed) > 1 and lanes_of(A, Q, H, R, start.P) == 1:
        # One block runs the shared covariances in a loop of their own, apart from the many means.
        shared = Steady(T, reuse=False) if whole == Sequential() else whole
        shared = in_groups(shared, tuning.series_per_group(n + m, shared=True))
        return SharedCovariances(shared, otherwise=separate)
    return separate


def _in_xla(method: Method, steps: Steps, start: Moments) -> Recursion:
    """The plain solver, or the same in blocks of steps."""
    solver, (A, Q, H, R, observed) = plain(method, steps, start), steps.covariance_inputs
    T, (m, n, _) = len(observed), H.shape[-3:]
    if solver == Sequential() and (length := tuning.block_length(T, n, m)) < T:
        constant = not any(matrix.varies for matrix in (A, Q.cov, H, R.cov))
        return Steady(length, reuse=constant and tuning.loops_are_cheap())
    return solver


def _in_kernels(method: Method, steps: Steps, start: Moments, m: int) -> Recursion | None:
    """The solver that runs in GPU kernels for m measurements a step, if one should."""
    n, use = len(start.x), "unless exported"
    if method == "fused":
        if n > tuning.FUSED_STATES or m > tuning.FUSED_MEASUREMENTS:
            raise ValueError(
                f'method="fused" takes at most {tuning.FUSED_STATES} states and '
                f'{tuning.FUSED_MEASUREMENTS} measurements; got {n} and {m}. Use method="auto".'
            )
        return Fused()
    if method == "sequential" or not tuning.should_fuse(n, m):
        return None
    if method == "parallel":
        return Parallel(kernels=use)
    return Parallel(Fused(use), use) if _leaves_idle(steps, start, fused=True) else Fused(use)


def _leaves_idle(steps: Steps, start: Moments, fused: bool) -> bool:
    return tuning.should_run_in_parallel(steps.y, lanes_of(steps, start), len(start.x), fused)
