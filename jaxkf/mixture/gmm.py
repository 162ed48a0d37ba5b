"""The Gaussian mixture, its task-parameterized form, and regression on them."""

import abc
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core import checks, tuning
from jaxkf.core.fast_primal import sequential_vmap
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, first_failure, nan_unless, raise_failure
from jaxkf.data.arrays import as_array, optional_array
from jaxkf.mixture.base import Mixture, over_stack
from jaxkf.mixture.frames import Frames, checked, product
from jaxkf.mixture.full import Factored, FullMixture, as_diagonal
from jaxkf.mixture.mode import highest_peak
from jaxkf.mixture.regression import as_columns, components, regress, single_gaussian
from jaxkf.mixture.shapes import check_single

_regress = compiled(regress)


class GMM(FullMixture):
    """A Gaussian mixture: `weights` (K,), `means` (K, D) and `covs` (K, D, D).

    `condition`, and `adapt` to moving frames, give a stack of mixtures on leading axes.
    """

    _axes = ("D",)

    def condition(self, t: Any, inputs: Any = (0,), *, throw: bool = True) -> "GMM":
        """The mixture of the other columns given each query (70). The arguments are `gmr`'s."""
        t, columns = as_array(t, "t"), as_columns(inputs, "inputs")
        arrays, status = _regress(self, t, inputs=columns, summary=components)
        raise_failure(status, throw)
        return GMM(*arrays)

    def marginal(self, columns: Any) -> "GMM":
        """The mixture of some of the columns, in the order given."""
        kept, D = np.array(as_columns(columns, "columns")), self.means.shape[-1]
        if not (-D <= kept.min() <= kept.max() < D and len(set(kept % D)) == len(kept)):
            raise ValueError(f"columns must be distinct, from 0 to {D - 1}; got {columns!r}.")
        return GMM(self.weights, self.means[..., kept], self.covs[..., kept[:, None], kept])

    def transform(self, matrix: Any, offset: Any = None, *, throw: bool = True) -> "GMM":
        """The mixture of `matrix @ x + offset`, for a matrix (M, D) and an offset (M,)."""
        gmm, status = _transform(self, as_array(matrix, "matrix"), optional_array(offset, "offset"))
        raise_failure(status, throw)
        return gmm

    def mode(self, *, throw: bool = True) -> Float[Array, "*stack D"]:
        """The highest peak of the density that is reached from a mean or a crossing of two.

        >>> import jaxkf as kf
        >>> kf.GMM([0.4, 0.6], [[-1.0], [1.0]], [[[0.01]], [[0.01]]]).mode()
        array([1.])
        """
        peak, status = _mode(self)
        raise_failure(status, throw)
        return peak

    @staticmethod
    def from_sklearn(fitted: Any) -> "GMM":
        """The mixture that a fitted scikit-learn `GaussianMixture` holds, of any type."""
        if not hasattr(fitted, "covariances_"):
            raise ValueError(f"Expected a GaussianMixture that has been fitted; got {fitted!r}.")
        (K, D), covs = fitted.means_.shape, fitted.covariances_
        if fitted.covariance_type in ("diag", "spherical"):
            covs = as_diagonal(np.broadcast_to(covs.reshape(K, -1), (K, D)))
        arrays = fitted.weights_, fitted.means_, np.broadcast_to(covs, (K, D, D))
        return GMM(*(np.array(array, fitted.means_.dtype) for array in arrays))

    def to_sklearn(self) -> Any:
        """A scikit-learn `GaussianMixture` that is ready to score, and whose `fit` starts here."""
        from sklearn.mixture import GaussianMixture

        check_single(self, "to_sklearn")
        (*arrays, W), status = _with_roots(self)
        raise_failure(status)
        weights, means, covs, W = (np.array(array, float) for array in (*arrays, W))
        weights /= weights.sum()
        peer: Any = GaussianMixture(
            len(weights), weights_init=weights, means_init=means, precisions_init=W.mT @ W
        )
        peer.weights_, peer.means_, peer.covariances_ = weights, means, covs
        peer.precisions_, peer.precisions_cholesky_ = W.mT @ W, W.mT
        peer.n_features_in_ = means.shape[1]
        return peer


@compiled
def _with_roots(gmm: GMM) -> tuple[tuple[Array, ...], Status]:
    gmm, status = gmm._checked()
    return (gmm.weights, gmm.means, gmm.covs, Factored.of(gmm.covs).W), status


@compiled
def _transform(gmm: GMM, matrix: Array, offset: Array | None) -> tuple[GMM, Status]:
    if matrix.ndim != 2 or matrix.shape[1] != gmm.means.shape[-1]:
        raise ValueError(f"matrix must have shape (M, {gmm.means.shape[-1]}); got {matrix.shape}.")
    offset = jnp.zeros(len(matrix), matrix.dtype) if offset is None else offset
    if offset.shape != matrix.shape[:1]:
        raise ValueError(f"offset must have shape {matrix.shape[:1]}; got {offset.shape}.")
    gmm, status = gmm._checked(definite=False)
    matrix, matrix_status = checks.finite(matrix, "matrix")
    offset, offset_status = checks.finite(offset, "offset")
    status, covs = first_failure(status, matrix_status, offset_status), matrix @ gmm.covs @ matrix.T
    gmm = GMM(gmm.weights, gmm.means @ matrix.T + offset, (covs + covs.mT) / 2)
    return nan_unless(status.ok, gmm), status


@compiled
def _mode(gmm: GMM) -> tuple[Array, Status]:
    def single(gmm: GMM) -> tuple[Array, Status]:
        gmm, status = gmm._checked()
        return nan_unless(status.ok, highest_peak(gmm.weights, gmm.means, gmm.covs)), status

    return over_stack(single, gmm)


class Framed(Mixture):
    """A mixture whose components are seen from P frames."""

    _axes = ("P", "D")

    @abc.abstractmethod
    def _in_full(self) -> tuple[Float[Array, "K P D"], Float[Array, "K P D D"]]:
        """The means and covariances."""

    def adapt(self, frames: Frames, *, throw: bool = True) -> GMM:
        """The mixture in a new situation: each component is the product of its frames' Gaussians.

        Moving frames give a stack of T mixtures, which `gmr` matches row for row with T queries.
        """
        if not isinstance(frames, Frames):
            raise ValueError(f"frames must be a kf.Frames; got {type(frames)}.")
        gmm, status = _adapt(self, frames)
        raise_failure(status, throw)
        return gmm


class TPGMM(FullMixture, Framed):
    """A mixture seen from P frames: `weights` (K,), `means` (K, P, D) and `covs` (K, P, D, D)."""

    def _in_full(self) -> tuple[Array, Array]:
        return self.means, self.covs


@compiled
def _adapt(model: Framed, frames: Frames) -> tuple[GMM, Status]:
    check_single(model, "adapt")
    (P, D), given = model.sample_shape, frames.b.shape[-2:]
    if given != (P, D):
        raise ValueError(
            f"frames must hold {P} frames of {D} dimensions; got {given[0]} of {given[1]}."
            + " If the first column is time, use frames.with_time()." * (given == (P, D - 1))
        )
    model, status = model._checked()
    means, covs = model._in_full()
    members = tuning.rows_per_chunk(covs.size, covs)
    (means, covs), frames_status = _place(frames, means, Factored.of(covs).W, batch_size=members)
    gmm = GMM(jnp.broadcast_to(model.weights, means.shape[:-1]), means, covs)
    status = first_failure(status, frames_status)
    return nan_unless(status.ok, gmm), status


@sequential_vmap
def _place(frames: Frames, means: Array, W: Array) -> tuple[tuple[Array, Array], Status]:
    found = checked(frames)
    return product(found, means, W), found.status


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
            f"gmm must be a GMM; got {type(gmm).__name__}. A mixture with frames or features "
            "becomes one through its adapt method."
        )
    queries: Array = as_array(t, "t")
    found, status = _regress(
        gmm, queries, inputs=as_columns(inputs, "inputs"), summary=single_gaussian
    )
    raise_failure(status, throw)
    return found
