"""A spec with its data, and the three compiled programs of a fit: `begin`, `advance`, `finish`.

An "estimate" is one set of parameters. `fit` makes one, from one series or many, and `fit_each`
makes one for each series.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxkf.core import devices, tuning
from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.precision import cast, compiled
from jaxkf.core.status import Cause, Status, failure, first_failure, in_steps, nan_unless
from jaxkf.core.transforms import map_chunks, refuse_derivative
from jaxkf.data.labels import Labels
from jaxkf.estimation import search
from jaxkf.estimation.coordinates import (
    CoordinateInfo,
    coordinate_info,
    flatten,
    hide_static,
    values_at,
)
from jaxkf.estimation.data import FitData, Inputs
from jaxkf.estimation.nesting import used_coordinates
from jaxkf.estimation.search import Search, Settings
from jaxkf.estimation.spec import Spec
from jaxkf.kalman.arma import Chandrasekhar
from jaxkf.kalman.likelihood import evaluate
from jaxkf.kalman.matrices import plain_arrays
from jaxkf.kalman.model import StateSpaceModel, prior_of, sizes
from jaxkf.kalman.problem import check_spacing

_LEAST_NOISE = 100.0
"""Twice the least standard deviation that the filter accepts, in rounding errors of the data."""


class Series(NamedTuple):
    """One series of a task, with its model."""

    model: StateSpaceModel
    z: Float[Array, "T m"]
    length: Array | None
    """The number of rows before the padding; None if there is none."""
    spec: Spec
    """The spec with this series' own regressors and times."""
    values: Any
    """The values of the parameters, from which `model` was built."""


class Task(eqx.Module):
    """A family of models, and the data to fit it to.

    In its methods, `values` is the tree of the parameters' values for one estimate.
    """

    spec: Spec
    data: FitData
    method: Any = eqx.field(static=True)
    """A `Method`. A task from `reduced.by_recursion` has a `Chandrasekhar` instead."""
    counts: dict[str, Any] | None = None
    """For a task from `reduced.widened`, the counts of its `Nesting` as arrays."""

    @staticmethod
    def of(spec: Spec, data: FitData, labels: Labels, method: Any, future: Any = None) -> "Task":
        """Make a task, aligning the spec's regressors and times with the data and any `Future`."""
        spec, rows = spec.align(data.timeline(labels), future)
        return Task(spec, data if rows is None else replace(data, inputs=Inputs(rows)), method)

    @property
    def has_many_models(self) -> bool:
        """Whether the fitted `model` is a stack, with one for each series."""
        mode = self.data.mode
        return mode == "each" or mode == "shared" and self.data.inputs.tree is not None

    def check_index(self, model: StateSpaceModel, labels: Labels) -> None:
        """Raise if the index of a series is unevenly spaced, and the model needs even steps."""
        if not isinstance(labels.index, tuple):
            return check_spacing(model, labels.index, self.has_many_models)
        for i, index in enumerate(labels.index):
            name = labels.series[i] if labels.series else i
            check_spacing(model, index, self.has_many_models, f"Series {name!r}")

    def initial_params(self) -> Any:
        """The tree of starting parameters of one estimate."""
        return self.spec.bind(self.data.inputs.tree).initial_params(self.data.z)

    def coordinate_info(self, params: Any) -> CoordinateInfo:
        """Describe the coordinates of the tree that `initial_params` gave."""
        used = None if self.counts is None else used_coordinates(params, self.counts)
        return coordinate_info(params)._replace(used=used)

    def for_each_estimate[T](self, function: Callable[..., T], *args: Any, most: int = 0) -> T:
        """Call `function(task, *args)` with the task of each estimate and its row of each arg.

        With `most`, about that many estimates are taken at a time.
        """
        if self.data.mode != "each":
            return function(self, *args)

        def alone(data: FitData, *args: Any) -> T:
            return function(replace(self, data=replace(data.take(None), mode="one")), *args)

        rows = self.data, *args
        return map_chunks(lambda rows: jax.vmap(alone)(*rows), rows, most or len(self.data.z))

    def series_in_memory(self, model: StateSpaceModel) -> int:
        """How many series can be filtered at once under a model, or a stack of them."""
        (_, T, m), n = self.data.z.shape, (model.A.shape[self.has_many_models :] or (1,))[-1]
        return tuning.series_in_memory(T, n + m, self.data.z)

    def for_each_series[T](self, function: Callable[[Series], T], values: Any) -> T:
        """Build the model for each series of one estimate, and call a function on the `Series`."""

        def apply(z: Array, length: Array | None, inputs: Any) -> T:
            spec = self.spec.bind(inputs)
            model = cast(spec.build(values, inputs), z.dtype)
            return function(Series(model, z, length, spec, values))

        series = self.data.z, self.data.lengths, self.data.inputs.tree
        if self.data.mode == "one":
            return apply(*jax.tree.map(lambda a: a[0], series))
        return jax.vmap(apply)(*series)

    def log_likelihood(self, values: Any) -> tuple[Float[Array, ""], Status]:
        """The sum over the series of one estimate. This is the objective of every search."""
        run = functools.partial(evaluate, method=self.method, resolution=self.data.resolution)
        run = self.method.evaluate if isinstance(self.method, Chandrasekhar) else run
        value, status = self.for_each_series(lambda series: run(series.model, series.z), values)
        return value.sum(), first_failure(status)

    def model(self, values: Any) -> StateSpaceModel:
        """The model of one estimate; a stack, if its series have inputs of their own."""
        if self.data.inputs.tree is None:
            return plain_arrays(cast(self.spec.build(values, None), self.data.z.dtype))
        return self.for_each_series(lambda series: plain_arrays(series.model), values)

    def n_observations(self, values: Any) -> Int[Array, ""]:
        """The measured entries of one estimate, less one for each diffuse state of each series."""

        def count(series: Series) -> Array:
            diffuse = int(prior_of(series.model).masks(sizes(series.model).n)[0].sum())
            return jnp.maximum((~jnp.isnan(series.z)).sum(dtype=jnp.int32) - diffuse, 0)

        return self.for_each_series(count, values).sum()

    def exact_log_likelihood(self, noise: float) -> Float[Array, ""]:
        """The log-likelihood of exact predictions whose std is `noise` rounding errors."""
        count = jnp.isfinite(self.data.z).sum(1, dtype=self.data.z.dtype)
        terms = 0.5 * LOG_2PI + jnp.log(noise * self.data.rounding())
        return -jnp.where(count > 0, count * terms, 0).sum()


@devices.job_size.register
def _job_size(task: Task, *_: Any) -> float:
    return tuning.fit_size(task.data.z)


def _random_starts(key: Array, x: Array, tree: Any, count: int) -> Float[Array, "starts p"]:
    """`count - 1` points around x. Standard deviations are rescaled, and the rest are shifted."""
    info, normal = coordinate_info(tree), jax.random.normal(key, (2, count, len(x)), x.dtype)[:, 1:]
    rescaled = x * jnp.exp(normal[1][:, info.groups])
    shifted = x + normal[0] * jnp.where(info.max_step < jnp.inf, 0.7, jnp.where(x == 0, 1, x / 2))
    return jnp.where(info.groups >= 0, rescaled, shifted).astype(x.dtype)


@compiled
def begin(task: Task, key: Any, *, starts: int, with_optax: bool) -> tuple[Search, StateSpaceModel]:
    """Make a search for each starting point of each estimate. Also give the starting model."""
    remedy = "Differentiate log_likelihood instead, or pass fit its inputs through stop_gradient."
    task = refuse_derivative(task, f"fit has no derivative. {remedy}")

    def one(task: Task) -> tuple[Search, StateSpaceModel]:
        z, tree = task.data.z, task.initial_params()
        info, x = task.coordinate_info(tree), flatten(tree).astype(z.dtype)
        x = x if info.used is None else jnp.where(info.used, x, 0)
        values = values_at(tree, x)
        # A network that optax trains may well have more weights than there are data.
        needed = 1 if with_optax else info.n_used()
        status = first_failure(
            in_steps(failure(Cause.INFINITE, jnp.isinf(z).any((0, 2)), "z")),
            failure(Cause.NO_DATA, task.n_observations(values) < needed),
            task.spec.check_data(z),
        )
        others = [] if with_optax else task.spec.bind(task.data.inputs.tree).other_starts(z)
        points = jnp.stack([x, *(flatten(other).astype(z.dtype) for other in others)])
        if starts > 1:
            random = _random_starts(jax.random.key(0) if key is None else key, x, tree, starts)
            points = jnp.concatenate([points, random])
        if len(points) == 1:
            return Search.begin(x, info, status), task.model(values)
        return jax.vmap(lambda x: Search.begin(x, info, status))(points), task.model(values)

    return task.for_each_estimate(one)


@compiled
def advance(task: Task, state: Search, settings: Settings, *, most: int = 0) -> Search:
    """Run each search until it ends, or has made `settings.max_evaluations` evaluations."""

    def one(task: Task, state: Search) -> Search:
        if state.phase.ndim:
            return jax.vmap(one, (None, 0))(task, state)
        tree = task.initial_params()

        def objective(x: Array) -> tuple[Array, Status]:
            value, status = task.log_likelihood(values_at(tree, x))
            if task.data.magnitude is not None:
                # The filter checks its precision on the differences, but forecasts use the data.
                too_exact = value > task.exact_log_likelihood(_LEAST_NOISE)
                status = first_failure(status, failure(Cause.PRECISION, too_exact, "z"))
            return -value, status

        info = task.coordinate_info(tree)
        return search.advance(state, objective, info, task.data.count(), settings)

    return task.for_each_estimate(one, state, most=most)


@compiled
def finish(task: Task, state: Search) -> tuple[Search, Any, StateSpaceModel, Array, Array]:
    """The best search of each estimate, with its values, model, log-likelihood and sample size."""

    def one(task: Task, state: Search) -> Any:
        if state.phase.ndim:
            # Among searches that end at the same maximum, prefer one that has converged.
            best = jnp.argmin(jnp.where(state.converged, state.best.f, state.best.f + 1e-4))
            state = jax.tree.map(lambda a: a[best], state)
        values = values_at(tree := task.initial_params(), state.best.x)
        count = task.n_observations(values)
        exact = _fits_exactly(task, state, coordinate_info(tree).groups, count)
        state = replace(state, exact=exact, converged=state.converged | exact)
        estimate = hide_static(values), task.model(values), -state.best.f
        return state, *nan_unless(state.status.ok, estimate), count

    return task.for_each_estimate(one, state)


def _fits_exactly(task: Task, state: Search, groups: Any, count: Array) -> Array:
    """Whether the model fits the data without noise, as a drift fits a straight line.

    The variances are then best at zero, and only rounding has stopped them, so this counts as
    converged. The slope of f as they all grow together is the number of observations less the sum
    of the squared residuals, and that sum is then nearly zero.
    """
    slope = jnp.where(groups >= 0, state.best.g * state.best.x, 0).sum()
    per_entry = task.exact_log_likelihood(100 * _LEAST_NOISE) / task.data.count()
    return state.status.ok & (slope > 0.9 * count) & (-state.best.f > per_entry * count)
