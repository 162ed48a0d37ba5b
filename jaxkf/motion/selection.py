"""Cross-validation of a skill's settings: fit every candidate, and choose on held-out errors."""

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
from jaxkf.core.transforms import map_first
from jaxkf.mixture.base import fit_partition
from jaxkf.mixture.em import em
from jaxkf.mixture.gmm import TPGMM
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Dataset
from jaxkf.mixture.scaling import Scaling, summarize
from jaxkf.motion import spread
from jaxkf.motion.blend import mean_path
from jaxkf.motion.demonstrations import Grid
from jaxkf.motion.layout import Layout, Pose
from jaxkf.motion.skill import Skill

_MAX_FOLDS = 10
_CONFIDENCE = 0.9


class FitMethod(NamedTuple):
    """The static choices of how a skill's mixture is fitted and read."""

    cls: Any
    """The class that EM fits, or None to divide the samples by phase alone."""
    n_factors: int
    max_components: int
    """The largest K among the candidates. The others are padded to it, to share one program."""
    textbook: bool
    """Whether the product over frames comes before GMR."""


@compiled
def choose(
    grid: Grid, fit_settings: Array, blend_settings: Array, layout: Layout, *, method: FitMethod
) -> tuple[Skill, Array, Status]:
    """Try each row [K, reg] of `fit_settings` with each row [shrinkage, slack] of the other.

    The result is the best skill, fitted to all the demonstrations, then its K, and its status. The
    skill has a duration of 1, and its mixture and its held-out errors are still padded.
    """
    # An error has three columns for a rotation, where a row has four.
    units = jnp.delete(grid.scale, 3) if isinstance(layout, Pose) else grid.scale
    models, statuses = _fit_folds(grid, fit_settings, method)
    if len(grid.rows) == 1:
        i, j, scores = 0, 0, None
        cov = spread.from_one(grid.local[0, ..., : grid.frames.b.shape[-1]], units)
    else:
        held_out = functools.partial(_held_out, grid, layout, method)
        i, j, scores = _best_candidate(held_out, models, blend_settings, units, layout, grid.real)
        errors, relevance = held_out(_pick(models, i), blend_settings[j, None], lambda *both: both)
        cov = spread.from_errors(errors[:, 0], grid, relevance[:, 0], units, layout)
    (K, reg), (shrinkage, slack), model = fit_settings[i], blend_settings[j], _pick(models, i, 0)
    reg = None if method.cls is None else reg
    skill = Skill(model, grid.scale, shrinkage, slack, reg, cov, jnp.ones(()), scores, layout)
    return skill, K, first_failure(_pick(statuses, i))


def _best_candidate(
    held_out: Any, models: Any, settings: Any, units: Any, layout: Layout, real: Array
) -> Any:
    """The rows of the best fit and blend settings, and their RMS errors (demos, blocks)."""
    labels = layout._blocks(len(units))
    in_block = labels[:, None] == np.unique(labels)

    def rms(errors: Float[Array, "G n"], _: Array) -> Float[Array, " blocks"]:
        return jnp.sqrt((errors**2).mean(-2) @ in_block)

    scores = lax.map(lambda folds: held_out(folds, settings, rms), models)
    # Position, orientation and each extra channel count in proportion to their own extents.
    totals = (scores / units[in_block.argmax(0)]).sum(-1).mT
    i, j = jnp.divmod(best_by_paired_t_test(lax.collapse(totals, 0, 2), real), len(settings))
    return i, j, scores[i, :, j]


def _pick(tree: Any, *index: Any) -> Any:
    return jax.tree.map(lambda a: a[index], tree)


def _fit_folds(grid: Grid, settings: Array, method: FitMethod) -> tuple[Any, Status]:
    """The mixtures and their statuses, on axes (settings, folds). Fold 0 leaves out none."""
    left_out = 1 + np.arange(len(grid.rows)) % _MAX_FOLDS
    used = (left_out != np.arange(left_out.max() + 1)[:, None]) & grid.real
    folds = jnp.where(grid.n_real > 1, 1 + jnp.minimum(grid.n_real, _MAX_FOLDS), 1).astype(int)

    def fit_folds(row: Array) -> tuple[Any, Status]:
        return map_first(lambda used: _fit(grid.local, used, row, method), used, folds)

    return lax.map(fit_folds, settings)


def _fit(local: Array, used: Array, settings: Array, method: FitMethod) -> tuple[Any, Status]:
    """The mixture over [phase, local rows] of the demonstrations that are marked as used."""
    (n, G, P, _), (K, reg), rows = local.shape, settings, method.max_components
    phase = jnp.tile(jnp.linspace(0, 1, G), n)
    X = jnp.concatenate([phase[:, None, None].repeat(P, 1), lax.collapse(local, 0, 2)], -1)
    data = Dataset(X, used.repeat(G).astype(X.dtype), None, phase)
    partition = Partition(rows, lambda chunk: spread.kernels(chunk.phase, K, rows))
    scaling, status = Scaling.of(*summarize(data), isotropic=True)
    model = fit_partition(method.cls or TPGMM, partition, data, scaling, method.n_factors)
    if method.cls is None:
        return model, status
    result = em(model, X, sample_weights=data.sample_weights, reg=reg, max_iter=200, tol=1e-4)
    return result.model, result.status


def _held_out(
    grid: Grid, layout: Layout, method: FitMethod, folds: Any, settings: Array, measure: Any
) -> Any:
    """Predict each demonstration by the fold that left it out, with each row of blend settings.

    The result is `measure(errors, relevance)` of each prediction, on axes (demos, settings).
    """
    n, G = grid.rows.shape[:2]
    phase = jnp.linspace(0, 1, G)

    def predict(demo: Any) -> Any:
        fold, rows, frames = demo
        path = mean_path(_pick(folds, fold), frames, grid.scale, phase, layout, method.textbook)

        def with_settings(row: Array) -> Any:
            mean, relevance = path(*row)
            return measure(layout.difference(rows, mean), relevance)

        return lax.map(with_settings, settings)

    demos = 1 + np.arange(n) % _MAX_FOLDS, grid.rows, grid.frames
    return map_first(predict, demos, grid.n_real.astype(int))


def best_by_paired_t_test(errors: Float[Array, "candidates demos"], real: Array) -> Array:
    """The candidate whose gain over the first has the highest lower confidence bound."""
    errors = jnp.where(jnp.isnan(errors), jnp.finfo(errors.dtype).max ** 0.25, errors)
    gains, n = errors[0] - errors, real.sum()
    quantile = jnp.asarray(scipy.special.stdtrit(np.arange(len(real)), _CONFIDENCE))[n - 1]
    bounds = gains.mean(1, where=real) - quantile * gains.std(1, ddof=1, where=real) / n**0.5
    # Of candidates that differ only by rounding, the earliest wins.
    return jnp.argmax(bounds >= bounds.max() - 1e-6 * errors[0].mean(where=real))
