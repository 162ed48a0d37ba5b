"""The search for a maximum of the likelihood, which works in any units.

It first finds the order of magnitude of each variance. Then it alternates between measuring the
scale of each coordinate and descending in those scales. It has converged when the gradient is
small in freshly measured scales. `phases.py` holds these three phases.

Each pass of the loop makes one evaluation, whatever the phase. So the likelihood is compiled once,
the search can pause anywhere, and no member of a batch waits for another's line search.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxkf.core.precision import Exact, eps
from jaxkf.core.status import Cause, Status, failure, first_failure
from jaxkf.core.transforms import select
from jaxkf.data.arrays import namespace
from jaxkf.estimation.coordinates import CoordinateInfo
from jaxkf.estimation.phases import Descent, Point, Probing, Sizing

Objective = Callable[[Array], tuple[Array, Status]]

_SIZING, _PROBING, _DESCENT, _EVALUATING, _DONE = range(5)


class Settings(NamedTuple):
    """When a search stops. These are arrays, so that other values need no new compilation."""

    tol: Any
    """The gradient per standard error that counts as converged; None for the dtype's default."""
    max_iter: Any
    max_evaluations: Any
    """The evaluations after which one call of `advance` pauses the search."""


class Search(eqx.Module, Exact):
    """The state of a search, or of a batch of them."""

    best: Point
    phase: Int[Array, "*batch"]
    sizing: Sizing
    probing: Probing
    descent: Descent
    f_before: Float[Array, "*batch"]
    """The objective when the last descent began."""
    deadline: Int[Array, "*batch"]
    """The iteration at which the scales are measured again."""
    idle: Int[Array, "*batch"]
    """The iterations in a row that have gained nothing beyond rounding."""
    iterations: Int[Array, "*batch"]
    """The steps that L-BFGS has accepted."""
    converged: Bool[Array, "*batch"]
    exact: Bool[Array, "*batch"]
    """Whether the model fits the data without any noise. `task.finish` sets this."""
    status: Status
    """Success once a valid point has been found, and until then the failure of the start."""

    @staticmethod
    def begin(x: Array, info: CoordinateInfo, status: Status) -> "Search":
        """A search from x. It is over at once if the status is a failure."""
        best, zero = Point(x, jnp.array(jnp.inf, x.dtype), 0 * x), jnp.int32(0)
        phase, no = jnp.where(status.ok, zero, _DONE), jnp.array(False)
        phases = Sizing.begin(x), Probing.begin(best, 0 * x, info), Descent.begin(x)
        return Search(best, phase, *phases, best.f, zero, zero, zero, no, no, status)

    def evaluating(self, x: Array) -> "Search":
        """A search that only evaluates x, and ends with the objective and its gradient in `best`.

        Both are NaN if x is invalid. This is how the Hessian gets gradients from the program that
        was compiled for the search.
        """
        phase = namespace(x).full_like(self.phase, _EVALUATING)
        return replace(self, best=self.best._replace(x=x), phase=phase)

    @property
    def done(self) -> Bool[Array, "*batch"]:
        return self.phase == _DONE


def advance(
    search: Search, objective: Objective, info: CoordinateInfo, count: Array, settings: Settings
) -> Search:
    """Run a search until it ends or pauses. The objective is a sum over `count` measurements."""
    rounding, p, max_iter = eps(search.best.x), info.n_used(), settings.max_iter
    tol = rounding**0.45 if settings.tol is None else settings.tol
    # If rounding stops the search short of `tol`, this is still good enough for any inference.
    loose_tol = jnp.maximum(tol, rounding**0.2)

    def noise(s: Search) -> Array:
        return 8 * rounding * (jnp.abs(s.best.f) + count)

    def size(s: Search, trial: Point) -> Search:
        best, sizing, finished = s.sizing.update(s.best, trial, info.groups)
        phase = jnp.where(finished, jnp.where(jnp.isfinite(best.f), _PROBING, _DONE), s.phase)
        probing = Probing.begin(best, s.probing.scale, info)
        return replace(s, best=best, sizing=sizing, probing=probing, phase=phase)

    def probe(s: Search, trial: Point) -> Search:
        best, probing, finished = s.probing.update(s.best, trial, info, noise(s))
        gain, slope = s.f_before - best.f, jnp.abs(best.g * probing.scale).max()
        stalled = (gain <= noise(s) + 0.1 * loose_tol**2) | (s.iterations >= max_iter)
        converged = finished & (slope <= jnp.where(stalled, loose_tol, 4 * tol))
        phase = jnp.where(finished, jnp.where(converged | stalled, _DONE, _DESCENT), s.phase)
        s = replace(s, best=best, probing=probing, phase=phase, converged=converged)
        # Prepare the descent that follows, in case this was the last probe.
        f_before, deadline = jnp.where(finished, best.f, s.f_before), 2 * s.iterations + 15 + 3 * p
        descent = Descent.begin(probing.scale)
        return replace(s, descent=descent, f_before=f_before, deadline=deadline, idle=0 * s.idle)

    def descend(s: Search, trial: Point) -> Search:
        best, descent, stuck = s.descent.update(s.best, trial, noise(s))
        stepped = descent.trials == 0
        idle = jnp.where(s.best.f - best.f > noise(s), 0, s.idle + stepped)
        s = replace(s, best=best, descent=descent, iterations=s.iterations + stepped, idle=idle)
        overdue = (s.iterations >= jnp.minimum(s.deadline, max_iter)) | (idle > 5 + p)
        finished = stuck | overdue | (jnp.abs(best.g * descent.scale).max() <= tol)
        probing = Probing.begin(best, descent.scale, info)
        return replace(s, probing=probing, phase=jnp.where(finished, _PROBING, s.phase))

    def report(s: Search, trial: Point) -> Search:
        g = jnp.where(jnp.isfinite(trial.f), trial.g, jnp.nan)
        return replace(s, best=trial._replace(g=g), phase=jnp.int32(_DONE))

    def step(carry: tuple[Array, Search]) -> tuple[Array, Search]:
        evaluations, s = carry
        s = replace(s, descent=s.descent.with_direction(s.best, info))
        proposals = s.sizing.propose(), s.probing.propose(s.best), s.descent.propose(s.best)
        x = lax.select_n(s.phase, *proposals, s.best.x)
        (f, status), g = jax.value_and_grad(objective, has_aux=True)(x)
        status = first_failure(status, failure(Cause.OVERFLOW, ~jnp.isfinite(g).all()))
        trial = Point(x, jnp.where(status.ok, f, jnp.nan), g)
        s = replace(s, status=select(status.ok | (s.sizing.trials == 0), status, s.status))
        return evaluations + 1, lax.switch(s.phase, (size, probe, descend, report), s, trial)

    def goes_on(carry: tuple[Array, Search]) -> Array:
        return (carry[0] < settings.max_evaluations) & ~carry[1].done

    return lax.while_loop(goes_on, step, (jnp.int32(0), search))[1]
