"""The backward pass, which is both the smoother and the gradient (de Jong; Durbin and Koopman).

    r ← F' r + H' C⁻¹ ν            N ← F' N F + H' C⁻¹ H            F = A (I − K H)

r[t] and N[t] are the gradient and the negative Hessian, with respect to the predicted mean of
step t + 1, of the log-likelihood of the later measurements. No covariance is inverted, so the
pass is right at singular Q, R and P0.
"""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.tree_util import Partial

from jaxkf.core.linalg import Matrix, mm, tr
from jaxkf.kalman import diffuse
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.solvers.interface import Factors, Halves, History, Means, Query, Recursion
from jaxkf.kalman.step import Cov, Gain, Moments


class Kept(NamedTuple):
    """What the backward pass needs of the covariance half of the forward one."""

    K: Matrix
    V: Matrix
    P: Any = None
    """The filtered covariances, if the query needs the smoothed states."""
    predicted: Any = None
    """The predicted variances, if the query needs them."""


class Backward(NamedTuple):
    """What the backward pass knows of some steps, before it has seen their measured values."""

    steps: Steps
    factors: Factors
    AP: Any
    """A P, the covariance of the next predicted state with the filtered one, if P was kept."""


class TwoPassQuery(Query):
    """A query that is answered from r and N, over some steps at a time.

    Each array that its methods return has a row for each of those steps, or one that sums them.
    """

    @abc.abstractmethod
    def keep(self, predicted: Cov, gain: Gain) -> Kept:
        """What the forward pass keeps."""

    @abc.abstractmethod
    def from_N(self, at: Backward, kept: Kept, N: Matrix) -> Any:
        """The part of the answer that does not depend on the measured values."""

    @abc.abstractmethod
    def from_r(self, at: Backward, part: Any, r: Matrix, e: Matrix, smoothed: Any) -> Any:
        """The answer, given the part from N, the whitened innovations and the smoothed means."""

    def backward(
        self, solver: Recursion, steps: Steps, start: Moments, history: History, basis: Any = None
    ) -> tuple[Moments, Any]:
        """r and N before the first step, and the answers of `from_r`.

        If `basis` is the posterior of the diffuse states, the means are `diffuse.mixed` by it.
        """

        def covariances(N: Cov, block: tuple[Steps, Kept, Means]) -> tuple[Cov, Any]:
            now, kept, _ = block
            factors, VH = Factors.of(now, kept.K, kept.V), mm(kept.V, now.H)
            first, each = solver.recur(factors.F, mm(tr(VH), VH), N.cov, reverse=True, both=True)
            AP = None if kept.P is None else mm(now.A, kept.P)
            return Cov(first), (factors, AP, self.from_N(Backward(now, factors, AP), kept, each))

        def means(basis: Any, r: Matrix, block: tuple[Steps, Any, Means], table: Any) -> Any:
            columns = lambda a: a if basis is None else diffuse.mixed(a, basis)  # noqa: E731
            (now, _, forward), (factors, AP, part) = block, table
            e = columns(forward.e)
            score = mm(tr(now.H), mm(tr(factors.V), e))
            first, each = solver.recur(factors.F, score, r, reverse=True)
            smoothed = None if AP is None else columns(forward.filtered) + tr(mm(tr(each), AP))
            return first, self.from_r(Backward(now, factors, AP), part, each, e, smoothed)

        ends = Moments(jnp.zeros_like(start.x), Cov(jnp.zeros_like(start.P.cov)))
        halves = Halves(covariances, Partial(means, basis), ends)
        return solver.backward(halves, steps, history, self.keep)
