"""Many measurements of few states, with independent noises (after Jungbacker and Koopman).

Once whitened, a step's H and y span at most n + 1 directions, and the filter needs only those.
What is left of them in the other directions is zero, and enters the likelihood squared. So the
basis can be held fixed for the gradient, though not for higher derivatives.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.linalg import Matrix, diagonal, eye, in_lapack_layout, join, mm, tr
from jaxkf.kalman.health import Health, log_determinant, swamped
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of, widen
from jaxkf.kalman.start import Moments
from jaxkf.kalman.step import Covariance

# A noise this far below its measurements is nearly exact, and is left to the plain filter.
_NEARLY_EXACT = 1e-4


def pays(steps: Steps) -> bool:
    """Whether there are measurements enough, and no covariances that series share."""
    m, n = steps.H.shape[-3:-1]
    return m >= max(3 * n, 20) and lanes_of(steps.observed) == lanes_of(steps.y)


def collapsed(
    plain: Callable[..., Any], steps: Steps, start: Moments, wanted: frozenset[str]
) -> Any:
    """What `plain(steps, start, wanted)` gives, the evidence and its gradient, for a diagonal R."""
    (T, m, _, _), k, lanes = steps.y.shape, steps.H.shape[-2] + 1, lanes_of(steps, start)
    H, r, y = widen((steps.H, diagonal(steps.R.cov), steps.y), lanes)

    def collapse(H: Matrix, r: Matrix, y: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        r = jnp.where(steps.observed * r > 0, r, 1)
        white = join([H, y]) * (steps.observed * lax.rsqrt(r))
        basis = in_lapack_layout(lambda a: jnp.linalg.qr(a)[0], lax.stop_gradient(white))
        few, rest = mm(tr(basis), white), T * k * LOG_2PI - log_determinant(r, steps.observed)
        return few[..., :-1, :], few[..., -1:, :], 0.5 * rest

    (H_few, y_few, constant), pull_back = jax.vjp(collapse, H, r, y)
    noise = Covariance(eye(k, y), None if steps.R.root is None else eye(k, y))
    few = steps._replace(H=H_few, y=y_few, R=noise, observed=jnp.ones((T, k, 1, 1), y.dtype))
    measured = wanted & {"H", "R", "y"}
    found, gradient = plain(few, start, wanted - measured | ({"H", "y"} if measured else set()))
    if measured:
        dH, dr, dy = pull_back((gradient["H"], gradient["y"], jnp.ones_like(constant)))
        gradient |= {"H": dH, "R": dr * eye(m, y), "y": dy}

    # Each noise's variance is a lower bound on its innovation's.
    pivots, value = jnp.where(steps.observed > 0, r, 1), found.log_likelihood + constant
    health = Health(pivots, found.health.floor, found.health.wrong)
    found = found._replace(log_likelihood=value, health=health, e=jnp.zeros_like(y))
    unsafe = swamped(health, H, steps.observed) | (pivots < (_NEARLY_EXACT * y) ** 2)
    sound = ~unsafe.any() & jnp.isfinite(value).all() & ~health.wrong.any()
    answer = found, {name: gradient[name] for name in wanted}
    return lax.cond(
        sound, lambda: widen(answer, lanes), lambda: widen(plain(steps, start, wanted), lanes)
    )
