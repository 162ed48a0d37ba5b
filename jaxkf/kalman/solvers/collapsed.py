"""Many measurements of few states, with independent noises.

The collapse is that of Jungbacker and Koopman (2015), "Likelihood-based dynamic factor analysis
for measurement and forecasting", The Econometrics Journal 18(2), C1-C21.

Once whitened, a step's H and y span at most n + 1 directions, and the filter needs only those.
What is left of them in the other directions is zero, and enters the likelihood squared. So the
basis can be held fixed for the gradient, though not for higher derivatives.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.linalg import Matrix, eye, in_lapack_layout, join, mm, tr
from jaxkf.core.transforms import only_if
from jaxkf.kalman.accuracy import singular
from jaxkf.kalman.matrices import dense
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of, widen
from jaxkf.kalman.solvers.interface import Answer, Query, Solver
from jaxkf.kalman.step import Cov, Moments, log_determinant

# A noise this far below its measurements is nearly exact, and is left to the plain filter.
_NEARLY_EXACT = 1e-4


class Collapse(NamedTuple):
    """A wide panel, and n + 1 measurements a step that say as much of its states."""

    wide: Steps
    narrow: Steps
    projection: Matrix
    """Gives the narrow measurements from the wide ones."""
    constant: Matrix
    """What the wide log-likelihood adds to the narrow one."""
    pull_back: Callable[..., Any]
    """From gradients for the narrow H and y and for the constant, to those for H, diag R and y."""

    @staticmethod
    def of(steps: Steps, lanes: int) -> "Collapse":
        """Collapse steps whose R is a `DiagonalMatrix`."""
        H, variances = dense(steps.H), steps.R.cov.diagonal
        T, k = len(steps.y), H.shape[-2] + 1

        def project(H: Matrix, r: Matrix, y: Matrix) -> tuple[tuple[Matrix, ...], Matrix]:
            r = jnp.where(steps.observed * r > 0, r, 1)
            weights = tr(steps.observed * lax.rsqrt(r))
            # Measurements on the last axis, where LAPACK wants them.
            white = join([tr(H), tr(y)], -3) * weights
            basis = in_lapack_layout(lambda a: jnp.linalg.qr(a.mT)[0].mT, lax.stop_gradient(white))
            few, rest = mm(basis, tr(white)), T * k * LOG_2PI - log_determinant(r, steps.observed)
            return (few[..., :-1, :], few[..., -1:, :], 0.5 * rest), basis * weights

        wide = widen((H, variances, steps.y), lanes)
        (H, y, constant), pull_back, projection = jax.vjp(project, *wide, has_aux=True)
        noise = Cov(eye(k, y), None if steps.R.root is None else eye(k, y))
        narrow = steps._replace(H=H, y=y, R=noise, observed=jnp.ones((T, k, 1, 1), y.dtype))
        return Collapse(steps, narrow, projection, constant, pull_back)


@dataclasses.dataclass(frozen=True)
class Collapsed(Solver):
    """Solves the collapsed panel, or the whole one if the collapse is inaccurate."""

    inner: Solver
    whole: Solver

    def solve(self, query: Query, steps: Steps, start: Moments) -> Answer:
        lanes = lanes_of(steps, start)
        collapse = Collapse.of(steps, lanes)
        solve = lambda query: self.inner.solve(query, collapse.narrow, start)  # noqa: E731
        likelihood, rest = query.through_collapse(collapse, solve)
        # Each noise's variance is a lower bound on its innovation's.
        pivots = jnp.where(steps.observed > 0, steps.R.cov.diagonal, 1)
        accuracy = likelihood.accuracy._replace(pivots=pivots)
        value = likelihood.value + collapse.constant
        likelihood = likelihood._replace(value=value, accuracy=accuracy, e=jnp.zeros_like(steps.y))
        exact = singular(accuracy, dense(steps.H), steps.observed)
        exact |= pivots < (_NEARLY_EXACT * steps.y) ** 2
        inaccurate = exact.any() | ~jnp.isfinite(value).all() | accuracy.wrong.any()
        whole = lambda _: widen(self.whole.solve(query, steps, start), lanes)  # noqa: E731
        return only_if(inaccurate, whole, widen((likelihood, rest), lanes))
