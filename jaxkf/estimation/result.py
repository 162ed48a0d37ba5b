"""A fitted model, and what can be asked of it."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Array, Bool, Float, Int

from jaxkf.core import limits
from jaxkf.core.ownership import owned
from jaxkf.core.printing import Record
from jaxkf.core.status import Status, raise_failure
from jaxkf.data.arrays import namespace
from jaxkf.data.labels import Labels
from jaxkf.data.time_axis import as_clock
from jaxkf.data.timeline import Timeline
from jaxkf.estimation import diagnostics, paths, reduced, summary
from jaxkf.estimation.adapters import MissingCode
from jaxkf.estimation.data import Inputs, read, with_inputs
from jaxkf.estimation.paths import FittedForecast, Labelled
from jaxkf.estimation.spec import Future, Spec
from jaxkf.estimation.task import Task
from jaxkf.estimation.uncertainty import LazyUncertainty, Uncertainty
from jaxkf.kalman.filter import States
from jaxkf.kalman.model import StateSpaceModel


class FitResult(Record):
    """A fitted model, as `fit` and `fit_each` return it.

    From `fit_each`, every array has a leading axis over the B series.

    >>> import jaxkf as kf
    >>> result = kf.fit(kf.models.local_level(), kf.datasets.nile())
    >>> print(result.converged, f"{result.log_likelihood:.2f}", f"{result.aic:.2f}")
    True -632.55 1269.09
    """

    model: StateSpaceModel
    """The model at the estimates. It is a stack if each series has its own estimates or inputs."""
    log_likelihood: Float[Array, "*B"]
    """The log-likelihood at the estimates; NaN if the fit failed."""
    n_observations: Int[Array, "*B"]
    """The measured entries, less one for each diffuse state."""
    converged: Bool[Array, "*B"]
    """Whether the search ended at a maximum."""
    iterations: Int[Array, "*B"]
    """The steps that L-BFGS or the optax optimizer took."""
    status: Status
    """Whether the fit failed numerically and, if so, why."""
    _values: Any
    """`params`, with the leaves that are not arrays wrapped so that they pass through `jit`."""
    _spec: Spec
    """The spec with its whole regressors and times. In `_task` they are cut to the series."""
    _task: Task
    _uncertainty: Uncertainty | LazyUncertainty
    _n_parameters: int = eqx.field(static=True)
    _labels: Labels = eqx.field(static=True)
    _input_columns: tuple[Any, ...] = eqx.field(static=True)

    def _shown(self) -> dict[str, Any]:
        return {"params": self.params} | {k: v for k, v in super()._shown().items() if k != "model"}

    @property
    def _runnable(self) -> Task:
        """The task. If the user's code is missing, it gets the fitted models as its inputs."""
        task, models, B = self._task, self.model, len(self._task.data.z)
        if not isinstance(task.spec, MissingCode):
            return task
        if not task.has_many_models:
            models = jax.tree.map(lambda a: np.broadcast_to(a, (B, *a.shape)), models)
        return replace(task, data=replace(task.data, inputs=Inputs(models)))

    @property
    def final_state(self) -> States:
        """The filtered state at the last step of each series: `mean` (n,) and `cov` (n, n)."""
        return paths.final_states(reduced.padded(self._runnable), self._values)

    @property
    def params(self) -> Any:
        """The estimates: by name, or in the structure of the `params` that were given."""
        return paramax.unwrap(self._values)

    @property
    def std_errors(self) -> Any:
        """The standard errors of `params`, computed on first use; 0 for a fixed entry.

        They are NaN for an estimate that is on a boundary, not identified, or not converged.
        """
        return self._uncertainty.get().std_errors

    @property
    def on_boundary(self) -> Any:
        """Which of `params` are at the edge of their range, such as a variance of 0."""
        return self._uncertainty.get().on_boundary

    @property
    def identified(self) -> Any:
        """Which of `params` the data determine: False where the likelihood has a flat ridge."""
        return self._uncertainty.get().identified

    @property
    def n_parameters(self) -> int:
        """The number of values that were estimated."""
        return self._n_parameters

    @property
    def aic(self) -> Float[Array, "*B"]:
        """Akaike's criterion: −2 log-likelihood + 2 `n_parameters`."""
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> Float[Array, "*B"]:
        """The Bayesian criterion: −2 log-likelihood + ln(`n_observations`) `n_parameters`."""
        count = self.n_observations.clip(min=1).astype(self.log_likelihood.dtype)
        return self.n_parameters * namespace(count).log(count) - 2 * self.log_likelihood

    @property
    def residuals(self) -> Float[Array, "*B T m"]:
        """Each innovation over its standard deviation; NaN where it is missing or diffuse."""
        return paths.residuals(self._runnable, self._values)

    def ljung_box(self, lags: int = 10) -> diagnostics.Test:
        """Test each column's residuals for autocorrelation.

        The degrees of freedom are `lags` less the AR and MA coefficients that were estimated at
        those lags.

        Args:
            lags: the longest lag to test.

        Returns:
            The `statistic` and its `p_value`, each (..., m). A small p-value means autocorrelation.
        """
        lags = limits.check_count(lags, "lags", most=max(self._task.data.z.shape[1] - 1, 10))
        fitted = self._spec.count_arma_terms(lags)
        if lags <= fitted:
            raise ValueError(f"lags must be more than the model's {fitted} ARMA terms; got {lags}.")
        return diagnostics.ljung_box(self.residuals, lags, fitted)

    def jarque_bera(self) -> diagnostics.Test:
        """Test each column's residuals for normality.

        Returns:
            The `statistic` and its `p_value`, each (..., m). A small p-value means not normal.
        """
        return diagnostics.jarque_bera(self.residuals)

    def summary(self) -> str:
        """Describe the fit in a table, to print.

        Returns:
            The estimates with their standard errors, and tests on the residuals. For `fit_each`,
            the quantiles of each estimate over the series.
        """
        return (summary.of_each if self._task.data.mode == "each" else summary.of_one)(self)

    def forecast(
        self,
        steps: int | None = None,
        regressors: Any = None,
        *,
        times: Any = None,
        inputs: Any = None,
    ) -> FittedForecast:
        """Forecast the measurements after the end of each series.

        Args:
            steps: how many; by default, as many as `times` or `regressors` has after the data.
            regressors: their future rows, for a model with a regression. A table's rows are
                matched by date and its columns by name, if it has them.
            times: the future times, for a model at irregular times.
            inputs: for a `build` function with inputs, those of the T + steps rows.

        Returns:
            A Gaussian with `mean` (..., steps, m) and `cov` (..., steps, m, m), which has
            `interval(level)`, `to_frame(level)` and the `state` at each step. It includes the
            measurement noise, and takes the parameters as known.
        """
        given = _given(regressors=regressors, times=times)
        data, labels = self._runnable.data, self._labels
        timeline = data.timeline(labels)
        if steps is None and given:
            steps = len(times) if times is not None else timeline.rows_after(regressors)
        steps = limits.check_count(steps, "steps", most=limits.STEPS)
        n, m = (self.model.A.shape or (1,))[-1], data.z.shape[-1]
        limits.check_size(len(data.z) * steps * (n * n + n + m * m + m), f"steps={steps}")
        ahead = timeline.following(steps, times)
        if inputs is not None:
            index = labels.index if data.mode == "one" else None
            index = None if index is None else index.append(ahead.indexes[0])
            data = with_inputs(data, inputs, replace(labels, index=index), self._input_columns)
        spec, future = self._spec.freeze(data), Future(ahead, given)
        task = Task.of(spec, data, labels, self._task.method, future)
        forecast = paths.forecasts(task, self._values, steps)
        self._raise(forecast.status)
        if labels.index is not None:
            dated = ahead if labels.matched else Timeline(labels.index, ()).following(steps, times)
            index = dated.indexes if isinstance(labels.index, tuple) else dated.indexes[0]
            labels = replace(labels, index=index)
        elif times is not None:
            labels = replace(labels, index=owned(as_clock(times)))
        return FittedForecast(forecast.mean, forecast.cov, labels, forecast.status, forecast.state)

    def components(self) -> dict[str, Labelled]:
        """Split the measurements of a sum of `kf.models` into trend, season and so on.

        Returns:
            For each component by name, its smoothed part of the measurements: a Gaussian with
            `mean` (..., T, m), which has `interval(level)` and `to_frame(level)`.
        """
        parts, status = paths.components(self._runnable, self._values)
        self._raise(status)
        return {name: Labelled(a.mean, a.cov, self._labels, status) for name, a in parts.items()}

    def apply(
        self, z: Any, regressors: Any = None, *, times: Any = None, inputs: Any = None
    ) -> "FitResult":
        """Use the same estimates on other data, without fitting again.

        Args:
            z: the new measurements, in any form that the fit takes. Named columns and series are
                matched to those of the fit. A result of `fit_each` needs as many series as it has.
            regressors: their rows for z, for a model with a regression.
            times: the times of the rows of z, for a model at irregular times.
            inputs: the inputs for z, for a `build` function that takes some.

        Returns:
            A `FitResult` whose log-likelihood, residuals and forecasts are those of z. Its
            estimates and standard errors stay those of the fit.
        """
        each = self._task.data.mode == "each"
        data, labels = read(z, each=each, like=self._labels)
        if each and len(data.z) != len(self.converged):
            raise ValueError(f"z must hold {len(self.converged)} series; got {len(data.z)}.")
        data = with_inputs(data, inputs, labels, self._input_columns)
        given = _given(regressors=regressors, times=times)
        timelines = self._task.data.timeline(self._labels), data.timeline(labels)
        spec = self._spec.for_new_data(given, *timelines).freeze(data)
        task = Task.of(spec, data, labels, self._task.method)
        model, value, status, count = paths.score(task, self._values)
        task.check_index(model, labels)
        self._raise(status)
        scores = {"log_likelihood": value, "n_observations": count, "status": status}
        return replace(self, model=model, **scores, _spec=spec, _task=task, _labels=labels)

    def _raise(self, status: Status) -> None:
        """Raise a failure, except for `fit_each`, where one series must not spoil the rest."""
        raise_failure(status, throw=self._task.data.mode != "each")


def _given(**series: Any) -> dict[str, Any]:
    return {name: rows for name, rows in series.items() if rows is not None}
