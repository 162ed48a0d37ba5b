"""From a mixture over [phase, local rows] to a mean path in the world."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core import quaternions
from jaxkf.core.gaussian import Gaussian
from jaxkf.core.linalg import Matrix, diagonal, eye, mm, whiten
from jaxkf.mixture.frames import Checked, Frames, product_in_lanes
from jaxkf.mixture.gmm import GMM, gmr
from jaxkf.motion import orientation
from jaxkf.motion.layout import Layout, Pose

# The least variance, as a share of the demonstrations' extent squared, or in radians squared.
FLOOR = 1e-8


class Blend(NamedTuple):
    """A mean path, and each frame's share in it."""

    mean: Float[Array, "S columns"]
    relevance: Float[Array, "S P"]


def in_each_frame(model: Any, phase: Float[Array, " S"]) -> Gaussian:
    """GMR with no product: the mean is (S, P, columns)."""

    def regress(means: Array, covs: Array) -> Gaussian:
        return gmr(GMM(model.weights, means, covs), phase[:, None])

    return jax.vmap(regress, in_axes=1, out_axes=1)(*model._in_full())


def remoteness(model: Any, local: Gaussian, d: int) -> Float[Array, "S P"]:
    """The mean square distance from each frame, for one axis, beyond the path's closest approach.

    A tool can keep a fixed way off from an object, and be no less bound to it for that.
    """
    used = model.weights[:, None] > 0
    closest = (model.means[..., 1 : 1 + d] ** 2).mean(-1).min(0, where=used, initial=jnp.inf)
    beyond = jnp.maximum((local.mean[..., :d] ** 2).mean(-1) - closest, 0)
    return beyond + local.cov[..., :d, :d].diagonal(axis1=-2, axis2=-1).mean(-1)


def _lanes(a: Array) -> Array:
    return jnp.moveaxis(a, 0, -1)


def _trust(cov: Array, shrinkage: Array, doubt: Float[Array, "S P"]) -> Matrix:
    """W, with W' W the precision of a frame's Gaussian once it is made rounder and wider."""
    C = _lanes(cov)
    size = diagonal(C).mean(-3, keepdims=True)
    added = shrinkage * size + _lanes(doubt)[:, None, None] + FLOOR
    return whiten((1 - shrinkage) * C + added * eye(C.shape[-2], C))[0]


def _product(frames: Checked, b: Matrix, means: Matrix, W: Matrix) -> tuple[Array, Array]:
    """The mean (S, d), and each frame's share of the precision (S, P)."""
    mean, cov = product_in_lanes(frames.A, frames.inverse, b, means[None], W[None])
    M = mm(W, frames.inverse)
    shares = (mm(M, cov) * M).sum((1, 2))
    return mean[0, :, 0].T, (shares / shares.sum(0)).T


def blend(
    local: Gaussian,
    squares: Float[Array, "S P"],
    frames: Frames,
    found: Checked,
    scale: Array,
    shrinkage: Array,
    slack: Array,
    layout: Layout,
) -> Blend:
    """The product of the frames' Gaussians at each step. `found` is `checked(frames)`."""
    d = frames.b.shape[-1]
    position = local.mean[..., :d]
    W = _trust(local.cov[..., :d, :d], shrinkage, slack**2 * squares)
    mean, relevance = _product(found, found.b, _lanes(position * scale[:d])[:, :, None], W)
    if not isinstance(layout, Pose):
        return Blend(mean, relevance)
    columns = 3 + quaternions.scalar_last(np.arange(4), layout.order)
    turns = orientation.on_the_group(
        Gaussian(local.mean[..., columns], local.cov[..., columns[:, None], columns])
    )
    # The doubt grows with the distance as it does for positions, in proportion to the variances.
    variances = turns.cov.diagonal(axis1=-2, axis2=-1).mean(-1)
    ratio = variances.mean() / (local.cov[..., :3, :3].diagonal(axis1=-2, axis2=-1).mean() + FLOOR)
    doubt = slack**2 * squares * jnp.minimum(ratio, 1 / FLOOR)
    weights = 1 / (variances + doubt + FLOOR)
    proposed = quaternions.multiply(orientation.frame_quaternions(frames.A), turns.mean)
    base, vectors = orientation.common_tangent(proposed, weights / weights.sum(1, keepdims=True))
    seen = mm(found.inverse, _lanes(vectors)[:, :, None])
    step, _ = _product(found, jnp.zeros_like(found.b), seen, _trust(turns.cov, shrinkage, doubt))
    q = orientation.canonical(quaternions.multiply(quaternions.exp(step), base))
    return Blend(layout.join(mean, q, local.mean[..., 7:].mean(1) * scale[7:]), relevance)


def textbook_mean(model: Any, frames: Frames, scale: Array, phase: Array) -> Array:
    """The product for each component first, and then GMR."""
    origin = frames.b[..., :1, :]
    scaled = Frames(frames.A, (frames.b - origin) / scale)
    return gmr(model.adapt(scaled.with_time()), phase[:, None]).mean * scale + origin[..., 0, :]
