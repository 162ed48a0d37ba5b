"""Maximum likelihood, for one estimate or for one from each of many series."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkf.core import limits
from jaxkf.core.limits import check_count
from jaxkf.core.precision import as_key, transformed
from jaxkf.core.sharding import is_sharded, to_host
from jaxkf.core.status import ConvergenceWarning, IdentificationWarning, raise_failure
from jaxkf.data.arrays import non_negative
from jaxkf.data.labels import Labels
from jaxkf.estimation import summary
from jaxkf.estimation.data import Data, input_columns, largest, read, read_inputs
from jaxkf.estimation.driver import run, side_by_side
from jaxkf.estimation.optimizer import train
from jaxkf.estimation.result import FitResult, Origin, check_index
from jaxkf.estimation.spec import Spec, as_spec
from jaxkf.estimation.task import Settings, Task, begin, finish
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
        n_starts: above 1, that many less one searches from random points join the model's own.
        optimizer: an optax transformation to use instead of the search.
        batch_size: how many series each step of `optimizer` sees; all of them by default.
        key: the PRNG key for the starts or the minibatches; a fixed one by default.
        method: as for `log_likelihood`.
        throw: raise `NumericalError` on failure, and warn if the search does not converge.
            Otherwise, and under any transformation, read `status` and `converged`.

    >>> import jaxkf as kf
    >>> result = kf.fit(kf.models.local_level(), kf.datasets.nile())
    >>> print(f"{result.params['noise.variance']:.2f} {result.params['level.variance']:.2f}")
    15098.52 1469.18
    """
    if optimizer is None and batch_size is not None or optimizer is not None and n_starts != 1:
        raise ValueError("batch_size needs an optimizer, and n_starts is for the default search.")
    result = _estimate(
        _Given.of(as_spec(spec, free, params), z, inputs, each=False),
        method,
        _settings(0.1 if tol is None and optimizer is not None else tol, max_iter),
        check_count(n_starts, "n_starts", most=limits.STARTS),
        None if key is None else as_key(key),
        optimizer,
        None if batch_size is None else check_count(batch_size, "batch_size"),
    )
    raise_failure(result.status, throw)
    if throw and not transformed() and not result.converged:
        warnings.warn(
            f"fit stopped after {result.iterations} iterations without converging. Raise "
            "max_iter, try other starting values, or look for a likelihood that has no maximum.",
            ConvergenceWarning,
            stacklevel=2,
        )
    if throw and not transformed():
        _warn_of_idle_parameters(result)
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
    """Fit each of many series on its own. The results are stacked on a leading axis.

    `zs` is (B, T, m), a list or dict of series that end at their own lengths, or a DataFrame with
    one series in each column. The other arguments are those of `fit`. A series that fails gives NaN
    and a warning, which `throw=False` silences; its `status` says why.
    """
    given = _Given.of(as_spec(spec, free, params), zs, inputs, each=True)
    result, names = _estimate(given, method, _settings(tol, max_iter)), given.labels.series
    if throw and not transformed() and not to_host(result.converged).all():
        bad = np.flatnonzero(~to_host(result.converged))
        named = ", ".join(str(names[i] if names else i) for i in bad[:5])
        cause = "Raise max_iter." if to_host(result.status.ok).all() else result.status.message
        message = f"{len(bad)} of {len(given.data.z)} series failed or did not converge: {named}"
        warnings.warn(
            f"{message}{' ...' * (len(bad) > 5)}. {cause}", ConvergenceWarning, stacklevel=2
        )
    if throw and not transformed():
        _warn_of_idle_parameters(result)
    return result


def _warn_of_idle_parameters(result: FitResult) -> None:
    """Name the parameters that the likelihood does not depend on, alone or as collinear terms."""
    assert isinstance(result._origin, Origin)
    search = result._origin.search
    idle = (to_host(search.probing.scale) == 0).any(-1) | result._spec.may_be_collinear()
    judged = to_host(search.converged) & ~to_host(search.exact)
    if not (idle & judged).any():
        return
    flags = summary.entries(result.identified, np.ndim(search.converged))
    names = [name for name, known in flags.items() if (~known & judged).any()]
    if names:
        warnings.warn(
            f"The data cannot determine {', '.join(names[:10])}{' ...' * (len(names) > 10)}, which "
            "the result marks as not identified. Look for two terms with the same effect, such as "
            "a level and a constant regressor, and drop one of them or fix its parameter.",
            IdentificationWarning,
            stacklevel=3,
        )


class _Given(NamedTuple):
    """The user's arguments, read and copied."""

    spec: Spec
    data: Data
    labels: Labels
    input_columns: tuple[Any, ...]

    @staticmethod
    def of(spec: Spec, z: Any, inputs: Any, *, each: bool) -> "_Given":
        data, labels = read(z, each=each)
        data = dataclasses.replace(data, inputs=read_inputs(inputs, data, labels))
        return _Given(spec.captured(data), data, labels, input_columns(inputs))


def _settings(tol: float | None, max_iter: int) -> Settings:
    iterations = np.asarray(check_count(max_iter, "max_iter"), float)
    return Settings(
        None if tol is None else non_negative(tol, "tol"), iterations, np.asarray(np.inf)
    )


def _estimate(
    given: _Given,
    method: Method,
    settings: Settings,
    starts: int = 1,
    key: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
) -> FitResult:
    spec, data, labels, columns = given
    task = Task.of(spec, data, data.timeline(labels), method)
    state, model = begin(task, key, starts=starts, by_optimizer=optimizer is not None)
    check_index(task, model, labels)
    searched, data = task, task.data
    if not transformed() and not is_sharded(data.z):
        simpler, z = task.spec.simplified(np.asarray(data.z))
        if simpler is not task.spec:
            arrays = z, largest(np.asarray(data.z))
            z, magnitude = jax.device_put(arrays) if isinstance(data.z, jax.Array) else arrays
            searched = Task(simpler, dataclasses.replace(data, z=z, magnitude=magnitude), method)
    width = state.done.size
    if data.mode == "each":
        width = side_by_side(model.A.shape[-1] if model.A.ndim > 1 else 1, width)
    if optimizer is not None:
        state = train(searched, state, key, optimizer, batch_size, int(settings.max_iter))
    state, values, model, value, count = finish(task, run(searched, state, settings, width))
    origin = Origin(searched, state, settings, width)
    ending = state.converged, state.iterations, state.status
    return FitResult(model, value, count, *ending, values, spec, task, origin, labels, columns)
