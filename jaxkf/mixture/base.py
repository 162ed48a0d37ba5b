"""What every mixture has, and what the EM loop asks of a covariance structure."""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxkf.core import checks
from jaxkf.core.arrays import as_array
from jaxkf.core.precision import compiled, eps
from jaxkf.core.status import Cause, Status, failure, first_failure, nan_unless, raise_failure
from jaxkf.mixture.moments import normalize
from jaxkf.mixture.samples import Samples, Survey, map_rows


class Ridge(NamedTuple):
    """What keeps a variance v from collapsing: it becomes (1 + reg) max(v, floor)."""

    reg: Float[Array, ""]
    floor: Float[Array, "P D"]

    @staticmethod
    def of(reg: Array | None, survey: Survey) -> "Ridge":
        reg = jnp.asarray(default_reg(survey.floor), survey.floor.dtype) if reg is None else reg
        return Ridge(reg, jnp.where(reg > 0, survey.floor, 0))

    def apply(self, variances: Float[Array, "K P D"]) -> Float[Array, "K P D"]:
        return (1 + self.reg) * jnp.maximum(variances, self.floor)


def default_reg(like: Array) -> float:
    """Enough to keep a singular covariance positive definite through rounding."""
    return max(1e-6, 100 * eps(like))


class Step(NamedTuple):
    """An EM step: the log-likelihood of the model that took it, and the next model."""

    log_likelihood: Float[Array, ""]
    model: Any
    collapsed: Bool[Array, " K"]
    singular: Bool[Array, " K"]
    """Which components of the model that took the step have no density."""


class Mixture(eqx.Module):
    """A mixture of K normal distributions, each seen from P frames in D dimensions.

    A covariance structure supplies the abstract methods. They see samples as (P, D, c), with
    P = 1 for a mixture that has no frames.
    """

    weights: Any

    @property
    @abc.abstractmethod
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one sample."""

    @abc.abstractmethod
    def _checked(self) -> tuple[Self, Status]:
        """Check the values of the arrays."""

    @abc.abstractmethod
    def _shifted(self, offset: Float[Array, "P D"]) -> Self:
        """The mixture of the samples plus an offset."""

    @abc.abstractmethod
    def _logits(self, x: Float[Array, "P D c"]) -> Float[Array, "K c"]:
        """The logarithm of the numerator of (49)."""

    @abc.abstractmethod
    def _step(self, samples: Samples, ridge: Ridge) -> Step:
        """One E-step and one M-step."""

    def log_prob(self, X: Any, *, throw: bool = True) -> Float[Array, " *N"]:
        """The log-density of each sample. X is one sample, or has any leading axes."""
        (_, log_density), status = _evaluate(self, as_array(X, "X"))
        raise_failure(status, throw)
        return log_density

    def responsibilities(self, X: Any, *, throw: bool = True) -> Float[Array, "*N K"]:
        """The probability of each component given each sample (49)."""
        (h, _), status = _evaluate(self, as_array(X, "X"))
        raise_failure(status, throw)
        return h


def checked_weights(weights: Array) -> tuple[Array, Status]:
    """Mixing weights, scaled to sum to 1."""
    total = weights.sum(-1, keepdims=True)
    bad = ~((weights >= 0) & (total > 0) & jnp.isfinite(total)).all()
    weights = jnp.where(bad, 1, weights)
    return weights / weights.sum(-1, keepdims=True), failure(Cause.NOT_WEIGHTS, bad, "weights")


def check_single(model: Mixture, needed_by: str) -> None:
    """Refuse a stack of mixtures."""
    if model.weights.ndim != 1:
        raise ValueError(
            f"{needed_by} takes one mixture, with weights of shape (K,); got a stack with weights "
            f"of shape {model.weights.shape}. Use jax.vmap."
        )


def with_frame_axis(X: Array, shape: tuple[int, ...]) -> Float[Array, "N P D"]:
    """Samples of the given shape, with one axis for rows and one for frames."""
    return X.reshape(-1, *(1, *shape)[-2:])


@compiled
def _evaluate(model: Mixture, X: Array) -> tuple[tuple[Array, Array], Status]:
    check_single(model, "A density")
    shape = model.sample_shape
    if X.shape[-len(shape) :] != shape:
        raise ValueError(f"X must end in the shape of one sample, {shape}; got {X.shape}.")
    model, status = model._checked()
    rows = with_frame_axis(X, shape)
    clean, row_status = checks.finite(rows, "X", rows=True)

    def evaluate(x: Array) -> tuple[Array, Array]:
        h, log_density = normalize(model._logits(x))
        return h.T, log_density

    K, stack = len(model.weights), X.shape[: -len(shape)]
    h, log_density = map_rows(evaluate, clean, 2 * K * rows.shape[1] * rows.shape[2])
    ok = status.ok & jnp.isfinite(rows).all((1, 2))
    found = (
        nan_unless(ok[:, None], h).reshape(*stack, K),
        nan_unless(ok, log_density).reshape(stack),
    )
    return found, first_failure(status, row_status)
