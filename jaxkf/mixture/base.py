"""The public methods that every mixture has."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkf.core import checks, limits
from jaxkf.core.limits import check_count, check_size
from jaxkf.core.precision import as_key, compiled
from jaxkf.core.status import Cause, Status, failure, first_failure, nan_unless, value_or_raise
from jaxkf.data.arrays import as_array, optional_array
from jaxkf.data.series import rows_like
from jaxkf.mixture.partition import Partition, by_k_means, by_phase
from jaxkf.mixture.samples import Chunk, Dataset, map_rows, reduce_chunks, stack_columns
from jaxkf.mixture.scaling import Scaling, summarize
from jaxkf.mixture.statistics import normalize
from jaxkf.mixture.stream import Stream, as_samples
from jaxkf.mixture.structure import CovarianceStructure
from jaxkf.mixture.validation import check_data, check_single, feature_rows


class Mixture(CovarianceStructure):
    """A mixture of K normal distributions, each seen from P frames in D dimensions.

    `CovarianceStructure` lists what a subclass must supply.
    """

    @property
    def n_features(self) -> int:
        """The number q of features that a `PGMM` takes; 0 for any other mixture."""
        return 0

    @property
    def n_factors(self) -> int:
        """The number d of factors in a `TPMFA` or `TPMPPCA`; 0 for any other mixture."""
        return 0

    @property
    def n_parameters(self) -> int:
        """The number of free parameters, as `bic` and `aic` count them."""
        K, P = self.weights.shape[-1], math.prod(self.sample_shape[:-1])
        return K - 1 + K * P * self._component_parameters(self.sample_shape[-1])

    @classmethod
    def init(
        cls,
        X: Any,
        n_components: int,
        *,
        phase: Any = None,
        key: Any = None,
        sample_weights: Any = None,
        n_factors: int | None = None,
        features: Any = None,
        throw: bool = True,
    ) -> Self:
        """Make a start for `em`: divide the samples among the components, and fit each to its part.

        Args:
            X: the samples, (N, D), or (N, P, D) for a mixture with frames. Of a memory-mapped
                array or a function that yields chunks, a random 64 MB are used.
            n_components: the number K of components.
            phase: (N,), the time of each sample, to divide into K equal spans. Without it the
                division is by k-means++, with each column in its own standard deviations.
            key: the PRNG key for k-means++; a fixed one by default.
            sample_weights: (N,). A row of weight 0 is ignored, whatever it holds.
            n_factors: the number d of factors, for a `TPMFA` or `TPMPPCA`.
            features: (N, q), the situation of each sample, for a `PGMM`.
            throw: raise `NumericalError` on failure; otherwise the result is NaN.

        Returns:
            A mixture of this class.
        """
        data, axes = as_samples(Dataset(X, sample_weights, features, phase)), cls._sample_axes
        data = data.subset() if isinstance(data, Stream) else data
        if data.X.ndim != 1 + len(axes) or 0 in data.X.shape[1:]:
            fits = f"(N, {', '.join(axes)}) for {cls.__name__}"
            hint = " For a single frame, pass X[:, None]." * (data.X.ndim == 2 == len(axes))
            raise ValueError(f"X must have shape {fits}; got {data.X.shape}.{hint}")
        for name, value in (("n_factors", n_factors), ("features", data.features)):
            if (value is None) == (name == cls._init_argument):
                verb = "needs" if value is None else "takes no"
                raise ValueError(f"{cls.__name__}.init {verb} {name}.")
        K = check_count(n_components, "n_components", most=max(limits.COMPONENTS, len(data.X)))
        d = 0 if n_factors is None else check_count(n_factors, "n_factors", most=limits.FACTORS)
        check_size(K * math.prod(data.X.shape[1:]) * (d or data.X.shape[-1]), f"n_components={K}")
        key = jax.random.key(0) if key is None else as_key(key)
        return value_or_raise(initialize(data, key, cls=cls, K=K, n_factors=d), throw)

    def log_prob(self, X: Any, *, features: Any = None, throw: bool = True) -> Float[Array, " *N"]:
        """Compute the log-density of each sample.

        Args:
            X: one sample, (D,) or (P, D), or samples on any leading axes. A stack of mixtures
                takes one sample for each member.
            features: for a `PGMM`, (q,) or with the leading axes of X.
            throw: raise `NumericalError` on failure; otherwise the samples that failed give NaN.

        Returns:
            The log-densities, with the leading axes of X.
        """
        return for_each_sample(self, _log_density, X, features, throw)

    def responsibilities(
        self, X: Any, *, features: Any = None, throw: bool = True
    ) -> Float[Array, "*N K"]:
        """Compute the probability of each component given each sample (49).

        Args:
            X: one sample or many, as for `log_prob`.
            features: for a `PGMM`, (q,) or with the leading axes of X.
            throw: raise `NumericalError` on failure; otherwise the samples that failed give NaN.

        Returns:
            The probabilities, (..., K), with the leading axes of X.
        """
        return for_each_sample(self, _responsibilities, X, features, throw)

    def sample(
        self, n_samples: int, *, key: Any, features: Any = None, throw: bool = True
    ) -> Float[Array, "n_samples *shape"]:
        """Draw random samples.

        Args:
            n_samples: how many to draw.
            key: a PRNG key.
            features: for a `PGMM`, (q,) or (n_samples, q).
            throw: raise `NumericalError` on failure; otherwise the result is NaN.

        Returns:
            The samples, (n_samples, D) or (n_samples, P, D). The axes of a stack of mixtures
            follow the first axis.
        """
        count = check_count(n_samples, "n_samples", most=limits.DRAWS)
        each = math.prod(self.weights.shape[:-1] + self.sample_shape)
        check_size(count * each, f"n_samples={count}")
        features = optional_array(features, "features")
        return value_or_raise(_sample(self, as_key(key), features, count=count), throw)

    def bic(
        self, X: Any, *, sample_weights: Any = None, features: Any = None, throw: bool = True
    ) -> Float[Array, ""]:
        """Compute the Bayesian information criterion. Lower is better.

        Args:
            X: the samples, (N, D) or (N, P, D).
            sample_weights: (N,), which count as repetitions of the samples.
            features: (N, q), for a `PGMM`.
            throw: raise `NumericalError` on failure; otherwise the result is NaN.

        Returns:
            −2 ln L + `n_parameters` ln N, where L is the likelihood.
        """
        data = Dataset(X, sample_weights, features).as_arrays()
        return value_or_raise(_aic_and_bic(self, data), throw)[1]

    def aic(
        self, X: Any, *, sample_weights: Any = None, features: Any = None, throw: bool = True
    ) -> Float[Array, ""]:
        """Compute Akaike's information criterion. Lower is better.

        Args:
            X: the samples, (N, D) or (N, P, D).
            sample_weights: (N,), which count as repetitions of the samples.
            features: (N, q), for a `PGMM`.
            throw: raise `NumericalError` on failure; otherwise the result is NaN.

        Returns:
            −2 ln L + 2 `n_parameters`, where L is the likelihood.
        """
        data = Dataset(X, sample_weights, features).as_arrays()
        return value_or_raise(_aic_and_bic(self, data), throw)[0]


def over_stack(function: Callable[..., Any], model: Mixture, *args: Any) -> tuple[Any, Status]:
    """Apply a function to each mixture of a stack, and keep the first failure that it reports."""
    result, status = model._vmap(function)(model, *args)
    return result, first_failure(status)


@compiled
def initialize(data: Dataset, key: Array, *, cls: Any, K: int, n_factors: int) -> Any:
    """The start that `Mixture.init` returns, and its status."""
    scaling, status = Scaling.of(*summarize(data), cls._isotropic)
    if data.phase is None:
        partition = by_k_means(key, data, scaling, K)
    else:
        partition, phase_status = by_phase(data, K)
        status = first_failure(status, phase_status)
    return nan_unless(status.ok, fit_partition(cls, partition, data, scaling, n_factors)), status


def fit_partition(cls: Any, partition: Partition, data: Dataset, scaling: Scaling, d: int) -> Any:
    """The mixture of this class, with d factors, whose components fit their parts of the data."""
    return cls._initial(partition, scaling.samples(data), scaling.ridge, d)._shifted(scaling.centre)


def _log_density(model: Mixture, cache: Any, x: Array) -> Array:
    # Far enough out a squared distance overflows, and the density is zero to any precision.
    near = (logits := model._logits(cache, x)) > -jnp.inf
    logits = jnp.where(near, logits, jnp.where(near.any(0), -jnp.inf, 0))
    return jnp.where(near.any(0), normalize(logits)[1], -jnp.inf)


def _responsibilities(model: Mixture, cache: Any, x: Array) -> Array:
    return normalize(model._logits(cache, x))[0].T


def for_each_sample(model: Mixture, function: Any, X: Any, features: Any, throw: bool) -> Any:
    """Check X, and apply `function(model, cache, x)` to its chunks x, (P, D, c)."""
    if getattr(features, "ndim", None) == 2:
        features = rows_like(X, features, "features")
    X, features = as_array(X, "X"), optional_array(features, "features")
    return value_or_raise(_for_each_sample(model, X, features, function=function), throw)


@compiled
def _for_each_sample(model: Mixture, X: Array, features: Array | None, *, function: Any) -> Any:
    shape, stack = model.sample_shape, model.weights.shape[:-1]
    if X.shape[-len(shape) :] != shape:
        raise ValueError(f"X must end in the shape of one sample, {shape}; got {X.shape}.")
    if stack and X.shape != (*stack, *shape):
        raise ValueError(
            f"A stack of mixtures takes one sample each, so X must have shape {(*stack, *shape)}; "
            f"got {X.shape}. For other pairings, use jax.vmap."
        )

    def single(model: Mixture, X: Array, features: Array | None) -> tuple[Any, Status]:
        model, status = model._checked()
        features = None if features is None else features.reshape(-1, model.n_features)
        rows, leading = stack_columns(X.reshape(-1, *shape), features), X.shape[: -len(shape)]
        bad, D = ~jnp.isfinite(rows), shape[-1]
        width = 2 * len(model.weights) * math.prod(rows.shape[1:])
        of_chunk = functools.partial(function, model, model._precompute()[0])
        results = map_rows(of_chunk, jnp.where(bad, 0, rows), width)
        ok = status.ok & ~bad.any((1, 2))
        finish = lambda a: nan_unless(ok, a.T).T.reshape(*leading, *a.shape[1:])  # noqa: E731
        return jax.tree.map(finish, results), first_failure(
            status,
            failure(Cause.NOT_FINITE, bad[..., :D], "X"),
            failure(Cause.NOT_FINITE, bad[..., D:], "features"),
            failure(Cause.OVERFLOW, jnp.isnan(jax.tree.leaves(results)[0]), "X"),
        )

    return over_stack(single, model, X, feature_rows(model, features, X.shape[: -len(shape)]))


@compiled
def _sample(model: Mixture, key: Array, features: Array | None, *, count: int) -> Any:
    features, stack = feature_rows(model, features, (count,)), model.weights.shape[:-1]

    def single(model: Any, key: Array) -> tuple[Array, Status]:
        # Drawing needs no density, so a covariance may be singular.
        (model, status), clean = model._checked(definite=False), None
        if features is not None:
            clean, features_status = checks.finite(features, "features", rows=True)
            status = first_failure(status, features_status)
        choice_key, noise_key = jax.random.split(key)
        components = jax.random.choice(choice_key, len(model.weights), (count,), p=model.weights)
        return nan_unless(status.ok, model._draw(noise_key, components, clean)), status

    X, status = over_stack(single, model, jax.random.split(key, stack))
    return jnp.moveaxis(X, len(stack), 0), status


@compiled
def _aic_and_bic(model: Mixture, data: Dataset) -> tuple[tuple[Array, Array], Status]:
    check_single(model, "An information criterion")
    check_data(model, data)
    model, model_status = model._checked()
    scaling, status = Scaling.of(*summarize(data), isotropic=False)
    model = model._shifted(-scaling.centre)
    cache = model._precompute()[0]

    def measure(chunk: Chunk) -> Array:
        return _log_density(model, cache, chunk.x) @ chunk.weights

    width = 2 * len(model.weights) * scaling.centre.size
    deviance = -2 * scaling.max_weight * reduce_chunks(measure, scaling.samples(data), width)
    status, count = first_failure(status, model_status), model.n_parameters
    criteria = deviance + 2 * count, deviance + jnp.log(scaling.total_weight) * count
    return nan_unless(status.ok, criteria), status
