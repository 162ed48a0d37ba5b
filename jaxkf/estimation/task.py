"""The compiled pieces of a fit: its start, a stretch of its search, and its end."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.precision import cast, compiled
from jaxkf.core.status import (
    Cause,
    Status,
    failure,
    first_failure,
    first_in_batch,
    in_steps,
    nan_unless,
)
from jaxkf.core.transforms import refuse_derivative
from jaxkf.data.timeline import Timeline
from jaxkf.estimation import search
from jaxkf.estimation.coordinates import Layout, flatten, hide_static, layout, values_at
from jaxkf.estimation.data import Data, Inputs
from jaxkf.estimation.search import Search
from jaxkf.estimation.spec import Future, Spec
from jaxkf.kalman.likelihood import evaluate
from jaxkf.kalman.model import StateSpaceModel, prior_of, sizes
from jaxkf.kalman.solvers.choose import Method

T = TypeVar("T")

# In roundings of the data, twice the least standard deviation that the filter accepts.
_RESOLVED = 100.0


class Series(NamedTuple):
    """One series of a task, with its model."""

    model: StateSpaceModel
    z: Array
    length: Array | None
    """None where the series fills all the rows."""
    spec: Spec


class Task(eqx.Module):
    """A family of models, and the data to fit it to."""

    spec: Spec
    data: Data
    method: Method = eqx.field(static=True)

    @staticmethod
    def of(
        spec: Spec, data: Data, timeline: Timeline, method: Method, future: Future | None = None
    ) -> "Task":
        """The task for a family whose regressors and times are still as the user gave them."""
        spec, rows = spec.aligned(timeline, future)
        if rows is not None:
            data = dataclasses.replace(data, inputs=Inputs(rows))
        return Task(spec, data, method)

    def start(self) -> Any:
        """The starting parameters of one estimate."""
        return self.spec.bound(self.data.inputs.tree).start(self.data.z)

    def for_each_estimate(self, function: Callable[..., T], *args: Any) -> T:
        """Apply a function to the task of each estimate, and to its row of each argument."""
        if self.data.mode != "each":
            return function(self, *args)

        def alone(data: Data, *args: Any) -> T:
            data = jax.tree.map(lambda a: a[None], data)
            data = dataclasses.replace(data, mode="one")
            return function(Task(self.spec, data, self.method), *args)

        return jax.vmap(alone)(self.data, *args)

    def for_each_series(self, function: Callable[..., T], values: Any) -> T:
        """Apply a function to each `Series` of one estimate."""

        def apply(z: Array, length: Array | None, inputs: Any) -> T:
            spec = self.spec.bound(inputs)
            return function(Series(cast(spec.build(values, inputs), z.dtype), z, length, spec))

        series = self.data.z, self.data.lengths, self.data.inputs.tree
        if self.data.mode == "one":
            return apply(*jax.tree.map(lambda a: a[0], series))
        return jax.vmap(apply)(*series)

    def log_likelihood(self, values: Any) -> tuple[Array, Status]:
        """The sum over the series of one estimate."""
        options = {"method": self.method, "resolution": self.data.resolution}
        value, status = self.for_each_series(lambda s: evaluate(s.model, s.z, **options), values)
        return value.sum(), first_in_batch(status)

    def model(self, values: Any) -> StateSpaceModel:
        """The model of one estimate; a stack, if its series have inputs of their own."""
        if self.data.inputs.tree is None:
            return cast(self.spec.build(values, None), self.data.z.dtype)
        return self.for_each_series(lambda series: series.model, values)

    def observations(self, values: Any) -> Array:
        """The measured entries of one estimate, less those that its diffuse states use up."""

        def count(series: Series) -> Array:
            used = int(prior_of(series.model).masks(sizes(series.model).n)[0].sum())
            return jnp.maximum((~jnp.isnan(series.z)).sum(dtype=jnp.int32) - used, 0)

        return self.for_each_series(count, values).sum()

    def ceiling(self, width: float) -> Array:
        """The log-likelihood of exact predictions whose standard deviation is `width` roundings."""
        count = jnp.isfinite(self.data.z).sum(1, dtype=self.data.z.dtype)
        terms = 0.5 * LOG_2PI + jnp.log(width * self.data.rounding())
        return -jnp.where(count > 0, count * terms, 0).sum()


class Settings(NamedTuple):
    """Numbers that steer a search. They are arrays, so that other values compile nothing."""

    tol: Any
    max_iter: Any
    turns: Any


def _scattered(key: Array, x: Array, shape: Layout, count: int) -> Array:
    """x, and other starting points around it."""
    normal = jax.random.normal(key, (2, count, len(x)), x.dtype).at[:, 0].set(0)
    sized = x * jnp.exp(normal[1][:, shape.groups])
    moved = x + normal[0] * jnp.where(shape.reach < jnp.inf, 0.7, jnp.where(x == 0, 1, x / 2))
    return jnp.where(shape.groups >= 0, sized, moved).astype(x.dtype)


@compiled
def begin(
    task: Task, key: Array | None, *, starts: int, by_optimizer: bool
) -> tuple[Search, StateSpaceModel]:
    """A search for each estimate, or for each of several starts; and the starting model."""
    task = refuse_derivative(
        task,
        "fit has no derivative. Differentiate log_likelihood instead, or pass fit its inputs "
        "through jax.lax.stop_gradient.",
    )

    def one(task: Task) -> tuple[Search, StateSpaceModel]:
        z, tree = task.data.z, task.start()
        x, shape = flatten(tree).astype(z.dtype), layout(tree)
        values = values_at(tree, x)
        # A network that an optimizer trains may well have more weights than there are data.
        needed = 1 if by_optimizer else len(x)
        status = first_failure(
            in_steps(failure(Cause.INFINITE, jnp.isinf(z).any((0, 2)), "z")),
            failure(Cause.NO_DATA, task.observations(values) < needed),
            task.spec.check(z),
        )
        others = [] if by_optimizer else task.spec.bound(task.data.inputs.tree).other_starts(z)
        points = jnp.stack([x, *(flatten(other).astype(z.dtype) for other in others)])
        if starts > 1:
            random = _scattered(jax.random.key(0) if key is None else key, x, shape, starts)
            points = jnp.concatenate([points, random[1:]])
        start = lambda x: Search.begin(x, shape).failed(status)  # noqa: E731
        state = start(x) if len(points) == 1 else jax.vmap(start)(points)
        return state, task.model(values)

    return task.for_each_estimate(one)


@compiled
def advance(task: Task, state: Search, settings: Settings) -> Search:
    """Take some turns of each search."""

    def one(task: Task, state: Search) -> Search:
        if state.phase.ndim:
            return jax.vmap(one, (None, 0))(task, state)
        tree = task.start()

        def objective(x: Array) -> tuple[Array, Status]:
            value, status = task.log_likelihood(values_at(tree, x))
            if task.data.magnitude is not None:
                # The filter's check of precision sees the differences, but forecasts use the data.
                beyond = failure(Cause.PRECISION, value > task.ceiling(_RESOLVED), "z")
                status = first_failure(status, beyond)
            return -value, status

        count = jnp.isfinite(task.data.z).sum(dtype=task.data.z.dtype)
        return search.advance(state, objective, layout(tree), count, *settings)

    return task.for_each_estimate(one, state)


class Estimate(NamedTuple):
    """What a search found."""

    search: Search
    values: Any
    model: StateSpaceModel
    log_likelihood: Array
    observations: Array


def _judged_for_exactness(task: Task, state: Search, shape: Layout, observations: Array) -> Search:
    """Count a search as converged if the model fits the data exactly, as a drift fits a line.

    The variances are then best at zero, and only rounding has stopped them. Their slope together
    is the number of observations less the sum of the squared residuals, which is nearly nothing.
    """
    slope = jnp.where(shape.groups >= 0, state.best.g * state.best.x, 0).sum()
    each = task.ceiling(100 * _RESOLVED) / jnp.isfinite(task.data.z).sum(dtype=slope.dtype)
    exact = state.status.ok & (slope > 0.9 * observations) & (-state.best.f > each * observations)
    return dataclasses.replace(state, exact=exact, converged=state.converged | exact)


@compiled
def finish(task: Task, state: Search) -> Estimate:
    """The best of each estimate's searches, in the users' terms."""

    def one(task: Task, state: Search) -> Estimate:
        if state.phase.ndim:
            # Of searches that end at one maximum, take one that has converged.
            best = jnp.argmin(jnp.where(state.converged, state.best.f, state.best.f + 1e-4))
            state = jax.tree.map(lambda a: a[best], state)
        values = values_at(tree := task.start(), state.best.x)
        state = _judged_for_exactness(task, state, layout(tree), task.observations(values))
        found = hide_static(values), task.model(values), -state.best.f
        return Estimate(state, *nan_unless(state.status.ok, found), task.observations(values))

    return task.for_each_estimate(one, state)
