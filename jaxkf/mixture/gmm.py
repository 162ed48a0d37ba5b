"""The Gaussian mixture, its task-parameterized form, and regression on them."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxkf.core.arrays import as_array
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure
from jaxkf.mixture.base import check_single
from jaxkf.mixture.frames import Frames, checked, product
from jaxkf.mixture.full import Factored, FullMixture
from jaxkf.mixture.regression import as_columns, components, regress, single_gaussian

_regress = compiled(regress)


class GMM(FullMixture):
    """A Gaussian mixture: `weights` (K,), `means` (K, D) and `covs` (K, D, D).

    `condition`, and `adapt` to moving frames, give a stack of mixtures on leading axes.
    """

    _axes = ("D",)

    def condition(self, t: Any, inputs: Any = (0,), *, throw: bool = True) -> "GMM":
        """The mixture of the other columns given each query (70). The arguments are `gmr`'s."""
        t, columns = as_array(t, "t"), as_columns(inputs)
        arrays, status = _regress(self, t, inputs=columns, summary=components)
        raise_failure(status, throw)
        return GMM(*arrays)


class TPGMM(FullMixture):
    """A mixture seen from P frames: `weights` (K,), `means` (K, P, D) and `covs` (K, P, D, D)."""

    _axes = ("P", "D")

    def adapt(self, frames: Frames, *, throw: bool = True) -> GMM:
        """The mixture in a new situation: each component is the product of its frames' Gaussians.

        Moving frames give a stack of T mixtures, which `gmr` matches row for row with T queries.
        """
        if not isinstance(frames, Frames):
            raise ValueError(f"frames must be a kf.Frames; got {type(frames)}.")
        gmm, status = _adapt(self, frames)
        raise_failure(status, throw)
        return gmm


@compiled
def _adapt(model: TPGMM, frames: Frames) -> tuple[GMM, Status]:
    check_single(model, "adapt")
    (P, D), given = model.sample_shape, frames.b.shape[-2:]
    if given != (P, D):
        raise ValueError(
            f"frames must hold {P} frames of {D} dimensions; got {given[0]} of {given[1]}."
            + " If the first column is time, use frames.with_time()." * (given == (P, D - 1))
        )
    model, status = model._checked()
    found = checked(frames)
    means, covs = product(found, model.means, Factored.of(model.covs).W)
    gmm = GMM(jnp.broadcast_to(model.weights, means.shape[:-1]), means, covs)
    status = first_failure(status, found.status)
    return nan_unless(status.ok, gmm), status


def gmr(gmm: GMM, t: Any, inputs: Any = (0,), *, throw: bool = True) -> Gaussian:
    """Gaussian mixture regression: the mean (71) and covariance (75) of the other columns.

    Args:
        gmm: the mixture, or a stack of them with one for each query.
        t: the queries, (..., len(inputs)).
        inputs: the columns that `t` gives. The outputs are the others, in their order.
        throw: raise `NumericalError` on failure. Otherwise, and under any transformation, the
            queries that failed give NaN.

    >>> import jaxkf as kf
    >>> gmm = kf.GMM([1.0], [[0.0, 0.0]], [[[1.0, 0.5], [0.5, 1.0]]])
    >>> found = kf.gmr(gmm, [2.0])
    >>> found.mean, found.cov
    (array([1.]), array([[0.75]]))
    """
    if not isinstance(gmm, GMM):
        raise ValueError(
            f"gmm must be a GMM; got {type(gmm).__name__}. A mixture with frames becomes one "
            "through its adapt method."
        )
    queries: Array = as_array(t, "t")
    found, status = _regress(gmm, queries, inputs=as_columns(inputs), summary=single_gaussian)
    raise_failure(status, throw)
    return found
