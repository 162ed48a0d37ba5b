"""Fitting a skill's candidates side by side, and choosing among them on held-out demonstrations."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.precision import compiled
from jaxkf.core.status import Status, first_failure
from jaxkf.mixture.base import fit_shares
from jaxkf.mixture.em import em
from jaxkf.mixture.frames import Frames, checked
from jaxkf.mixture.gmm import TPGMM
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Data
from jaxkf.mixture.survey import Survey, tally
from jaxkf.motion import spread
from jaxkf.motion.blend import Blend, blend, in_each_frame, remoteness, textbook_mean
from jaxkf.motion.demonstrations import Grid
from jaxkf.motion.layout import Layout, Pose

_MOST_FOLDS = 10
_CONFIDENCE = 0.9


class Method(NamedTuple):
    """How a skill is fitted and read."""

    cls: Any
    """The class that EM fits, or None to divide the samples by phase alone."""
    n_factors: int
    most: int
    """The largest K among the candidates. The others are padded to it, and share its program."""


class Chosen(NamedTuple):
    """The best candidate, fitted to all the demonstrations."""

    model: Any
    fitting: Float[Array, " 2"]
    blending: Float[Array, " 2"]
    spread: Array
    errors: Float[Array, "demos blocks"] | None
    status: Status


def _fit(local: Array, used: Array, fitting: Array, method: Method) -> tuple[Any, Status]:
    """The mixture over [phase, local rows] of the demonstrations that are used."""
    (n, G, P, _), (K, reg) = local.shape, fitting
    phase = jnp.tile(jnp.linspace(0, 1, G), n)
    X = jnp.concatenate([phase[:, None, None].repeat(P, 1), lax.collapse(local, 0, 2)], -1)
    data = Data(X, used.repeat(G).astype(X.dtype), None, phase)
    divide = Partition(method.most, lambda chunk: spread.kernels(chunk.phase, K, method.most))
    survey, status = Survey.of(*tally(data), isotropic=True)
    model = fit_shares(method.cls or TPGMM, divide, data, survey, method.n_factors)
    if method.cls is None:
        return model, status
    result = em(model, X, sample_weights=data.sample_weights, reg=reg, max_iter=200, tol=1e-4)
    return result.model, result.status


def mean_path(
    model: Any, frames: Frames, scale: Array, phase: Array, layout: Layout, textbook: bool
) -> Any:
    """The path in a situation, as a function of the shrinkage and the slack."""
    local, found = in_each_frame(model, phase), checked(frames)
    squares = remoteness(model, local, frames.b.shape[-1])

    def path(shrinkage: Array, slack: Array) -> Blend:
        blended = blend(local, squares, frames, found, scale, shrinkage, slack, layout)
        if textbook:
            return blended._replace(mean=textbook_mean(model, frames, scale, phase))
        return blended

    return path


def is_textbook(cls: Any, layout: Layout) -> bool:
    """Whether the product comes before GMR. On the rotation group it cannot."""
    return cls is not None and not isinstance(layout, Pose)


def _safest(errors: Float[Array, "candidates demos"]) -> Array:
    """The candidate with the largest assured gain over the first, by a paired t-test."""
    errors = jnp.where(jnp.isnan(errors), jnp.finfo(errors.dtype).max ** 0.25, errors)
    gains, n = errors[0] - errors, errors.shape[1]
    assured = (
        gains.mean(1) - scipy.special.stdtrit(n - 1, _CONFIDENCE) * gains.std(1, ddof=1) / n**0.5
    )
    # Rounding must not decide between candidates that are as good as each other.
    return jnp.argmax(assured >= assured.max() - 1e-6 * errors[0].mean())


@compiled
def choose(
    grid: Grid, fittings: Array, blendings: Array, layout: Layout, *, method: Method
) -> Chosen:
    """Try each row [K, reg] of `fittings` with each row [shrinkage, slack] of `blendings`."""
    n, G = grid.rows.shape[:2]
    d, phase = grid.frames.b.shape[-1], jnp.linspace(0, 1, G)
    pose = isinstance(layout, Pose)
    units = jnp.delete(grid.scale, 3) if pose else grid.scale
    folds = np.arange(n) % _MOST_FOLDS
    # The last fold leaves nothing out.
    used = folds != np.arange(folds.max() + 2)[:, None]

    def fits(fitting: Array) -> Any:
        return lax.map(lambda used: _fit(grid.local, used, fitting, method), used[int(n == 1) :])

    models, statuses = lax.map(fits, fittings)
    pick = lambda tree, *at: jax.tree.map(lambda a: a[at], tree)  # noqa: E731
    if n == 1:
        found = spread.from_one(grid.local[0, ..., :d], units)
        return Chosen(
            pick(models, 0, 0), fittings[0], blendings[0], found, None, pick(statuses, 0, 0)
        )

    def held_out(demo: Any, fitting: Array, blendings: Array, summary: Any) -> Any:
        fold, rows, frames = demo
        model, textbook = pick(models, fitting, fold), is_textbook(method.cls, layout)
        path = mean_path(model, frames, grid.scale, phase, layout, textbook)

        def miss(blending: Array) -> Any:
            mean, relevance = path(*blending)
            return summary(layout.difference(rows, mean), relevance)

        return lax.map(miss, blendings)

    labels = layout.blocks(len(units))
    members = labels[:, None] == np.unique(labels)

    def rms(error: Array, *_: Array) -> Array:
        return jnp.sqrt((error**2).mean(-2) @ members)

    demos = folds, grid.rows, grid.frames
    score = functools.partial(held_out, blendings=blendings, summary=rms)
    scores = lax.map(
        lambda i: lax.map(lambda demo: score(demo, i), demos), jnp.arange(len(fittings))
    )
    # Position, orientation and each extra channel count by their own extents.
    sizes = units[members.argmax(0)]
    best = _safest((scores / sizes).sum(-1).mT.reshape(-1, n))
    i, j = jnp.divmod(best, len(blendings))
    errors, relevance = lax.map(
        lambda demo: held_out(demo, i, blendings[j, None], lambda *a: a), demos
    )
    found = spread.from_errors(errors[:, 0], grid.frames.A, relevance[:, 0], units, layout)
    status = first_failure(*(pick(statuses, i, fold) for fold in range(len(used))))
    return Chosen(pick(models, i, -1), fittings[i], blendings[j], found, scores[i, :, j], status)
