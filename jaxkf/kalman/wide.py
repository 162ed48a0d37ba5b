"""Many measurements of few states, with independent noises.

The collapse is that of Jungbacker and Koopman (2015), "Likelihood-based dynamic factor analysis
for measurement and forecasting", The Econometrics Journal 18(2), C1-C21.

Once whitened, a step's H and y span at most n + 1 directions, and the filter needs only those.
What is left of them in the other directions is zero, and enters the likelihood squared. So the
basis can be held fixed for the gradient, though not for higher derivatives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.linalg import Matrix, diagonal, eye, in_lapack_layout, join, mm, tr
from jaxkf.core.transforms import only_if
from jaxkf.kalman.health import log_determinant, swamped
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of, widen
from jaxkf.kalman.start import Moments
from jaxkf.kalman.step import Covariance

T = TypeVar("T", bound=tuple[Any, ...])

# A noise this far below its measurements is nearly exact, and is left to the plain filter.
_NEARLY_EXACT = 1e-4


def pays(steps: Steps) -> bool:
    """Whether there are measurements enough, and no covariances that series share."""
    m, n = steps.H.shape[-3:-1]
    return m >= max(3 * n, 20) and lanes_of(steps.observed) == lanes_of(steps.y)


class Collapsed(NamedTuple):
    """The steps, with n + 1 measurements that say as much of the states."""

    steps: Steps
    mixing: Matrix
    """Gives the few measurements from the many."""
    constant: Matrix
    """What the log-likelihood of the many adds to that of the few."""
    pull_back: Callable[..., Any]
    """From gradients for the few H and y and for the constant, to those for H, R and y."""

    def gradient(self, plain: Callable[..., Any], wanted: frozenset[str]) -> Any:
        """The evidence of the few, and the gradient of the many, from `plain(steps, wanted=)`."""
        measured = wanted & {"H", "R", "y"}
        needed = wanted - measured | ({"H", "y"} if measured else set())
        found, gradient = plain(self.steps, wanted=needed)
        if measured:
            dH, dr, dy = self.pull_back(
                (gradient["H"], gradient["y"], jnp.ones_like(self.constant))
            )
            gradient |= {"H": dH, "R": dr * eye(dr.shape[-3], dr), "y": dy}
        return found, {name: gradient[name] for name in wanted}


def collapse(steps: Steps, start: Moments) -> Collapsed:
    """Collapse steps whose R is diagonal."""
    T, k = len(steps.y), steps.H.shape[-2] + 1

    def project(H: Matrix, r: Matrix, y: Matrix) -> tuple[tuple[Matrix, ...], Matrix]:
        r = jnp.where(steps.observed * r > 0, r, 1)
        weights = tr(steps.observed * lax.rsqrt(r))
        # Measurements on the last axis, where LAPACK wants them.
        white = join([tr(H), tr(y)], -3) * weights
        basis = in_lapack_layout(lambda a: jnp.linalg.qr(a.mT)[0].mT, lax.stop_gradient(white))
        few, rest = mm(basis, tr(white)), T * k * LOG_2PI - log_determinant(r, steps.observed)
        return (few[..., :-1, :], few[..., -1:, :], 0.5 * rest), basis * weights

    many = widen((steps.H, diagonal(steps.R.cov), steps.y), lanes_of(steps, start))
    (H, y, constant), pull_back, mixing = jax.vjp(project, *many, has_aux=True)
    noise = Covariance(eye(k, y), None if steps.R.root is None else eye(k, y))
    few = steps._replace(H=H, y=y, R=noise, observed=jnp.ones((T, k, 1, 1), y.dtype))
    return Collapsed(few, mixing, constant, pull_back)


def if_sound(
    steps: Steps, few: Collapsed, answer: T, plain: Callable[[], T], doubt: Any = False
) -> T:
    """The answer, with its evidence (which comes first) made that of the many; or else `plain`."""
    found, r = answer[0], diagonal(steps.R.cov)
    # Each noise's variance is a lower bound on its innovation's.
    pivots = jnp.where(steps.observed > 0, r, 1)
    health, value = found.health._replace(pivots=pivots), found.log_likelihood + few.constant
    unsafe = swamped(health, steps.H, steps.observed) | (pivots < (_NEARLY_EXACT * steps.y) ** 2)
    doubt |= unsafe.any() | ~jnp.isfinite(value).all() | health.wrong.any()
    found = found._replace(log_likelihood=value, health=health, e=jnp.zeros_like(steps.y))
    answer = widen(eqx.tree_at(lambda answer: answer[0], answer, found), lanes_of(answer, steps))
    return only_if(doubt, lambda _: widen(plain(), lanes_of(answer)), answer)
