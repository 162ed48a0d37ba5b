"""The log-likelihood's gradient, from r and N (Koopman and Shephard, 1992).

With u = C⁻¹ ν − G' r, G = A K, the filtered covariance P and the smoothed mean x, each step adds

    A: r x' − N A P                  c: r       Q: ½ (r r' − N)
    H: u x' + G' N A P − K'          y: −u      R: ½ (u u' − C⁻¹ − G' N G)
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxkf.core.linalg import Matrix, eye, mm, symmetric, tr
from jaxkf.kalman.backward import Backward, Kept, TwoPassQuery
from jaxkf.kalman.matrices import varies
from jaxkf.kalman.problem import Likelihood, Steps
from jaxkf.kalman.solvers.collapsed import Collapse
from jaxkf.kalman.solvers.interface import Answer, Query, Recursion
from jaxkf.kalman.step import Cov, Gain, Moments


def differentiable(steps: Steps, start: Moments) -> dict[str, Any]:
    """The arrays that have a gradient, by name."""
    A, c, Q, H, R, y, _ = steps
    return {"A": A, "c": c, "Q": Q.cov, "H": H, "R": R.cov, "y": y, "x": start.x, "P": start.P.cov}


@dataclasses.dataclass(frozen=True)
class Gradient(TwoPassQuery):
    """Asks for the log-likelihood, and a dict of its gradients for some arrays."""

    wanted: frozenset[str]
    """Names from `differentiable`. With none, there is no backward pass."""
    needs_every_step = False

    def answer(self, solver: Recursion, steps: Steps, start: Moments) -> Answer:
        history = solver.forward(steps, start, self.keep)
        likelihood, posterior = Likelihood.of(history.accuracy, history.means.e, steps.observed)
        if not self.wanted:
            return likelihood, {}
        # In this basis, a product of two means that sums over their columns integrates δ out.
        (r, N), terms = self.backward(solver, steps, start, history, posterior)
        arrays = differentiable(steps, start)
        gradient = {name: a if varies(arrays[name]) else a.sum(0) for name, a in terms.items()}
        return likelihood, gradient | self._only_wanted(
            x=lambda: mm(r, tr(posterior.mix)), P=lambda: 0.5 * (mm(r, tr(r)) - symmetric(N.cov))
        )

    def keep(self, predicted: Cov, gain: Gain) -> Kept:
        return Kept(gain.K, gain.V, gain.P.cov if self.wanted & {"A", "H"} else None)

    def history_size(self, n: int, m: int) -> int:
        return bool(self.wanted) * m * (n + m) + bool(self.wanted & {"A", "H"}) * n * n

    def from_N(self, at: Backward, kept: Kept, N: Matrix) -> dict[str, Matrix]:
        (A, _, Q, H, R, _, _), (K, V, G, _), AP = at
        GN = tr(mm(N, G))
        return self._only_wanted(
            A=lambda: -_outer(tr(N), tr(AP), A),
            Q=lambda: -0.5 * _total(N, Q.cov),
            H=lambda: _outer(GN, tr(AP), H) - _total(tr(K), H),
            R=lambda: -0.5 * (_outer(tr(V), tr(V), R.cov) + _outer(GN, tr(G), R.cov)),
        )

    def from_r(self, at: Backward, part: Any, r: Matrix, e: Matrix, smoothed: Any) -> Any:
        (A, c, Q, H, R, _, _), (_, V, G, _), _ = at
        u = mm(tr(V), e) - mm(tr(G), r)
        return self._only_wanted(
            A=lambda: part["A"] + _outer(r, smoothed, A),
            c=lambda: _total(r[..., -1:, :], c),
            Q=lambda: part["Q"] + 0.5 * _outer(r, r, Q.cov),
            H=lambda: part["H"] + _outer(u, smoothed, H),
            R=lambda: part["R"] + 0.5 * _outer(u, u, R.cov),
            y=lambda: -u[..., -1:, :],
        )

    def through_collapse(self, collapse: Collapse, solve: Callable[[Query], Answer]) -> Answer:
        if not self.wanted & {"H", "R", "y"}:
            return solve(self)
        likelihood, narrow = solve(Gradient(self.wanted - {"R"} | {"H", "y"}))
        slopes = narrow["H"], narrow["y"], jnp.ones_like(collapse.constant)
        H, variances, y = collapse.pull_back(slopes)
        wide = narrow | {"H": H, "R": variances * eye(variances.shape[-3], y), "y": y}
        return likelihood, {name: wide[name] for name in self.wanted}

    def _only_wanted(self, **terms: Callable[[], Matrix]) -> dict[str, Matrix]:
        return {name: term() for name, term in terms.items() if name in self.wanted}


def _outer(a: Matrix, b: Matrix, like: Matrix) -> Matrix:
    """a b' at each step if `like` varies in time, and else its sum over the steps."""
    if varies(like):
        return mm(a, tr(b))
    # With the columns first, the product's inner axis runs over the steps.
    return mm(tr(jnp.moveaxis(a, 2, 0)), jnp.moveaxis(b, 2, 0)).sum(0, keepdims=True)


def _total(a: Matrix, like: Matrix) -> Matrix:
    """a at each step if `like` varies in time, and else its sum over the steps."""
    return a if varies(like) else a.sum(0, keepdims=True)
