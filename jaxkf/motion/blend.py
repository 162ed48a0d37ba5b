"""From a mixture over [phase, local rows] to a mean path in the world."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core import quaternions
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.linalg import Matrix, diagonal, eye, mm, whiten
from jaxkf.mixture.frames import CheckedFrames, Frames, check_frames, product_in_lanes
from jaxkf.mixture.full import variances_of
from jaxkf.mixture.gmm import GMM, gmr
from jaxkf.motion import orientation
from jaxkf.motion.layout import Layout, Pose

# The least variance, as a share of the demonstrations' extent squared, or in radians squared.
VARIANCE_FLOOR = 1e-8


def mean_path(
    model: Any, frames: Frames, scale: Array, phase: Array, layout: Layout, textbook: bool
) -> Callable[[Array, Array], tuple[Array, Array]]:
    """The path in a situation, as a function of the shrinkage and the slack.

    That function gives the mean (S, columns) and each frame's relevance (S, P). The mean is the
    product of the frames' Gaussians at each step, or with `textbook` the GMR of the product.
    """
    d = frames.b.shape[-1]
    local, checked = _regress_in_each_frame(model, phase), check_frames(frames)
    distances = _squared_distances(model, local, d)

    def path(shrinkage: Array, slack: Array) -> tuple[Array, Array]:
        extra_variance = slack**2 * distances
        whitening = _regularized_whitening(local.cov[..., :d, :d], shrinkage, extra_variance)
        positions = _lanes(local.mean[..., :d] * scale[:d])[:, :, None]
        mean, relevance = _product(checked, positions, whitening)
        if isinstance(layout, Pose):
            q = _blend_orientations(local, frames, checked, shrinkage, extra_variance, layout)
            mean = layout.join(mean, q, local.mean[..., 7:].mean(1) * scale[7:])
        return _textbook_mean(model, frames, scale, phase) if textbook else mean, relevance

    return path


def _regress_in_each_frame(model: Any, phase: Float[Array, " S"]) -> Gaussian:
    """GMR on the phase in each frame by itself. The mean is (S, P, columns)."""

    def regress(means: Array, covs: Array) -> Gaussian:
        return gmr(GMM(model.weights, means, covs), phase[:, None])

    return jax.vmap(regress, in_axes=1, out_axes=1)(model.means, model.covs)


def _squared_distances(model: Any, local: Gaussian, d: int) -> Float[Array, "S P"]:
    """The path's mean square distance from each frame, per axis, less that of its closest approach.

    The closest approach is taken off because a tool can work at a fixed offset from an object.
    """
    used = model.weights[:, None] > 0
    closest = (model.means[..., 1 : 1 + d] ** 2).mean(-1).min(0, where=used, initial=jnp.inf)
    beyond = jnp.maximum((local.mean[..., :d] ** 2).mean(-1) - closest, 0)
    return beyond + variances_of(local.cov[..., :d, :d]).mean(-1)


def _lanes(a: Array) -> Array:
    return jnp.moveaxis(a, 0, -1)


def _regularized_whitening(cov: Array, shrinkage: Array, extra_variance: Array) -> Matrix:
    """The whitening of covariances (S, P, d, d), once shrunk towards isotropic and widened."""
    cov = _lanes(cov)
    mean_variance = diagonal(cov).mean(-3, keepdims=True)
    added = shrinkage * mean_variance + _lanes(extra_variance)[:, None, None] + VARIANCE_FLOOR
    return whiten((1 - shrinkage) * cov + added * eye(cov.shape[-2], cov))[0]


def _product(frames: CheckedFrames, means: Matrix, whitening: Matrix) -> tuple[Array, Array]:
    """The mean (S, d) of the frames' product, and each frame's share (S, P) of its precision."""
    mean, cov = product_in_lanes(frames.A, frames.inverse, frames.b, means[None], whitening[None])
    in_world = mm(whitening, frames.inverse)
    shares = (mm(in_world, cov) * in_world).sum((1, 2))
    return mean[0, :, 0].T, (shares / shares.sum(0)).T


def _blend_orientations(
    local: Gaussian,
    frames: Frames,
    checked: CheckedFrames,
    shrinkage: Array,
    extra_variance: Float[Array, "S P"],
    layout: Pose,
) -> Float[Array, "S 4"]:
    """The product of the frames' orientations, taken on rotation vectors about a common base."""
    columns = 3 + quaternions.scalar_last(np.arange(4), layout.order)
    mean, cov = local.mean[..., columns], local.cov[..., columns[:, None], columns]
    own, cov = orientation.as_rotation(mean, cov)
    # The positions' extra variance is converted to radians by the ratio of the mean variances.
    variances = variances_of(cov).mean(-1)
    ratio = variances.mean() / (variances_of(local.cov[..., :3, :3]).mean() + VARIANCE_FLOOR)
    extra_variance *= jnp.minimum(ratio, 1 / VARIANCE_FLOOR)
    weights = 1 / (variances + extra_variance + VARIANCE_FLOOR)
    proposed = quaternions.multiply(orientation.frame_quaternions(frames.A), own)
    base, vectors = orientation.common_tangent(proposed, weights / weights.sum(1, keepdims=True))
    # A frame turns a rotation vector, but does not shift it.
    unshifted = checked._replace(b=jnp.zeros_like(checked.b))
    means = mm(checked.inverse, _lanes(vectors)[:, :, None])
    step, _ = _product(unshifted, means, _regularized_whitening(cov, shrinkage, extra_variance))
    return orientation.with_canonical_signs(quaternions.multiply(quaternions.exp(step), base))


def _textbook_mean(model: Any, frames: Frames, scale: Array, phase: Array) -> Array:
    """The textbook's path: the product over frames for each component first, and then GMR."""
    origin = frames.b[..., :1, :]
    scaled = Frames(frames.A, (frames.b - origin) / scale)
    return gmr(model.adapt(scaled.with_time()), phase[:, None]).mean * scale + origin[..., 0, :]
