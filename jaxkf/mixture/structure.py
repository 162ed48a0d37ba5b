"""What a covariance structure supplies, and the E-step and M-step that stand on it."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxkf.core.printing import Record
from jaxkf.core.status import Status, together
from jaxkf.mixture import statistics as stats
from jaxkf.mixture.loop import Expectation
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Chunk, Samples, reduce_chunks
from jaxkf.mixture.scaling import Ridge
from jaxkf.mixture.statistics import Statistics
from jaxkf.mixture.validation import check_array


class CovarianceStructure(Record):
    """The private methods of a mixture, on which `Mixture` builds the public ones.

    A new structure subclasses `Mixture` (or `Framed`, to have frames), declares its arrays as
    fields with the components on their first axis, and writes the abstract methods. The other
    methods have defaults that suit a structure with a field `means`.

    The methods take a chunk of c samples as x, (P, D, c). P is 1 for a mixture without frames, and
    any features follow the D columns.
    """

    weights: Any
    """The probability of each component, (K,)."""

    _sample_axes: ClassVar[tuple[str, ...]] = ("D",)
    """The axis names of one sample, such as ("P", "D")."""
    _init_argument: ClassVar[str | None] = None
    """The argument of `init` that only this class takes: "n_factors" or "features"."""
    _isotropic: ClassVar[bool] = False
    """Whether the columns of a frame share their units, and so one variance floor."""

    # What every structure writes

    @abc.abstractmethod
    def _log_densities(self, cache: Any, x: Float[Array, "P D c"]) -> Float[Array, "K c"]:
        """Each component's log-density at each sample, summed over frames, without its weight."""

    @abc.abstractmethod
    def _maximize(self, statistics: Statistics, ridge: Ridge) -> tuple[Array, ...]:
        """The new value of each field after `weights`. `_m_step` deals with empty components."""

    @abc.abstractmethod
    def _has_full_rank(self, statistics: Statistics, ridge: Ridge) -> Bool[Array, " K"]:
        """Which components would still have a density after an M-step without the ridge."""

    @classmethod
    @abc.abstractmethod
    def _initial(cls, partition: Partition, samples: Samples, ridge: Ridge, n_factors: int) -> Self:
        """The mixture whose components fit their parts of the samples; see `_refit`."""

    @abc.abstractmethod
    def _draw(self, key: Array, components: Array, features: Array | None) -> Array:
        """One random sample from each of the listed components."""

    @abc.abstractmethod
    def _component_parameters(self, D: int) -> int:
        """The number of free parameters of one component in one frame."""

    # What a structure may override

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one sample: (D,), or (P, D) for a mixture with frames."""
        return self.means.shape[-len(self._sample_axes) :]  # pyright: ignore[reportAttributeAccessIssue]

    def _precompute(self) -> tuple[Any, Bool[Array, " K"]]:
        """A `cache` for all chunks, such as a factorization, and which components are singular."""
        return None, jnp.zeros(self.weights.shape, bool)

    def _statistics(self, cache: Any, h: Float[Array, "K c"], x: Array) -> Statistics:
        """The statistics of a chunk under the responsibilities h; by default, full covariances."""
        return stats.full_statistics(h, x)

    def _outer(self, cache: Any, a: Array, b: Array) -> Array:
        """The part of the outer product a b' that `_statistics` keeps of a covariance."""
        return stats.outer(a, b)

    def _shifted(self, offset: Float[Array, "P D"]) -> Self:
        """The mixture of the samples plus an offset."""
        shift = lambda means: means + offset.reshape(self.sample_shape)  # noqa: E731
        return eqx.tree_at(lambda model: model.means, self, replace_fn=shift)

    # What all structures share

    def _e_step(self, cache: Any, samples: Samples, ridge: Ridge) -> Expectation:
        """The E-step. `quadratic.FusedMixture` overrides it with a faster form."""

        def measure(chunk: Chunk) -> Expectation:
            h, log_density = stats.normalize(self._logits(cache, chunk.x))
            statistics = self._statistics(cache, h * chunk.weights, chunk.x)
            return Expectation(log_density @ chunk.weights, statistics)

        width = 2 * len(self.weights) * samples.centre.size
        return reduce_chunks(measure, samples, width, functools.partial(self._combine, cache))

    def _m_step(self, statistics: Statistics, ridge: Ridge) -> Self:
        """The M-step. A component that has lost all its samples keeps its parameters."""
        pairs = zip(self._maximize(statistics, ridge), jax.tree.leaves(self)[1:], strict=True)
        arrays = [stats.unless_empty(statistics.mass, a.reshape(b.shape), b) for a, b in pairs]
        return type(self)(stats.mixing_weights(statistics.mass), *arrays)

    def _refit(self, partition: Partition, samples: Samples, ridge: Ridge) -> Self:
        """An M-step with a partition in place of the responsibilities, and with no `cache`."""
        statistics = reduce_chunks(
            lambda chunk: self._statistics(None, partition(chunk), chunk.x),
            samples,
            2 * partition.K * samples.centre.size,
            functools.partial(stats.merge, outer=functools.partial(self._outer, None)),
        )
        return self._m_step(statistics, ridge)

    def _logits(self, cache: Any, x: Float[Array, "P D c"]) -> Float[Array, "K c"]:
        """The logarithm of the numerator of (49), (57) and (76)."""
        return stats.log_weights(self.weights)[:, None] + self._log_densities(cache, x)

    def _combine(self, cache: Any, a: Expectation, b: Expectation) -> Expectation:
        """The E-step on two sets of samples together."""
        statistics = stats.merge(a.statistics, b.statistics, functools.partial(self._outer, cache))
        return Expectation(a.log_likelihood + b.log_likelihood, statistics, b.invalid)

    def _checked(self, definite: bool = True) -> tuple[Self, Status]:
        """The mixture with harmless values in place of any invalid array, and the first fault."""
        names = [field.name for field in dataclasses.fields(self)]
        arrays, status = together(*(check_array(getattr(self, n), n, definite) for n in names))
        return type(self)(*arrays), status

    def _vmap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of one mixture, mapped over the leading axes of this stack, if it is one."""
        for _ in self.weights.shape[:-1]:
            function = jax.vmap(function)
        return function
