"""What every mixture offers, and what that asks of a covariance structure."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxkf.core import checks, limits
from jaxkf.core.limits import check_count, check_size
from jaxkf.core.precision import as_key, compiled
from jaxkf.core.printing import Record
from jaxkf.core.status import (
    Cause,
    Status,
    failure,
    first_failure,
    first_in_batch,
    nan_unless,
    raise_failure,
)
from jaxkf.data.arrays import as_array, optional_array
from jaxkf.data.series import rows_like
from jaxkf.mixture import partition
from jaxkf.mixture.moments import Expectation, Moments, Product, normalize, outer
from jaxkf.mixture.samples import Chunk, Data, Samples, columns, fold, map_rows
from jaxkf.mixture.shapes import check_data, feature_rows
from jaxkf.mixture.stream import Stream, as_samples
from jaxkf.mixture.survey import Ridge, Survey, tally

T = TypeVar("T")


class Mixture(Record):
    """A mixture of K normal distributions, each seen from P frames in D dimensions.

    A covariance structure supplies the abstract methods. They see samples as (P, D, c), with
    P = 1 for a mixture that has no frames, and any features as further columns.
    """

    weights: Any

    _axes: ClassVar[tuple[str, ...]]
    """Those of one sample."""
    _needs: ClassVar[str | None] = None
    """An argument of `init` that only this class takes."""
    _isotropic: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one sample."""

    @property
    def n_features(self) -> int:
        """q for a `PGMM`, and otherwise 0."""
        return 0

    @property
    def n_factors(self) -> int:
        """d for a `TPMFA` or `TPMPPCA`, and otherwise 0."""
        return 0

    @property
    def n_parameters(self) -> int:
        """How many numbers are free to vary."""
        K, frames = self.weights.shape[-1], math.prod(self.sample_shape[:-1])
        return K - 1 + K * frames * self._count(self.sample_shape[-1])

    @abc.abstractmethod
    def _count(self, D: int) -> int:
        """The parameters of one component in one frame."""

    @abc.abstractmethod
    def _checked(self, definite: bool = True) -> tuple[Self, Status]:
        """Check the values of the arrays. Without `definite`, a covariance may be singular."""

    @abc.abstractmethod
    def _shifted(self, offset: Float[Array, "P D"]) -> Self:
        """The mixture of the samples plus an offset."""

    @abc.abstractmethod
    def _logits(self) -> Callable[[Float[Array, "P D c"]], Float[Array, "K c"]]:
        """The logarithm of the numerator of (49), as a function of the samples."""

    @abc.abstractmethod
    def _draw(self, key: Array, chosen: Array, features: Array | None) -> Array:
        """One sample from each chosen component."""

    @classmethod
    @abc.abstractmethod
    def _first(
        cls, divide: partition.Partition, samples: Samples, ridge: Ridge, n_factors: int
    ) -> Self:
        """The mixture that fits a division of the samples."""

    @abc.abstractmethod
    def _expect(self, samples: Samples, ridge: Ridge) -> tuple[Expectation, Bool[Array, " K"]]:
        """The E-step, and which components have no density."""

    def _product(self) -> Product:
        """The form in which the E-step holds a covariance."""
        return outer

    @abc.abstractmethod
    def _maximize(self, moments: Moments, ridge: Ridge) -> Self:
        """The M-step."""

    @abc.abstractmethod
    def _spread(self, moments: Moments, ridge: Ridge) -> Bool[Array, " K"]:
        """Which components would keep a density through the M-step without the ridge."""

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
        """A start for `em`: divide the samples among the components, and fit each to its share.

        Args:
            X: the samples, (N, D), or (N, P, D) for a mixture with frames. Of a memory-mapped
                array or a function that yields chunks, a random 64 MB are used.
            n_components: K.
            phase: (N,), the time of each sample, to divide into K equal spans. Without it the
                division is by k-means++, with each column in its own standard deviations.
            key: the PRNG key for k-means++; a fixed one by default.
            sample_weights: (N,). A row of weight 0 is ignored, whatever it holds.
            n_factors: d, for a `TPMFA` or `TPMPPCA`.
            features: (N, q), the situation of each sample, for a `PGMM`.
            throw: raise `NumericalError` on failure; otherwise the result is NaN.
        """
        data = as_samples(Data(X, sample_weights, features, phase))
        data = data.subset() if isinstance(data, Stream) else data
        if data.X.ndim != 1 + len(cls._axes) or 0 in data.X.shape[1:]:
            fits = f"(N, {', '.join(cls._axes)}) for {cls.__name__}"
            hint = " For a single frame, pass X[:, None]." * (data.X.ndim == 2 == len(cls._axes))
            raise ValueError(f"X must have shape {fits}; got {data.X.shape}.{hint}")
        for name, value in (("n_factors", n_factors), ("features", data.features)):
            if (value is None) == (name == cls._needs):
                verb = "needs" if value is None else "takes no"
                raise ValueError(f"{cls.__name__}.init {verb} {name}.")
        K = check_count(n_components, "n_components", most=max(limits.COMPONENTS, len(data.X)))
        d = 0 if n_factors is None else check_count(n_factors, "n_factors", most=limits.FACTORS)
        shape = data.X.shape[1:]
        check_size(K * math.prod(shape) * (d or shape[-1]), f"n_components={K}")
        key = jax.random.key(0) if key is None else as_key(key)
        model, status = initial(data, key, cls=cls, K=K, n_factors=d)
        raise_failure(status, throw)
        return model

    def log_prob(self, X: Any, *, features: Any = None, throw: bool = True) -> Float[Array, " *N"]:
        """The log-density of each sample.

        X is one sample, or has any leading axes; a stack of mixtures takes one sample each. A
        `PGMM` needs `features`, either (q,) or with the leading axes of X.
        """
        return for_each_sample(self, _log_density, X, features, throw)

    def responsibilities(
        self, X: Any, *, features: Any = None, throw: bool = True
    ) -> Float[Array, "*N K"]:
        """The probability of each component given each sample (49), as for `log_prob`."""
        return for_each_sample(self, _responsibilities, X, features, throw)

    def sample(
        self, n_samples: int, *, key: Any, features: Any = None, throw: bool = True
    ) -> Float[Array, "n_samples *shape"]:
        """Random samples. A `PGMM` needs `features`, either (q,) or (n_samples, q)."""
        count = check_count(n_samples, "n_samples", most=limits.DRAWS)
        each = math.prod(self.weights.shape[:-1] + self.sample_shape)
        check_size(count * each, f"n_samples={count}")
        features = optional_array(features, "features")
        X, status = _sample(self, as_key(key), features, count=count)
        raise_failure(status, throw)
        return X

    def bic(
        self, X: Any, *, sample_weights: Any = None, features: Any = None, throw: bool = True
    ) -> Float[Array, ""]:
        """The Bayesian information criterion; lower is better. Weights count as repetitions."""
        (_, bic), status = _criteria(self, Data(X, sample_weights, features).as_arrays())
        raise_failure(status, throw)
        return bic

    def aic(
        self, X: Any, *, sample_weights: Any = None, features: Any = None, throw: bool = True
    ) -> Float[Array, ""]:
        """Akaike's information criterion; lower is better."""
        (aic, _), status = _criteria(self, Data(X, sample_weights, features).as_arrays())
        raise_failure(status, throw)
        return aic


def over_stack(
    function: Callable[..., tuple[T, Status]], model: Mixture, *args: Any
) -> tuple[T, Status]:
    """Apply a function of one mixture to each of a stack, whose axes the arguments share."""
    for _ in model.weights.shape[:-1]:
        function = jax.vmap(function)
    found, status = function(model, *args)
    return found, first_in_batch(status)


@compiled
def initial(data: Data, key: Array, *, cls: Any, K: int, n_factors: int) -> tuple[Any, Status]:
    """What `Mixture.init` computes."""
    survey, status = Survey.of(*tally(data), cls._isotropic)
    if data.phase is None:
        divide = partition.by_distance(key, data, survey, K)
    else:
        divide, phase_status = partition.by_phase(data, K)
        status = first_failure(status, phase_status)
    return nan_unless(status.ok, fit_shares(cls, divide, data, survey, n_factors)), status


def fit_shares(
    cls: Any, divide: partition.Partition, data: Data, survey: Survey, n_factors: int
) -> Any:
    """The mixture of the given class whose components fit their shares of the samples."""
    model = cls._first(divide, survey.samples(data), Ridge.of(None, survey), n_factors)
    return model._shifted(survey.centre)


def _log_density(model: Mixture) -> Callable[[Array], Array]:
    logits = model._logits()

    def log_density(x: Array) -> Array:
        # Far enough out a squared distance overflows, and the density is zero to any precision.
        near = (each := logits(x)) > -jnp.inf
        each = jnp.where(near, each, jnp.where(near.any(0), -jnp.inf, 0))
        return jnp.where(near.any(0), normalize(each)[1], -jnp.inf)

    return log_density


def _responsibilities(model: Mixture) -> Callable[[Array], Array]:
    logits = model._logits()
    return lambda x: normalize(logits(x))[0].T


def for_each_sample(
    model: Any, prepare: Callable[[Any], Callable[[Array], T]], X: Any, features: Any, throw: bool
) -> T:
    """Check X, and give it by chunks to the function that `prepare` makes of the model."""
    if getattr(features, "ndim", None) == 2:
        features = rows_like(X, features, "features")
    X, features = as_array(X, "X"), optional_array(features, "features")
    found, status = _for_each_sample(model, X, features, prepare=prepare)
    raise_failure(status, throw)
    return found


@compiled
def _for_each_sample(model: Mixture, X: Array, features: Array | None, *, prepare: Any) -> Any:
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
        lead = X.shape[: -len(shape)]
        given = None if features is None else features.reshape(-1, model.n_features)
        rows = columns(X.reshape(-1, *shape), given)
        bad, D = ~jnp.isfinite(rows), shape[-1]
        width = 2 * len(model.weights) * math.prod(rows.shape[1:])
        found = map_rows(prepare(model), jnp.where(bad, 0, rows), width)
        ok = status.ok & ~bad.any((1, 2))
        finish = lambda a: nan_unless(ok, a.T).T.reshape(*lead, *a.shape[1:])  # noqa: E731
        return jax.tree.map(finish, found), first_failure(
            status,
            failure(Cause.NOT_FINITE, bad[..., :D], "X"),
            failure(Cause.NOT_FINITE, bad[..., D:], "features"),
            failure(Cause.OVERFLOW, jnp.isnan(jax.tree.leaves(found)[0]), "X"),
        )

    return over_stack(single, model, X, feature_rows(model, features, X.shape[: -len(shape)]))


@compiled
def _sample(model: Mixture, key: Array, features: Array | None, *, count: int) -> Any:
    features, stack = feature_rows(model, features, (count,)), model.weights.shape[:-1]

    def single(model: Any, key: Array) -> tuple[Array, Status]:
        # Drawing needs no density, so a covariance may be singular.
        model, status = model._checked(definite=False)
        clean = None
        if features is not None:
            clean, features_status = checks.finite(features, "features", rows=True)
            status = first_failure(status, features_status)
        choice, noise = jax.random.split(key)
        chosen = jax.random.choice(choice, len(model.weights), (count,), p=model.weights)
        return nan_unless(status.ok, model._draw(noise, chosen, clean)), status

    X, status = over_stack(single, model, jax.random.split(key, stack))
    return jnp.moveaxis(X, len(stack), 0), status


@compiled
def _criteria(model: Mixture, data: Data) -> tuple[tuple[Array, Array], Status]:
    check_data(model, data, "An information criterion")
    model, model_status = model._checked()
    survey, status = Survey.of(*tally(data), False)
    density = _log_density(model._shifted(-survey.centre))

    def measure(chunk: Chunk) -> Array:
        return density(chunk.x) @ chunk.weights

    width = 2 * len(model.weights) * survey.centre.size
    deviance = -2 * survey.unit * fold(measure, survey.samples(data), width)
    status, count = first_failure(status, model_status), model.n_parameters
    found = deviance + 2 * count, deviance + jnp.log(survey.mass) * count
    return nan_unless(status.ok, found), status
