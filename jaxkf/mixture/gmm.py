"""The Gaussian mixture, its task-parameterized form, and regression on them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core import checks, tuning
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, first_failure, nan_unless, together, value_or_raise
from jaxkf.data.arrays import as_array, optional_array
from jaxkf.mixture.base import Mixture, over_stack
from jaxkf.mixture.frames import Frames, check_frame_count, product
from jaxkf.mixture.full import Factored, FullMixture, as_diagonal
from jaxkf.mixture.mode import highest_peak
from jaxkf.mixture.regression import as_columns, components, regress, single_gaussian
from jaxkf.mixture.validation import check_single


class GMM(FullMixture):
    """A Gaussian mixture with full covariances.

    Leading axes on all three arrays make a stack of mixtures, such as `condition` gives for many
    queries, and `adapt` for moving frames.

    Args:
        weights: the probability of each component, (K,).
        means: (K, D).
        covs: (K, D, D).

    >>> import jaxkf as kf
    >>> gmm = kf.GMM([0.4, 0.6], [[-1.0], [1.0]], [[[0.01]], [[0.01]]])
    >>> gmm.responsibilities([0.0])
    array([0.4, 0.6])
    """

    def condition(self, t: Any, inputs: Any = (0,), *, throw: bool = True) -> "GMM":
        """Condition the mixture on the values of some of its columns (70).

        Args:
            t: the queries, (..., len(inputs)).
            inputs: the columns that `t` gives.
            throw: raise `NumericalError` on failure; otherwise the queries that failed give NaN.

        Returns:
            The mixture of the other columns; for many queries, a stack with one for each.
        """
        t, inputs = as_array(t, "t"), as_columns(inputs, "inputs")
        return GMM(*value_or_raise(regress(self, t, inputs=inputs, summarize=components), throw))

    def marginal(self, columns: Any) -> "GMM":
        """Keep some of the columns, and integrate the others out.

        Args:
            columns: the numbers of the columns to keep.

        Returns:
            The mixture of those columns, in the order given.
        """
        kept, D = np.array(as_columns(columns, "columns")), self.means.shape[-1]
        if not (-D <= kept.min() <= kept.max() < D and len(set(kept % D)) == len(kept)):
            raise ValueError(f"columns must be distinct, from 0 to {D - 1}; got {columns!r}.")
        return GMM(self.weights, self.means[..., kept], self.covs[..., kept[:, None], kept])

    def transform(self, matrix: Any, offset: Any = None, *, throw: bool = True) -> "GMM":
        """Apply an affine map to the mixture.

        Args:
            matrix: (M, D).
            offset: (M,); zero by default.
            throw: raise `NumericalError` on failure; otherwise the result is NaN.

        Returns:
            The mixture of `matrix @ x + offset`.
        """
        matrix, offset = as_array(matrix, "matrix"), optional_array(offset, "offset")
        return value_or_raise(_transform(self, matrix, offset), throw)

    def mode(self, *, throw: bool = True) -> Float[Array, "*stack D"]:
        """Find the likeliest point, by climbing from each mean and from where components cross.

        Args:
            throw: raise `NumericalError` on failure; otherwise the result is NaN.

        Returns:
            The highest peak that is reached, (D,); for a stack, one for each member.

        >>> import jaxkf as kf
        >>> kf.GMM([0.4, 0.6], [[-1.0], [1.0]], [[[0.01]], [[0.01]]]).mode()
        array([1.])
        """
        return value_or_raise(_mode(self), throw)

    @staticmethod
    def from_sklearn(fitted: Any) -> "GMM":
        """Convert a mixture from scikit-learn.

        Args:
            fitted: a fitted `GaussianMixture`, of any `covariance_type`.

        Returns:
            The same mixture, with its covariances in full.
        """
        if not hasattr(fitted, "covariances_"):
            raise ValueError(f"Expected a GaussianMixture that has been fitted; got {fitted!r}.")
        (K, D), covs = fitted.means_.shape, fitted.covariances_
        if fitted.covariance_type in ("diag", "spherical"):
            covs = as_diagonal(np.broadcast_to(covs.reshape(K, -1), (K, D)))
        arrays = fitted.weights_, fitted.means_, np.broadcast_to(covs, (K, D, D))
        return GMM(*(np.array(array, fitted.means_.dtype) for array in arrays))

    def to_sklearn(self) -> Any:
        """Convert the mixture for scikit-learn.

        Returns:
            A `GaussianMixture` that is ready to score, and whose `fit` starts from this mixture.
        """
        from sklearn.mixture import GaussianMixture

        check_single(self, "to_sklearn")
        arrays = value_or_raise(_with_whitening(self), throw=True)
        weights, means, covs, whitening = (np.array(array, float) for array in arrays)
        weights, precisions = weights / weights.sum(), whitening.mT @ whitening
        peer: Any = GaussianMixture(
            len(weights), weights_init=weights, means_init=means, precisions_init=precisions.copy()
        )
        peer.weights_, peer.means_, peer.covariances_ = weights, means, covs
        peer.precisions_, peer.precisions_cholesky_ = precisions, whitening.mT
        peer.n_features_in_ = means.shape[1]
        return peer


@compiled
def _with_whitening(gmm: GMM) -> tuple[tuple[Array, ...], Status]:
    gmm, status = gmm._checked()
    return (gmm.weights, gmm.means, gmm.covs, Factored.of(gmm.covs).whitening), status


@compiled
def _transform(gmm: GMM, matrix: Array, offset: Array | None) -> tuple[GMM, Status]:
    if matrix.ndim != 2 or matrix.shape[1] != gmm.means.shape[-1]:
        raise ValueError(f"matrix must have shape (M, {gmm.means.shape[-1]}); got {matrix.shape}.")
    offset = jnp.zeros(len(matrix), matrix.dtype) if offset is None else offset
    if offset.shape != matrix.shape[:1]:
        raise ValueError(f"offset must have shape {matrix.shape[:1]}; got {offset.shape}.")
    given = checks.finite(matrix, "matrix"), checks.finite(offset, "offset")
    (gmm, matrix, offset), status = together(gmm._checked(definite=False), *given)
    covs = matrix @ gmm.covs @ matrix.T
    gmm = GMM(gmm.weights, gmm.means @ matrix.T + offset, (covs + covs.mT) / 2)
    return nan_unless(status.ok, gmm), status


@compiled
def _mode(gmm: GMM) -> tuple[Array, Status]:
    def single(gmm: GMM) -> tuple[Array, Status]:
        gmm, status = gmm._checked()
        return nan_unless(status.ok, highest_peak(gmm.weights, gmm.means, gmm.covs)), status

    return over_stack(single, gmm)


class Framed(Mixture):
    """A mixture seen from P frames. A subclass has `means` (K, P, D) and `covs` (K, P, D, D)."""

    _sample_axes = ("P", "D")

    def adapt(self, frames: Frames, *, throw: bool = True) -> GMM:
        """Place the mixture in a situation: each component is the product of its frames' Gaussians.

        Args:
            frames: the P frames of the situation, fixed or moving over T steps.
            throw: raise `NumericalError` on failure; otherwise the result is NaN.

        Returns:
            A `GMM` in the world's coordinates. Moving frames give a stack of T mixtures, which
            `gmr` matches row for row with T queries.
        """
        if not isinstance(frames, Frames):
            raise ValueError(f"frames must be a kf.Frames; got {type(frames)}.")
        return value_or_raise(_adapt(self, frames), throw)


class TPGMM(FullMixture, Framed):
    """A task-parameterized Gaussian mixture: each component has a Gaussian in each of P frames.

    Args:
        weights: the probability of each component, (K,).
        means: (K, P, D), in each frame's own coordinates.
        covs: (K, P, D, D).

    >>> import jaxkf as kf
    >>> model = kf.TPGMM([1.0], means=[[[0.0], [0.0]]], covs=[[[[1.0]], [[1.0]]]])
    >>> model.adapt(kf.Frames(A=[[[1.0]], [[1.0]]], b=[[0.0], [4.0]])).means
    array([[2.]])
    """


@compiled
def _adapt(model: Any, frames: Frames) -> tuple[GMM, Status]:
    check_single(model, "adapt")
    P, D = model.sample_shape
    hint = " If the first column is time, use frames.with_time()."
    check_frame_count(frames, P, D, hint if frames.b.shape[-2:] == (P, D - 1) else "")
    model, status = model._checked()
    whitening = Factored.of(model.covs).whitening
    size = tuning.rows_per_chunk(whitening.size, whitening)
    (means, covs), frames_status = product(frames, model.means, whitening, batch_size=size)
    gmm = GMM(jnp.broadcast_to(model.weights, means.shape[:-1]), means, covs)
    status = first_failure(status, frames_status)
    return nan_unless(status.ok, gmm), status


def gmr(gmm: GMM, t: Any, inputs: Any = (0,), *, throw: bool = True) -> Gaussian:
    """Predict some columns of a mixture from the others, by Gaussian mixture regression.

    Args:
        gmm: the mixture, or a stack of them with one for each query.
        t: the queries, (..., len(inputs)).
        inputs: the columns that `t` gives. The outputs are the others, in their order.
        throw: raise `NumericalError` on failure. Otherwise, and under any transformation, the
            queries that failed give NaN.

    Returns:
        A `Gaussian` with the outputs' `mean` (71) and `cov` (75), on the leading axes of `t`.

    >>> import jaxkf as kf
    >>> gmm = kf.GMM([1.0], [[0.0, 0.0]], [[[1.0, 0.5], [0.5, 1.0]]])
    >>> prediction = kf.gmr(gmm, [2.0])
    >>> prediction.mean, prediction.cov
    (array([1.]), array([[0.75]]))
    """
    if not isinstance(gmm, GMM):
        raise ValueError(
            f"gmm must be a GMM; got {type(gmm).__name__}. A mixture with frames or features "
            "becomes one through its adapt method."
        )
    t, inputs = as_array(t, "t"), as_columns(inputs, "inputs")
    return value_or_raise(regress(gmm, t, inputs=inputs, summarize=single_gaussian), throw)
