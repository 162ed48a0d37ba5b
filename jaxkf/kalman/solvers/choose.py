"""The one place that chooses a solver, from facts that are known while tracing."""

from typing import Literal

from jaxkf.core import tuning
from jaxkf.core.fast_primal import fast_primal
from jaxkf.kalman.matrices import DiagonalMatrix
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of
from jaxkf.kalman.solvers.batched import InGroups, SharedCovariances
from jaxkf.kalman.solvers.collapsed import Collapsed
from jaxkf.kalman.solvers.interface import Answer, Query, Solver
from jaxkf.kalman.solvers.parallel import Parallel
from jaxkf.kalman.solvers.sequential import Sequential
from jaxkf.kalman.solvers.steady import Steady
from jaxkf.kalman.step import Moments

Method = Literal["auto", "sequential", "parallel"] | Solver
"""What users pass as `method=`. A solver is used as it is, which is how tests compare them."""


@fast_primal
def solve(steps: Steps, start: Moments, *, query: Query, method: Method, fast: bool) -> Answer:
    """Answer a query. `fast_primal` has put the batch of any `vmap` into the lanes by now."""
    if not fast:
        return plain(method, steps, start).solve(query.under_derivative(), steps, start)
    solver = method if isinstance(method, Solver) else fastest(method, steps, start)
    return solver.solve(query, steps, start)


def plain(method: Method, steps: Steps, start: Moments) -> Solver:
    """The solver for a method that JAX can differentiate."""
    if method not in ("auto", "sequential", "parallel") and not isinstance(method, Solver):
        raise ValueError(f'method must be "auto", "sequential" or "parallel"; got {method!r}.')
    if method == "auto" and tuning.should_run_in_parallel(len(steps.y), lanes_of(steps, start)):
        return Parallel(fallback=Sequential())
    return Parallel() if method == "parallel" else Sequential()


def fastest(method: Method, steps: Steps, start: Moments) -> Solver:
    """The plain solver, with every fast path that these steps allow."""
    solver, series = plain(method, steps, start), lanes_of(steps, start)
    A, Q, H, R, observed = steps.covariance_inputs
    T, (m, n, _) = len(observed), H.shape[-3:]
    if solver == Sequential() and (length := tuning.block_length(T, n, m)) < T:
        constant = not any(matrix.varies for matrix in (A, Q.cov, H, R.cov))
        solver = Steady(length, reuse=constant and tuning.loops_are_cheap())

    def in_groups(solver: Solver, shared: bool) -> Solver:
        size = tuning.series_per_group(n + m, shared)
        return InGroups(solver, int(size)) if series >= 2 * size else solver

    # A collapse depends on y, so series that could share their covariances would no longer.
    wide = isinstance(R.cov, DiagonalMatrix) and tuning.should_collapse(n, m)
    collapses = wide and lanes_of(observed) == lanes_of(steps.y)
    separate = in_groups(Collapsed(solver) if collapses else solver, shared=False)
    if lanes_of(observed) > 1 and lanes_of(A, Q, H, R, start.P) == 1:
        # One block runs the shared covariances in a loop of their own, apart from the many means.
        shared = Steady(T, reuse=False) if solver == Sequential() else solver
        return SharedCovariances(in_groups(shared, shared=True), otherwise=separate)
    return separate
