"""A fitted model, and what can be asked of it."""

import dataclasses
import weakref
from typing import Any

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Array, Bool, Float, Int

from jaxkf.core import limits
from jaxkf.core.limits import check_count, check_size
from jaxkf.core.ownership import owned
from jaxkf.core.precision import transformed
from jaxkf.core.printing import Record
from jaxkf.core.status import Status, raise_failure
from jaxkf.data.arrays import namespace
from jaxkf.data.labels import Labels
from jaxkf.data.time_axis import as_clock
from jaxkf.data.timeline import Timeline
from jaxkf.estimation import diagnostics, paths, summary
from jaxkf.estimation.data import Data, Inputs, read, read_inputs
from jaxkf.estimation.paths import FittedForecast, Labelled
from jaxkf.estimation.search import Search
from jaxkf.estimation.spec import Absent, Future, Spec
from jaxkf.estimation.task import Settings, Task
from jaxkf.estimation.uncertainty import Uncertainty, assess
from jaxkf.kalman.filter import States
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.problem import check_spacing

# By the id of an origin, for as long as it lives. A result is immutable, so cannot hold this.
_ASSESSED: dict[int, Uncertainty] = {}


class Origin(eqx.Module):
    """The search that gave an estimate."""

    task: Task
    search: Search
    settings: Settings
    width: int = eqx.field(static=True)

    @property
    def n_parameters(self) -> int:
        return self.search.best.x.shape[-1]

    def uncertainty(self) -> Uncertainty:
        found = _ASSESSED.get(id(self)) or assess(self.task, self.search, self.settings, self.width)
        if not transformed() and id(self) not in _ASSESSED:
            _ASSESSED[id(self)] = found
            weakref.finalize(self, _ASSESSED.pop, id(self))
        return found


class Assessed(eqx.Module):
    """What a saved fit keeps of its search."""

    found: Uncertainty
    n_parameters: int = eqx.field(static=True)

    def uncertainty(self) -> Uncertainty:
        return self.found


class FitResult(Record):
    """A fitted model. From `fit_each`, every array has a leading axis over the series."""

    model: StateSpaceModel
    log_likelihood: Float[Array, "*B"]
    n_observations: Int[Array, "*B"]
    """The measured entries, less one for each diffuse state."""
    converged: Bool[Array, "*B"]
    iterations: Int[Array, "*B"]
    status: Status
    _values: Any
    _spec: Spec
    """The family as the user gave it. That of the task has its regressors cut to the series."""
    _task: Task
    _origin: Origin | Assessed
    _labels: Labels = eqx.field(static=True)
    _input_columns: tuple[Any, ...] = eqx.field(static=True, default=())

    def _shown(self) -> dict[str, Any]:
        return {"params": self.params} | {k: v for k, v in super()._shown().items() if k != "model"}

    @property
    def _runnable(self) -> Task:
        """The task; without the user's function, one that reads the fitted models as its inputs."""
        data = self._task.data
        if not isinstance(self._task.spec, Absent):
            return self._task
        models = self.model
        if not has_own_models(data):
            models = jax.tree.map(lambda a: np.broadcast_to(a, (len(data.z), *a.shape)), models)
        return dataclasses.replace(
            self._task, data=dataclasses.replace(data, inputs=Inputs(models))
        )

    @property
    def final_state(self) -> States:
        """The state at the last step of each series, given all of it."""
        return paths.final_states(self._runnable, self._values)

    @property
    def params(self) -> Any:
        """The estimates: by name, or in the structure of the `params` that were given."""
        return paramax.unwrap(self._values)

    @property
    def std_errors(self) -> Any:
        """The standard errors of `params`, computed on first use; 0 for a fixed entry.

        They are NaN for an estimate that is on a boundary, not identified, or not converged.
        """
        return self._origin.uncertainty().std_errors

    @property
    def on_boundary(self) -> Any:
        """Which of `params` are at the edge of their range, such as a variance of 0."""
        return self._origin.uncertainty().on_boundary

    @property
    def identified(self) -> Any:
        """Which of `params` the data determine: False where the likelihood has a flat ridge."""
        return self._origin.uncertainty().identified

    @property
    def n_parameters(self) -> int:
        """The number of values that were estimated."""
        return self._origin.n_parameters

    @property
    def aic(self) -> Float[Array, "*B"]:
        """−2 log-likelihood + 2 `n_parameters`."""
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> Float[Array, "*B"]:
        """−2 log-likelihood + ln(`n_observations`) `n_parameters`."""
        count = self.n_observations.clip(min=1).astype(self.log_likelihood.dtype)
        return self.n_parameters * namespace(count).log(count) - 2 * self.log_likelihood

    @property
    def residuals(self) -> Float[Array, "*B T m"]:
        """Each innovation over its standard deviation; NaN where it is missing or diffuse."""
        return paths.residuals(self._runnable, self._values)

    def ljung_box(self, lags: int = 10) -> diagnostics.Test:
        """Test each column's residuals for autocorrelation up to this lag.

        The degrees of freedom are `lags` less the AR and MA coefficients that were estimated at
        those lags.
        """
        lags = check_count(lags, "lags", most=max(self._task.data.z.shape[1] - 1, 10))
        fitted = self._spec.lagged_terms(lags)
        if lags <= fitted:
            raise ValueError(f"lags must be more than the model's {fitted} ARMA terms; got {lags}.")
        return diagnostics.ljung_box(self.residuals, lags, fitted)

    def jarque_bera(self) -> diagnostics.Test:
        """Test each column's residuals for normality."""
        return diagnostics.jarque_bera(self.residuals)

    def summary(self) -> str:
        """The fit as a table."""
        return (summary.of_each if self._task.data.mode == "each" else summary.of_one)(self)

    def forecast(
        self,
        steps: int | None = None,
        regressors: Any = None,
        *,
        times: Any = None,
        inputs: Any = None,
    ) -> FittedForecast:
        """The measurements after the end of each series.

        Args:
            steps: how many; by default, as many as `times` or `regressors` has after the data.
            regressors: their future rows, for a model with a regression. A table's rows are
                matched by date and its columns by name, if it has them.
            times: the future times, for a model at irregular times.
            inputs: for a `build` function with inputs, those of the T + steps rows.
        """
        given, data, labels = (
            _given(regressors=regressors, times=times),
            self._runnable.data,
            self._labels,
        )
        timeline = data.timeline(labels)
        if steps is None and given:
            steps = len(times) if times is not None else timeline.rows_after(regressors)
        steps = check_count(steps, "steps", most=limits.STEPS)
        n, m = (self.model.A.shape or (1,))[-1], data.z.shape[-1]
        check_size(len(data.z) * steps * (n * n + n + m * m + m), f"steps={steps}")
        ahead = timeline.following(steps, times)
        if inputs is not None:
            whole = (
                labels.index.append(ahead.indexes[0])
                if data.mode == "one" and labels.index is not None
                else None
            )
            data = self._with_inputs(data, dataclasses.replace(labels, index=whole), inputs)
        task = Task.of(
            self._spec.captured(data), data, timeline, self._task.method, Future(ahead, given)
        )
        found = paths.forecasts(task, self._values, steps=steps)
        self._raise(found.status)
        if labels.index is not None:
            dated = ahead if labels.matched else Timeline(labels.index, ()).following(steps, times)
            index = dated.indexes if isinstance(labels.index, tuple) else dated.indexes[0]
            labels = dataclasses.replace(labels, index=index)
        elif times is not None:
            labels = dataclasses.replace(labels, index=owned(as_clock(times)))
        return FittedForecast(found.mean, found.cov, labels, found.status, found.state)

    def _with_inputs(self, data: Data, labels: Labels, inputs: Any) -> Data:
        return dataclasses.replace(
            data, inputs=read_inputs(inputs, data, labels, self._input_columns)
        )

    def components(self) -> dict[str, Labelled]:
        """For a sum of `kf.models`, each one's part of the measurements, given the whole series."""
        found, status = paths.components(self._runnable, self._values)
        self._raise(status)
        return {name: Labelled(a.mean, a.cov, self._labels, status) for name, a in found.items()}

    def apply(
        self, z: Any, regressors: Any = None, *, times: Any = None, inputs: Any = None
    ) -> "FitResult":
        """The same estimates on other data. The standard errors stay those of the fit."""
        each = self._task.data.mode == "each"
        data, labels = read(z, each=each, like=self._labels)
        if each and len(data.z) != len(self.converged):
            raise ValueError(f"z must hold {len(self.converged)} series; got {len(data.z)}.")
        data, timeline = self._with_inputs(data, labels, inputs), data.timeline(labels)
        given, fitted = (
            _given(regressors=regressors, times=times),
            self._task.data.timeline(self._labels),
        )
        spec = self._spec.reading(given, fitted, timeline).captured(data)
        task = Task.of(spec, data, timeline, self._task.method)
        model, value, status, count = paths.likelihoods(task, self._values)
        check_index(task, model, labels)
        self._raise(status)
        scores = {"log_likelihood": value, "n_observations": count, "status": status}
        return dataclasses.replace(
            self, model=model, **scores, _spec=spec, _task=task, _labels=labels
        )

    def _raise(self, status: Status) -> None:
        raise_failure(status, throw=self._task.data.mode != "each")


def _given(**series: Any) -> dict[str, Any]:
    return {name: rows for name, rows in series.items() if rows is not None}


def has_own_models(data: Data) -> bool:
    """Whether a fit's `model` is a stack, with one for each series."""
    return data.mode == "each" or data.mode == "shared" and data.inputs.tree is not None


def check_index(task: Task, model: StateSpaceModel, labels: Labels) -> None:
    """Check the spacing of the data's index, or of each member's, for the model that reads it."""
    stacked = has_own_models(task.data)
    if not isinstance(labels.index, tuple):
        return check_spacing(model, labels.index, stacked)
    for name, index in zip(labels.series or range(len(labels.index)), labels.index, strict=True):
        check_spacing(model, index, stacked, f"Series {name!r}")
