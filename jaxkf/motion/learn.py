"""From demonstrations to a skill, with the settings chosen on held-out demonstrations."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkf.core import limits, tuning
from jaxkf.core.limits import check_count
from jaxkf.core.precision import transformed
from jaxkf.core.status import raise_failure
from jaxkf.data.arrays import non_negative
from jaxkf.data.labels import entry_names
from jaxkf.mixture.factors import TPMFA, TPMPPCA
from jaxkf.mixture.gmm import TPGMM
from jaxkf.motion.alignment import aligned_phases
from jaxkf.motion.demonstrations import on_grid, read_recordings
from jaxkf.motion.layout import Layout, Pose
from jaxkf.motion.selection import FitMethod, choose
from jaxkf.motion.skill import Skill

# The least number of phases at which the demonstrations are read.
_PHASES = 256
# The candidates for each setting. The first is kept unless the held-out errors favour another.
_BY_PHASE = {
    "n_components": (24, 8, 14, 40, 64),
    "reg": (0.0,),
    "shrinkage": (0.5, 0.1, 1.0),
    "slack": (0.5, 0.0, 0.03, 0.15, 1.5),
}
# These replace them with `model=`. A setting with one candidate has no effect there.
_BY_EM = {"n_components": (6, 3, 4, 9, 13), "reg": (0.1, 1e-6, 1e-3, 1e-2, 1.0)}
_TEXTBOOK = {"shrinkage": (0.0,), "slack": (0.0,)}


def learn(
    demos: Any,
    frames: Any,
    *,
    times: Any = None,
    layout: Pose | None = None,
    align: bool = False,
    model: Any = None,
    n_components: Any = None,
    shrinkage: Any = None,
    slack: Any = None,
    reg: Any = None,
    n_factors: int | None = None,
) -> Skill:
    """Learn a movement from a few demonstrations, and the frames of the objects in each.

    A setting that is not given is chosen by leaving out whole demonstrations. Each may also be
    one value, or a list of candidates with the preferred one first.

    Args:
        demos: a list or a dict of (T, d) arrays or tables, of any lengths. The columns of tables
            are matched by name.
        frames: a `Frames` for each demonstration, fixed or moving row for row with it.
        times: (T,) numbers or dates for each. By default they are a pandas table's index;
            without one, rows are evenly spaced and the duration is 1.
        layout: a `Pose`, where the rows hold a quaternion and other channels too.
        align: warp the demonstrations to a common pace first, for those that pause or rush.
        model: `TPGMM`, `TPMFA` or `TPMPPCA`, for the textbook's EM, product and GMR.
        n_components: the number K of components, which sets the detail along the path.
        shrinkage: from 0 to 1, how far each frame's covariance is made isotropic.
        slack: the standard deviation added in a frame, as a share of the distance from it.
        reg: as for `em`; only with `model`.
        n_factors: the number of factors, for `TPMFA` and `TPMPPCA`.

    Returns:
        A `Skill`, whose `reproduce` gives the path in a new situation.

    >>> import jaxkf as kf
    >>> demos, frames = kf.datasets.simulated_reaches(count=5)
    >>> skill = kf.learn(demos[:4], frames[:4])
    >>> skill.reproduce(frames[4], steps=100).mean.shape
    (100, 2)
    """
    if transformed():
        raise TypeError("learn cannot run under jit, vmap or grad. A skill's reproduce can.")
    if not isinstance(layout, Pose | None):
        raise ValueError(f"layout must be a kf.Pose; got {layout!r}.")
    # On the rotation group, the product over frames cannot come before GMR.
    textbook = model is not None and layout is None
    given = {"n_components": n_components, "reg": reg, "shrinkage": shrinkage, "slack": slack}
    K, reg, shrinkage, slack = _candidates(given, model, textbook)
    if (n_factors is None) == (model in (TPMFA, TPMPPCA)):
        raise ValueError("n_factors goes with model=kf.TPMFA or kf.TPMPPCA, which need it.")
    factors = 0 if n_factors is None else check_count(n_factors, "n_factors", most=limits.FACTORS)
    method, row_layout = FitMethod(model, factors, max(K), textbook), layout or Layout()

    G = max(_PHASES, 4 * max(K))
    recordings = [r.without_aliasing(G) for r in read_recordings(demos, frames, times, row_layout)]
    even = np.tile(np.linspace(0, 1, G), (len(recordings), 1))
    padded = tuning.shared_demonstrations(len(recordings), by_em=model is not None)
    phases = aligned_phases(recordings, G, row_layout, padded) if align else even
    grid = on_grid(recordings, phases, row_layout, padded)
    # With two demonstrations a fold holds one, which has no variance to tell the settings apart.
    compared = len(recordings) > 2
    fit_settings, blend_settings = _pairs(K, reg, compared), _pairs(shrinkage, slack, compared)
    skill, best_K, status = choose(grid, fit_settings, blend_settings, row_layout, method=method)
    raise_failure(status)
    skill = dataclasses.replace(
        skill,
        model=jax.tree.map(lambda a: a[: int(best_K)], skill.model),
        held_out=jax.tree.map(lambda a: a[: len(recordings)], skill.held_out),
        duration=np.mean([r.duration for r in recordings if r.duration is not None] or [1.0]),
        columns=next(filter(None, map(entry_names, _members(demos))), None),
    )
    return _cast_like(skill, [*_members(demos), *jax.tree.leaves(_members(frames))])


def _pairs(first: list[Any], second: list[Any], compared: bool) -> Any:
    """A row for each pair of candidates. If they are not compared, every row holds the first."""
    pairs = np.array(list(itertools.product(first, second)), float)
    return pairs if compared else pairs[[0] * len(pairs)]


def _members(collection: Any) -> list[Any]:
    return list(collection.values() if isinstance(collection, Mapping) else collection)


def _candidates(given: dict[str, Any], model: Any, textbook: bool) -> list[list[Any]]:
    """The values to try for each setting: those given, once checked, or else the defaults."""
    if model not in (None, TPGMM, TPMFA, TPMPPCA):
        raise ValueError(f"model must be kf.TPGMM, kf.TPMFA or kf.TPMPPCA; got {model!r}.")
    defaults = _BY_PHASE | (_BY_EM if model else {}) | (_TEXTBOOK if textbook else {})
    candidates = []
    for name, value in given.items():
        if value is not None and len(defaults[name]) == 1:
            raise ValueError(f"{name} has no effect {'with' if model else 'without'} model=.")
        values = defaults[name] if value is None else np.ravel(value).tolist()
        count = functools.partial(check_count, most=limits.SKILL_COMPONENTS)
        check = count if name == "n_components" else non_negative
        candidates.append([check(value, name) for value in values])
        if not values or (name == "shrinkage" and max(values) > 1):
            raise ValueError(f"{name} needs a value, and shrinkage one from 0 to 1; got {value!r}.")
    return candidates


def _cast_like(skill: Skill, inputs: list[Any]) -> Skill:
    """The skill, which was learned in float64, in the inputs' precision and kind of array."""
    arrays = [a for a in inputs if hasattr(a, "dtype") and jnp.issubdtype(a.dtype, jnp.floating)]
    dtype = np.float32 if arrays and all(a.dtype.itemsize <= 4 for a in arrays) else np.float64
    skill = jax.tree.map(lambda a: np.asarray(a, dtype)[()], skill)
    return jax.device_put(skill) if any(isinstance(a, jax.Array) for a in arrays) else skill
