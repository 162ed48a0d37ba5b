"""The search for a maximum of the likelihood, in any units.

It sizes the variances, then repeats two phases: measure the scale of each coordinate, and
descend in those scales. It has converged when the gradient is small in freshly measured scales.

One turn of the loop is one evaluation, whatever the phase. So the likelihood is compiled once,
the search can pause at any turn, and no member of a batch waits on another's line search.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxkf.core.precision import Exact, eps
from jaxkf.core.status import Cause, Status, failure, first_failure
from jaxkf.core.transforms import select
from jaxkf.data.arrays import namespace
from jaxkf.estimation.coordinates import Layout
from jaxkf.estimation.phases import Descent, Point, Probing, Sizing

Objective = Callable[[Array], tuple[Array, Status]]

_SIZING, _PROBING, _DESCENT, _DONE = range(4)


class Search(eqx.Module, Exact):
    """The state of a search, or of a batch of them."""

    best: Point
    phase: Int[Array, "*batch"]
    sizing: Sizing
    probing: Probing
    descent: Descent
    before: Float[Array, "*batch"]
    """The objective when the last descent began."""
    deadline: Int[Array, "*batch"]
    """The iteration at which the scales are measured again."""
    idle: Int[Array, "*batch"]
    """The iterations in a row that have gained nothing beyond rounding."""
    iterations: Int[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    exact: Bool[Array, "*batch"]
    """Whether the model turned out to fit the data exactly. `finish` decides that."""
    status: Status
    """That of the starting point, until a valid point is found."""

    @staticmethod
    def begin(x: Array, layout: Layout) -> "Search":
        best, zero = Point(x, jnp.array(jnp.inf, x.dtype), 0 * x), jnp.int32(0)
        phases = Sizing.begin(x), Probing.begin(best, 0 * x, layout), Descent.empty(x)
        no = jnp.array(False)
        return Search(best, zero, *phases, best.f, zero, zero, zero, no, no, first_failure())

    def at(self, x: Array) -> "Search":
        """A search whose next turn evaluates x, and keeps that as its best point if it is valid."""
        xp = namespace(self.best.x)
        best = Point(x, xp.full_like(self.best.f, xp.inf), xp.full_like(x, xp.nan))
        sizing = self.sizing._replace(x=x, move=xp.zeros_like(x))
        return dataclasses.replace(self, best=best, sizing=sizing, phase=xp.zeros_like(self.phase))

    def failed(self, status: Status) -> "Search":
        """The search, ended if the status is a failure."""
        return dataclasses.replace(
            self, status=status, phase=jnp.where(status.ok, self.phase, _DONE)
        )

    @property
    def done(self) -> Bool[Array, "*batch"]:
        return self.phase == _DONE


def advance(
    search: Search,
    objective: Objective,
    layout: Layout,
    count: Array,
    tol: Array | None,
    max_iter: Array,
    turns: Array,
) -> Search:
    """Go on for at most `turns` evaluations of an objective that sums `count` measurements."""
    rounding, p = eps(search.best.x), len(layout.groups)
    tight = rounding**0.45 if tol is None else tol
    # Where rounding stops the search short of `tight`, this is as good for any inference.
    loose = jnp.maximum(tight, rounding**0.2)

    def noise(s: Search) -> Array:
        return 8 * rounding * (jnp.abs(s.best.f) + count)

    def steepness(best: Point, scale: Array) -> Array:
        return jnp.abs(best.g * scale).max()

    def size(s: Search, trial: Point) -> Search:
        best, sizing, finished = s.sizing.learn(s.best, trial, layout)
        phase = jnp.where(finished, jnp.where(jnp.isfinite(best.f), _PROBING, _DONE), s.phase)
        probing = Probing.begin(best, s.probing.scale, layout)
        return dataclasses.replace(s, best=best, sizing=sizing, probing=probing, phase=phase)

    def probe(s: Search, trial: Point) -> Search:
        best, probing, finished = s.probing.learn(s.best, trial, layout, noise(s))
        steep = steepness(best, probing.scale)
        stalled = (s.before - best.f <= noise(s) + 0.1 * loose**2) | (s.iterations >= max_iter)
        converged = finished & (steep <= jnp.where(stalled, loose, 4 * tight))
        return dataclasses.replace(
            s,
            best=best,
            probing=probing,
            descent=Descent.empty(probing.scale),
            phase=jnp.where(finished, jnp.where(converged | stalled, _DONE, _DESCENT), s.phase),
            before=jnp.where(finished, best.f, s.before),
            deadline=2 * s.iterations + 15 + 3 * p,
            idle=0 * s.idle,
            converged=converged,
        )

    def descend(s: Search, trial: Point) -> Search:
        best, descent, stuck = s.descent.learn(s.best, trial, noise(s))
        stepped = descent.trials == 0
        iterations, idle = (
            s.iterations + stepped,
            jnp.where(s.best.f - best.f > noise(s), 0, s.idle + stepped),
        )
        late = (iterations >= jnp.minimum(s.deadline, max_iter)) | (idle > 5 + p)
        finished = stuck | late | (steepness(best, descent.scale) <= tight)
        return dataclasses.replace(
            s,
            best=best,
            descent=descent,
            probing=Probing.begin(best, descent.scale, layout),
            phase=jnp.where(finished, _PROBING, s.phase),
            iterations=iterations,
            idle=idle,
        )

    def turn(carry: tuple[Array, Search]) -> tuple[Array, Search]:
        taken, s = carry
        s = dataclasses.replace(s, descent=s.descent.aimed(s.best, layout))
        proposals = s.sizing.propose(), s.probing.propose(s.best), s.descent.propose(s.best)
        x = lax.select_n(s.phase, *proposals)
        (f, status), g = jax.value_and_grad(objective, has_aux=True)(x)
        status = first_failure(status, failure(Cause.OVERFLOW, ~jnp.isfinite(g).all()))
        trial = Point(x, jnp.where(status.ok, f, jnp.nan), g)
        s = dataclasses.replace(
            s, status=select(status.ok | (s.sizing.trials == 0), status, s.status)
        )
        return taken + 1, lax.switch(s.phase, (size, probe, descend), s, trial)

    return lax.while_loop(lambda c: (c[0] < turns) & ~c[1].done, turn, (jnp.int32(0), search))[1]
