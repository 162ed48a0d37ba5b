"""The recursions as associative scans (Särkkä and García-Fernández, 2021)."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core import tuning
from jaxkf.core.linalg import (
    Matrix,
    diagonal,
    eye,
    in_lapack_layout,
    join,
    mm,
    square_root,
    symmetric,
    tr,
)
from jaxkf.core.precision import eps
from jaxkf.core.transforms import select
from jaxkf.kalman.matrices import varies
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import Ends, lanes_of, recur_once, shift, widen
from jaxkf.kalman.solvers.interface import History, Keep, Recursion, assess
from jaxkf.kalman.step import Cov, Gain, Moments, predict_covariance, update_covariance

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Parallel(Recursion):
    """All the steps at once, in a time that grows with the logarithm of their number."""

    fallback: Recursion | None = None
    """Takes the forward pass where the scan is inaccurate. Without one, that is a failure."""

    def forward(self, steps: Steps, start: Moments, keep: Keep) -> History:
        def parallel() -> History:
            predicted, gain, wrong = _covariances(start.P, steps)
            accuracy, factors = assess(steps, predicted, gain)
            means = self.means(start.x, steps, factors)[1]
            return History(accuracy._replace(wrong=wrong), keep(predicted, gain), means)

        if (fallback := self.fallback) is None:
            return parallel()
        # Chosen on values alone, so that a failed attempt puts no NaN into a derivative.
        failed = _covariances(*lax.stop_gradient((start.P, steps)))[-1].any()
        return lax.cond(failed, lambda: fallback.forward(steps, start, keep), parallel)

    @staticmethod
    def recur(F: Matrix, u: Matrix, x: Matrix, reverse: bool = False, both: bool = False) -> Ends:
        def compose(first: tuple[Matrix, Matrix], then: tuple[Matrix, Matrix]) -> Any:
            F = mm(first[0], then[0]) if reverse else mm(then[0], first[0])
            return F, recur_once(first[1], then[0], then[1], reverse, both)

        F, u = prefixes(compose, (F, widen(u, lanes_of(F, u))), reverse)
        after = recur_once(x, F, u, reverse, both)
        return after[0 if reverse else -1], shift(after, x, reverse)

    def accumulate(self, combine: Callable[[Any, Any], Any], nothing: Any, steps: Any) -> Any:
        return prefixes(combine, combine(nothing, steps))


def prefixes(combine: Callable[[T, T], T], steps: T, reverse: bool = False) -> T:
    """What `lax.associative_scan` gives, from a program whose size does not grow with the steps.

    Short runs of steps are combined side by side, and then their totals by doubling. `combine`
    must be finite on zeros, which stand in where there is nothing to combine.
    """
    each, count = jax.tree.map, len(jax.tree.leaves(steps)[0])
    run = tuning.PARALLEL_RUN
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

    steps = each(cut, steps)
    first, rest = each(lambda a: a[0], steps), each(lambda a: a[1:], steps)
    totals, partial = lax.scan(lambda total, step: (combine(total, step), total), first, rest)
    partial = each(lambda a, last: jnp.concatenate([a, last[None]]), partial, totals)
    doublings = (runs - 1).bit_length()
    totals = lax.fori_loop(0, doublings, lambda i, totals: led_by(totals, 1 << i, totals), totals)
    partial = led_by(totals, 1, partial)
    return each(lambda a: lax.collapse(a.swapaxes(0, 1), 0, 2)[:count][::order], partial)


def _covariances(P: Cov, steps: Steps) -> tuple[Cov, Gain, Matrix]:
    """The predicted covariance and the gain of each step, and 1 where they are wrong."""
    A, Q, H, R, observed = steps.covariance_inputs
    filtered = _filtered_covariances(P.cov, A, Q.cov, H, R.cov, observed)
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
    solved = in_lapack_layout(jnp.linalg.solve, coupling, join([first.A, first.B]))
    A, B = solved[..., :n, :], solved[..., n:, :]
    return _Span(
        mm(then.A, A),
        symmetric(mm(then.A, B, tr(then.A))) + then.B,
        symmetric(mm(tr(A), then.J, first.A)) + first.J,
    )


def _filtered_covariances(
    P: Matrix, A: Matrix, Q: Matrix, H: Matrix, R: Matrix, observed: Matrix
) -> Matrix:
    """Every filtered covariance, from the first predicted one; A[t] and Q[t] lead out of step t.

    The result is wrong where H Q H' + R is singular, so the caller must check it.
    """
    first = jnp.arange(len(observed))[:, None, None, None] == 0
    into = lambda a: jnp.roll(a, 1, axis=0) if varies(a) else a  # noqa: E731
    A, Q = jnp.where(first, 0, into(A)), jnp.where(first, P, into(Q))
    gain, HA = update_covariance(Cov(Q), H, Cov(R), observed), mm(H, A)
    seen = mm(gain.V, HA)
    spans = _Span(A - mm(gain.K, HA), gain.P.cov, mm(tr(seen), seen))
    return prefixes(_compose, widen(spans, lanes_of(spans))).B
