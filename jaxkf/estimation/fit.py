"""Maximum likelihood, for one estimate or for one from each of many series."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxkf.core import limits, tuning
from jaxkf.core.precision import as_key, resident, transformed
from jaxkf.core.sharding import placed_like, to_host
from jaxkf.core.status import ConvergenceWarning, IdentificationWarning, raise_failure
from jaxkf.data.arrays import non_negative
from jaxkf.estimation import reduced, summary
from jaxkf.estimation.adapters import as_spec
from jaxkf.estimation.data import input_columns, read, with_inputs
from jaxkf.estimation.driver import Driver
from jaxkf.estimation.nesting import Nesting
from jaxkf.estimation.optimizer import Optimizer, train
from jaxkf.estimation.result import FitResult
from jaxkf.estimation.search import Search, Settings
from jaxkf.estimation.spec import Spec
from jaxkf.estimation.task import Task, begin, finish
from jaxkf.estimation.uncertainty import LazyUncertainty
from jaxkf.kalman.arma import Chandrasekhar
from jaxkf.kalman.model import StateSpaceModel
from jaxkf.kalman.solvers.choose import Method


def fit(
    spec: Any,
    z: Any,
    *,
    free: Any = None,
    params: Any = None,
    inputs: Any = None,
    max_iter: int = 2000,
    tol: float | None = None,
    n_starts: int = 1,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: Any = None,
    method: Method = "auto",
    throw: bool = True,
) -> FitResult:
    """Estimate parameters by maximum likelihood. It has no derivative.

    Args:
        spec: a sum of `kf.models`; a `StateSpaceModel` with `free`; or a function
            `build(params)` with `params`, which is traced anew at each call.
        z: (T,) or (T, m), with NaN for a missing entry. Series that share the parameters are
            (B, T, m), or a list or dict of arrays or tables.
        free: the names of the arrays to estimate, or a dict of names and boolean masks.
        params: a tree of starting values: numbers, arrays, `Positive`, `Covariance` and the
            like. For `kf.models`, a dict that replaces some of their parameters.
        inputs: arrays with a row for each series, for `build(params, inputs)`.
        max_iter: the most L-BFGS iterations, or the number of steps of `optimizer`.
        tol: the gradient that counts as converged, in log-likelihood per standard error: by
            default about 1e-7, 1e-3 in float32, and 0.1 with `optimizer`.
        n_starts: above 1, `n_starts - 1` searches from random points join the model's own.
        optimizer: an optax transformation to use instead of the search.
        batch_size: how many series each step of `optimizer` sees; all of them by default.
        key: the PRNG key for the starts or the minibatches; a fixed one by default.
        method: as for `log_likelihood`.
        throw: raise `NumericalError` on failure, and warn if the search does not converge.
            Otherwise, and under any transformation, read `status` and `converged`.

    Returns:
        A `FitResult` with the estimates and the fitted model, from which to forecast.

    >>> import jaxkf as kf
    >>> result = kf.fit(kf.models.local_level(), kf.datasets.nile())
    >>> print(f"{result.params['noise.variance']:.2f} {result.params['level.variance']:.2f}")
    15098.52 1469.18
    """
    if optimizer is None and batch_size is not None or optimizer is not None and n_starts != 1:
        raise ValueError("batch_size needs an optimizer, and n_starts is for the default search.")
    spec = as_spec(spec, free, params)
    settings = _settings(0.1 if tol is None and optimizer is not None else tol, max_iter)
    starts = limits.check_count(n_starts, "n_starts", most=limits.STARTS)
    key = None if key is None else as_key(key)
    batch_size = None if batch_size is None else limits.check_count(batch_size, "batch_size")
    result = _estimate(spec, z, inputs, method, settings, starts, key, optimizer, batch_size)
    raise_failure(result.status, throw)
    if throw and not transformed():
        _warn_if_not_converged(result)
        _warn_if_unidentified(result)
    return result


def fit_each(
    spec: Any,
    zs: Any,
    *,
    free: Any = None,
    params: Any = None,
    inputs: Any = None,
    max_iter: int = 2000,
    tol: float | None = None,
    method: Method = "auto",
    throw: bool = True,
) -> FitResult:
    """Fit each of many series on its own, by maximum likelihood. It has no derivative.

    A series that fails gives NaN and leaves the others whole. Its `status` says why.

    Args:
        spec: a sum of `kf.models`; a `StateSpaceModel` with `free`; or a function
            `build(params)` with `params`.
        zs: an array (B, T, m); a list or dict of series (T,) or (T, m), whose lengths may differ;
            or a table with one series in each column.
        free: the names of the arrays to estimate, or a dict of names and boolean masks.
        params: the starting values, as for `fit`. Every series starts from the same ones.
        inputs: arrays with a row for each series, for `build(params, inputs)`.
        max_iter: the most L-BFGS iterations for any one series.
        tol: the gradient that counts as converged, as for `fit`.
        method: as for `log_likelihood`.
        throw: warn of series that fail or do not converge. No series ever raises an error.

    Returns:
        One `FitResult`, in which every array has a leading axis over the B series.

    >>> import jaxkf as kf
    >>> nile = kf.datasets.nile()
    >>> each = kf.fit_each(kf.models.local_level(), {"flow": nile, "halved": nile / 2})
    >>> print(each.params["level.variance"].round())
    [1469.  367.]
    """
    spec, settings = as_spec(spec, free, params), _settings(tol, max_iter)
    result = _estimate(spec, zs, inputs, method, settings, each=True)
    if throw and not transformed():
        _warn_of_failed_series(result)
        _warn_if_unidentified(result)
    return result


def _settings(tol: float | None, max_iter: int) -> Settings:
    limit = np.asarray(limits.check_count(max_iter, "max_iter"), float)
    return Settings(None if tol is None else non_negative(tol, "tol"), limit, np.asarray(np.inf))


def _estimate(
    spec: Spec,
    z: Any,
    inputs: Any,
    method: Method,
    settings: Settings,
    starts: int = 1,
    key: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    each: bool = False,
) -> FitResult:
    """Read the data, search for the maximum, and gather the result."""
    data, labels = read(z, each=each)
    data = with_inputs(data, inputs, labels)
    spec = spec.freeze(data)
    task = Task.of(spec, data, labels, method)
    padded, nesting = reduced.padded(task), Nesting()
    if optimizer is None and starts == 1:
        padded, nesting = reduced.widened(padded)
    simple = reduced.simplified(padded)
    searched = (optimizer is None and reduced.by_recursion(simple)) or simple
    with resident(padded) as (placed, to_caller):
        first, model = begin(placed, key, starts=starts, with_optax=optimizer is not None)
        task.check_index(model, labels)

        def driver_of(task: Task) -> Driver:
            width = _batch_width(task, model, first.phase.size) if each else first.phase.size
            return Driver(placed if task is padded else task, settings, width)

        if optimizer is not None:
            optimizer = Optimizer.of(optimizer, batch_size, simple)
            first = train(simple, first, key, optimizer, int(settings.max_iter))
        last = (driver := driver_of(searched)).run(first)
        results = finish(placed, last)
        if searched is not simple and (again := _begun_again(first, last, results[0])):
            results = finish(placed, (driver := driver_of(searched := simple)).run(again))
        state, values, model, log_likelihood, count = to_caller(results)
    values, model = nesting.values(values), nesting.model(model)
    public = model, log_likelihood, count, state.converged, state.iterations, state.status
    uncertainty = LazyUncertainty(replace(driver, task=searched), state, nesting)
    p = sum(map(np.size, values.values())) if nesting.counts else state.best.x.shape[-1]
    return FitResult(*public, values, spec, task, uncertainty, p, labels, input_columns(inputs))


def _batch_width(task: Task, models: StateSpaceModel, searches: int) -> int:
    """How many of the searches of `fit_each` to run at once."""
    states = 1 if isinstance(task.method, Chandrasekhar) else (models.A.shape[1:] or (1,))[-1]
    return tuning.searches_per_group(searches, states, task.series_in_memory(models))


def _begun_again(first: Search, last: Search, best: Search) -> Search | None:
    """The searches, with those of each estimate that did not converge set back to their start."""
    begun = ~np.asarray(first.done).reshape(*best.phase.shape, -1)[..., 0]
    if not (again := begun & ~np.asarray(best.converged)).any():
        return None

    def pick(start: Any, end: Any) -> Any:
        chosen = np.expand_dims(again, tuple(range(again.ndim, np.ndim(start))))
        return placed_like(np.where(chosen, start, end), start)

    return jax.tree.map(pick, first, last)


def _warn_if_not_converged(result: FitResult) -> None:
    if not result.converged:
        message = (
            f"fit stopped after {result.iterations} iterations without converging. Raise "
            "max_iter, try other starting values, or look for a likelihood that has no maximum."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _warn_of_failed_series(result: FitResult) -> None:
    converged, names = to_host(result.converged), result._labels.series
    if len(bad := np.flatnonzero(~converged)):
        named = ", ".join(str(names[i] if names else i) for i in bad[:5]) + " ..." * (len(bad) > 5)
        cause = "Raise max_iter." if to_host(result.status.ok).all() else result.status.message
        message = f"{len(bad)} of {len(converged)} series failed or did not converge: {named}."
        warnings.warn(f"{message} {cause}", ConvergenceWarning, stacklevel=3)


def _warn_if_unidentified(result: FitResult) -> None:
    """Warn of parameters that have no effect on the likelihood, or that are collinear.

    Naming them takes the Hessian, so that is computed only if there is reason to suspect some.
    """
    assert isinstance(result._uncertainty, LazyUncertainty)
    search = result._uncertainty.search
    with_effect = (to_host(search.probing.scale) != 0).sum(-1)
    suspect = (with_effect < result.n_parameters) | result._spec.may_be_collinear()
    at_maximum = to_host(search.converged) & ~to_host(search.exact)
    if not (suspect & at_maximum).any():
        return
    flags = summary.entries(result.identified, np.ndim(search.converged))
    if names := [name for name, identified in flags.items() if (~identified & at_maximum).any()]:
        warnings.warn(
            f"The data cannot determine {', '.join(names[:10])}{' ...' * (len(names) > 10)}, which "
            "the result marks as not identified. Look for two terms with the same effect, such as "
            "a level and a constant regressor, and drop one of them or fix its parameter.",
            IdentificationWarning,
            stacklevel=3,
        )
