"""The public calls for EM, on samples that are in memory or are read again at each pass."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkf.core import limits
from jaxkf.core.fast_primal import sequential_vmap
from jaxkf.core.limits import check_count, check_size
from jaxkf.core.precision import as_key, compiled, transformed
from jaxkf.core.status import ConvergenceWarning, Status, raise_failure, value_or_raise
from jaxkf.core.transforms import refuse_derivative
from jaxkf.data.arrays import non_negative
from jaxkf.mixture import loop, streamed
from jaxkf.mixture.base import Mixture, initialize
from jaxkf.mixture.loop import EMResult, EMStep
from jaxkf.mixture.problem import MixtureProblem, begin, best_start
from jaxkf.mixture.samples import Dataset
from jaxkf.mixture.scaling import summarize
from jaxkf.mixture.stream import Stream, as_samples
from jaxkf.mixture.validation import check_data, check_single


def em[M: Mixture](
    start: M,
    X: Any,
    *,
    max_iter: int = 1000,
    tol: float | None = 1e-5,
    reg: Any = None,
    sample_weights: Any = None,
    features: Any = None,
    n_init: int = 1,
    key: Any = None,
    throw: bool = True,
) -> EMResult[M]:
    """Fit a mixture by expectation-maximization.

    Args:
        start: the mixture to start from, such as `TPGMM.init` gives.
        X: the samples, (N, D), or (N, P, D) for a mixture with frames. A `np.memmap`, or a
            function that yields chunks, is read again at each pass. A chunk is an array, or a
            dict with `X` and any of `sample_weights` and `features`.
        max_iter: the largest number of iterations to run.
        tol: EM stops when the mean log-likelihood changes by less than this, or when rounding makes
            it repeat. None runs exactly `max_iter` iterations, which can be differentiated.
        reg: each variance of a component grows by this share of itself: by default 1e-6, or
            1.2e-5 in float32. Above 0, a variance also has a floor (see the manual).
        sample_weights: (N,). A row of weight 0 is ignored, whatever it holds.
        features: (N, q), the situation of each sample, for a `PGMM`.
        n_init: how many starts to run: `start`, and others by k-means++. The result is the
            likeliest of those with the fewest collapsed components.
        key: the PRNG key for those other starts; a fixed one by default.
        throw: raise `NumericalError` on failure, and warn if `tol` is not met. Otherwise, and
            under any transformation, read `status` and `converged`.

    Returns:
        An `EMResult`, whose `model` is the fitted mixture.

    >>> import numpy as np, jaxkf as kf
    >>> x = np.random.default_rng(0).normal(size=(100, 1)) + 50 * (np.arange(100) < 10)[:, None]
    >>> np.sort(kf.em(kf.GMM.init(x, n_components=2), x).model.weights).round(3)
    array([0.1, 0.9])
    """
    data = as_samples(Dataset(X, sample_weights, features))
    max_iter = check_count(max_iter, "max_iter", most=limits.EM_ITERATIONS)
    n_init = check_count(n_init, "n_init", most=limits.STARTS)
    check_size(n_init * max_iter, f"The histories of n_init={n_init} and max_iter={max_iter}")
    reg, tol = _check_arguments(start, reg, tol)
    if n_init > 1:
        subset = data.subset()._replace(phase=None) if isinstance(data, Stream) else data
        key = jax.random.key(0) if key is None else as_key(key)
        start = value_or_raise(_with_more_starts(start, subset, key, count=n_init - 1), throw)
    fit: Any = streamed.fit if isinstance(data, Stream) else _fit_in_memory
    result = fit(start, data, reg, tol, max_iter=max_iter, finish=MixtureProblem.result)
    if transformed() or not throw:
        return result
    raise_failure(result.status)
    if tol is not None and not result.converged:
        message = f"EM did not converge in {max_iter} iterations. Raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    # The history is cut on the host, as a slice on the device would compile for each length.
    history = np.asarray(result.history)[: int(result.iterations)]
    on_device = isinstance(result.history, jax.Array)
    return dataclasses.replace(result, history=jax.device_put(history) if on_device else history)


def em_step[M: Mixture](
    model: M,
    X: Any,
    *,
    reg: Any = None,
    sample_weights: Any = None,
    features: Any = None,
    throw: bool = True,
) -> EMStep[M]:
    """Take one E-step and one M-step, for a loop of your own.

    Args:
        model: the mixture before the step.
        X: the samples, (N, D) or (N, P, D), in any form that `em` takes.
        reg: the share by which each variance grows, as for `em`.
        sample_weights: (N,). A row of weight 0 is ignored, whatever it holds.
        features: (N, q), the situation of each sample, for a `PGMM`.
        throw: raise `NumericalError` on failure; otherwise read `status`.

    Returns:
        An `EMStep`, with the mixture after the step and the log-likelihood before it.

    >>> import jaxkf as kf
    >>> kf.em_step(kf.GMM([1.0], [[0.0]], [[[1.0]]]), [[1.0], [5.0]], reg=0).model.covs
    array([[[4.]]])
    """
    data = as_samples(Dataset(X, sample_weights, features))
    reg, tol = _check_arguments(model, reg, None)
    fit: Any = streamed.fit if isinstance(data, Stream) else _fit_in_memory
    result = fit(model, data, reg, tol, max_iter=0, finish=MixtureProblem.step)
    raise_failure(result.status, throw)
    return result


def _check_arguments(start: Any, reg: Any, tol: Any) -> tuple[Any, Any]:
    if not isinstance(start, Mixture):
        raise ValueError(f"start must be a mixture, such as GMM.init gives; got {type(start)}.")
    check_single(start, "em")
    reg = None if reg is None else non_negative(reg, "reg")
    return reg, None if tol is None else non_negative(tol, "tol")


@compiled
def _with_more_starts[M: Mixture](
    start: M, data: Dataset, key: Array, *, count: int
) -> tuple[M, Status]:
    """A stack of the start and `count` others. An invalid start is repeated, so that all fail."""
    check_data(start, data)
    options: Any = {"cls": type(start), "K": len(start.weights), "n_factors": start.n_factors}
    others = jax.vmap(lambda key: initialize(data, key, **options)[0])(jax.random.split(key, count))
    status = start._checked()[1]
    stack = lambda a, b: jnp.concatenate([a[None], jnp.where(status.ok, b, a)])  # noqa: E731
    return jax.tree.map(stack, start, others), status


@compiled
def _fit_in_memory(starts: Mixture, data: Dataset, reg: Any, tol: Any, **options: Any) -> Any:
    check_data(starts, data)
    if tol is not None:
        message = "em has a derivative only for a fixed number of iterations: pass tol=None."
        starts, data, reg = refuse_derivative((starts, data, reg), message)
    fit_each = starts._vmap(lambda start: _fit_one(start, data, reg, tol, **options))
    return best_start(fit_each(starts))


@sequential_vmap
def _fit_one(start: Any, data: Dataset, reg: Any, tol: Any, *, max_iter: int, finish: Any) -> Any:
    problem, state = begin(start, data, summarize(data), reg, tol, max_iter=max_iter)
    return finish(problem, loop.run(problem, state, data))
