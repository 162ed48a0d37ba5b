"""The recursions as associative scans (Särkkä and García-Fernández, 2021)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core import tuning
from jaxkf.core.kernel import Use, kernel_scan
from jaxkf.core.linalg import Matrix, diagonal, eye, join, mm, solve, square_root, symmetric, tr
from jaxkf.core.precision import eps
from jaxkf.core.transforms import select
from jaxkf.kalman.matrices import varies
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import Ends, lanes_of, recur_once, shift, widen
from jaxkf.kalman.solvers.interface import History, Keep, Recursion, assess
from jaxkf.kalman.step import Cov, Gain, Moments, predict_covariance, update_covariance


@dataclasses.dataclass(frozen=True)
class Parallel(Recursion):
    """All the steps at once, in a time that grows with the logarithm of their number."""

    fallback: Recursion | None = None
    """Takes the forward pass where the scan is inaccurate. Without one, that is a failure."""
    kernels: Use | None = None
    """Whether to combine steps inside GPU kernels. JAX cannot then differentiate the solver."""

    def forward(self, steps: Steps, start: Moments, keep: Keep) -> History:
        def parallel() -> History:
            predicted, gain, wrong = _covariances(start.P, steps, self.prefixes)
            accuracy, factors = assess(steps, predicted, gain)
            means = self.means(start.x, steps, factors)[1]
            return History(accuracy._replace(wrong=wrong), keep(predicted, gain), means)

        attempt, lanes = parallel(), lanes_of(steps, start)
        if (fallback := self.fallback) is None:
            return attempt
        # A derivative gets an attempt of its own, so that it never meets the NaN of a failed one.
        return lax.cond(
            attempt.accuracy.wrong.any(),
            lambda: widen(fallback.forward(steps, start, keep), lanes),
            lambda: widen(attempt if self.kernels else parallel(), lanes),
        )

    def recur(
        self, F: Matrix, u: Matrix, x: Matrix, reverse: bool = False, both: bool = False
    ) -> Ends:
        def compose(first: tuple[Matrix, Matrix], then: tuple[Matrix, Matrix]) -> Any:
            F = mm(first[0], then[0]) if reverse else mm(then[0], first[0])
            return F, recur_once(first[1], then[0], then[1], reverse, both)

        F, u = self.prefixes(compose, (F, widen(u, lanes_of(F, u))), reverse)
        after = recur_once(x, F, u, reverse, both)
        return after[0 if reverse else -1], shift(after, x, reverse)

    def accumulate(self, combine: Callable[[Any, Any], Any], nothing: Any, steps: Any) -> Any:
        return self.prefixes(combine, combine(nothing, steps))

    def prefixes[T](self, combine: Callable[[T, T], T], steps: T, reverse: bool = False) -> T:
        """What `lax.associative_scan` gives, from a program that hardly grows with the steps.

        Short runs of steps are combined side by side, and then their totals. `combine` must be
        finite on zeros, which stand in where there is nothing to combine.
        """
        each, count = jax.tree.map, len(jax.tree.leaves(steps)[0])
        run = tuning.parallel_run(count, in_kernels=self.kernels is not None)
        runs, order = -(-count // run), -1 if reverse else 1

        def cut(a: Matrix) -> Matrix:
            a = jnp.pad(a[::order], [(0, -count % run)] + [(0, 0)] * (a.ndim - 1))
            return a.reshape(runs, run, *a.shape[1:]).swapaxes(0, 1)

        def led_by(totals: T, distance: Any, partial: T) -> T:
            """Each run's results, after the total of the run that lies `distance` before it."""
            led = (jnp.arange(runs) >= distance)[:, None, None, None]
            earlier = each(lambda a: jnp.where(led, a[jnp.arange(runs) - distance], 0), totals)
            earlier = each(lambda a, like: jnp.broadcast_to(a, like.shape), earlier, partial)
            return select(led, combine(earlier, partial), partial)

        def double(i: Any, totals: T) -> T:
            return led_by(totals, 1 << i, totals)

        partial = self._along_runs(combine, each(cut, steps))
        if runs > 1:
            totals = each(lambda a: a[-1], partial)
            if self.kernels:
                totals = self.prefixes(combine, totals)
            else:
                totals = lax.fori_loop(0, (runs - 1).bit_length(), double, totals)
            partial = led_by(totals, 1, partial)
        return each(lambda a: lax.collapse(a.swapaxes(0, 1), 0, 2)[:count][::order], partial)

    def _along_runs[T](self, combine: Callable[[T, T], T], steps: T) -> T:
        """The running totals of arrays (run, runs, rows, columns, lanes) along their first axis."""
        each, scan, lanes = jax.tree.map, lax.scan, lanes_of(steps)
        if self.kernels:
            # A kernel gives each run a lane.
            steps = each(lambda a: lax.collapse(jnp.moveaxis(a, 1, -2), -2), widen(steps, lanes))
            scan = functools.partial(kernel_scan, use=self.kernels)
        first, rest = each(lambda a: a[0], steps), each(lambda a: a[1:], steps)
        later = scan(lambda total, step: (total := combine(total, step), total), first, rest)[1]
        totals = each(lambda a, b: jnp.concatenate([a[None], b]), first, later)
        apart = lambda a: jnp.moveaxis(a.reshape(*a.shape[:-1], -1, lanes), -2, 1)  # noqa: E731
        return each(apart, totals) if self.kernels else totals


def _covariances(P: Cov, steps: Steps, prefixes: Any) -> tuple[Cov, Gain, Matrix]:
    """The predicted covariance and the gain of each step, and 1 where they are wrong."""
    A, Q, H, R, observed = steps.covariance_inputs
    filtered = prefixes(_compose, _single_steps(P.cov, A, Q.cov, H, R.cov, observed)).B
    root = None if P.root is None else square_root(lax.stop_gradient(filtered))
    after = predict_covariance(Cov(filtered, root), A, Q)
    predicted = jax.tree.map(shift, after, P)
    gain = update_covariance(predicted, H, R, observed)
    # The scan is right if one ordinary step from each of its results lands on the next.
    size = jnp.sqrt(diagonal(lax.stop_gradient(after.cov)))
    miss = jnp.abs(mm(A, gain.P.cov - filtered, tr(A)))
    wrong = ~(miss <= eps(size) ** 0.6 * size * tr(size)).all((-3, -2), keepdims=True)
    return predicted, gain, wrong.astype(size.dtype)


class _Span(NamedTuple):
    """A stretch of steps, as the map P → A (I + P J)⁻¹ P A' + B of filtered covariances."""

    A: Matrix
    B: Matrix
    J: Matrix


def _compose(first: _Span, then: _Span) -> _Span:
    n = first.A.shape[-2]
    coupling = eye(n, first.A) + mm(first.B, then.J)
    solved = solve(coupling, join([first.A, first.B]))
    A, B = solved[..., :n, :], solved[..., n:, :]
    return _Span(
        mm(then.A, A),
        symmetric(mm(then.A, B, tr(then.A))) + then.B,
        symmetric(mm(tr(A), then.J, first.A)) + first.J,
    )


def _single_steps(P: Matrix, A: Matrix, Q: Matrix, H: Matrix, R: Matrix, observed: Matrix) -> _Span:
    """A span for each step, from the first predicted covariance; A[t] and Q[t] lead out of step t.

    They are wrong where H Q H' + R is singular, so the caller must check what they give.
    """
    first = jnp.arange(len(observed))[:, None, None, None] == 0
    into = lambda a: jnp.roll(a, 1, axis=0) if varies(a) else a  # noqa: E731
    A, Q = jnp.where(first, 0, into(A)), jnp.where(first, P, into(Q))
    gain, HA = update_covariance(Cov(Q), H, Cov(R), observed), mm(H, A)
    seen = mm(gain.V, HA)
    spans = _Span(A - mm(gain.K, HA), gain.P.cov, mm(tr(seen), seen))
    return widen(spans, lanes_of(spans))
