"""Expectation-maximization, on samples in memory or read again at each pass."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkf.core import limits
from jaxkf.core.fast_primal import sequential_vmap
from jaxkf.core.limits import check_count, check_size
from jaxkf.core.precision import as_key, compiled, transformed
from jaxkf.core.status import ConvergenceWarning, Status, raise_failure
from jaxkf.core.transforms import refuse_derivative
from jaxkf.data.arrays import non_negative
from jaxkf.mixture import loop, streamed
from jaxkf.mixture.base import Mixture, initial
from jaxkf.mixture.loop import EMResult, EMStep, M, Setting, State
from jaxkf.mixture.samples import Data
from jaxkf.mixture.shapes import check_data
from jaxkf.mixture.stream import Stream, as_samples
from jaxkf.mixture.survey import tally


def em(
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
        max_iter: the most iterations to run.
        tol: stop when the mean log-likelihood changes by less. None runs exactly `max_iter`
            iterations, which can be differentiated.
        reg: each variance of a component grows by this share of itself: by default 1e-6, or
            1.2e-5 in float32. Above 0, a variance also has a floor (see the manual).
        sample_weights: (N,). A row of weight 0 is ignored, whatever it holds.
        features: (N, q), the situation of each sample, for a `PGMM`.
        n_init: how many starts to run: `start`, and others by k-means++. The result is the
            likeliest of those with the fewest collapsed components.
        key: the PRNG key for those other starts; a fixed one by default.
        throw: raise `NumericalError` on failure, and warn if `tol` is not met. Otherwise, and
            under any transformation, read `status` and `converged`.

    >>> import numpy as np, jaxkf as kf
    >>> x = np.random.default_rng(0).normal(size=(100, 1)) + 50 * (np.arange(100) < 10)[:, None]
    >>> np.sort(kf.em(kf.GMM.init(x, n_components=2), x).model.weights).round(3)
    array([0.1, 0.9])
    """
    data = as_samples(Data(X, sample_weights, features))
    max_iter = check_count(max_iter, "max_iter", most=limits.EM_ITERATIONS)
    n_init = check_count(n_init, "n_init", most=limits.STARTS)
    check_size(n_init * max_iter, f"The histories of n_init={n_init} and max_iter={max_iter}")
    options = _options(start, reg, tol)
    starts = start
    if n_init > 1:
        subset = data.subset()._replace(phase=None) if isinstance(data, Stream) else data
        key = jax.random.key(0) if key is None else as_key(key)
        starts, status = _with_others(start, subset, key, count=n_init - 1)
        raise_failure(status, throw)
    run: Any = streamed.run if isinstance(data, Stream) else _run
    result = run(starts, data, *options, max_iter=max_iter, many=n_init > 1, end=loop.finish)
    if transformed() or not throw:
        return result
    raise_failure(result.status)
    if tol is not None and not result.converged:
        message = f"EM did not converge in {max_iter} iterations. Raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    # Cut on the host, as a slice on the device would compile once for each length.
    history = np.asarray(result.history)[: int(result.iterations)]
    on_device = isinstance(result.history, jax.Array)
    return dataclasses.replace(result, history=jax.device_put(history) if on_device else history)


def em_step(
    model: M,
    X: Any,
    *,
    reg: Any = None,
    sample_weights: Any = None,
    features: Any = None,
    throw: bool = True,
) -> EMStep[M]:
    """One E-step and one M-step, for a loop of your own. The arguments are those of `em`.

    >>> import jaxkf as kf
    >>> kf.em_step(kf.GMM([1.0], [[0.0]], [[[1.0]]]), [[1.0], [5.0]], reg=0).model.covs
    array([[[4.]]])
    """
    data = as_samples(Data(X, sample_weights, features))
    run: Any = streamed.run if isinstance(data, Stream) else _run
    step = run(
        model, data, *_options(model, reg, None), max_iter=0, many=False, end=loop.finish_step
    )
    raise_failure(step.status, throw)
    return step


def _options(start: Any, reg: Any, tol: Any) -> tuple[Any, Any]:
    if not isinstance(start, Mixture):
        raise ValueError(f"start must be a mixture, such as GMM.init gives; got {type(start)}.")
    return (
        None if reg is None else non_negative(reg, "reg"),
        None if tol is None else non_negative(tol, "tol"),
    )


@compiled
def _with_others(start: Mixture, data: Data, key: Array, *, count: int) -> tuple[Any, Status]:
    """A stack of starts. If the given one is no mixture, none of them is."""
    check_data(start, data, "em")
    options: Any = {"cls": type(start), "K": len(start.weights), "n_factors": start.n_factors}
    others = jax.vmap(lambda key: initial(data, key, **options)[0])(jax.random.split(key, count))
    status = start._checked()[1]
    stack = lambda a, b: jnp.concatenate([a[None], jnp.where(status.ok, b, a)])  # noqa: E731
    return jax.tree.map(stack, start, others), status


@sequential_vmap
def _fit(start: Mixture, data: Data, reg: Any, tol: Any, *, max_iter: int, end: Any) -> Any:
    check_data(start, data, "em")
    setting = Setting.of(start, *tally(data), reg, tol)

    def iterate(state: State) -> State:
        return loop.advance(state, setting, *loop.expect(state.next, data, setting))

    state = loop.begin(start, data, setting, max_iter)
    if tol is None:
        return end(lax.fori_loop(0, max_iter + 1, lambda _, state: iterate(state), state), setting)
    return end(lax.while_loop(loop.unfinished, iterate, state), setting)


@compiled
def _run(starts: Any, data: Data, reg: Any, tol: Any, *, many: bool, **options: Any) -> Any:
    if tol is not None:
        starts, data, reg = refuse_derivative(
            (starts, data, reg),
            "em has a derivative only for a fixed number of iterations: pass tol=None.",
        )
    found = loop.each(lambda start: _fit(start, data, reg, tol, **options), many)(starts)
    return loop.best(found) if many else found
