"""The measurements that a fit reads: one series, many that share parameters, or many apart."""

from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jaxkf.core.arrays import as_array
from jaxkf.core.precision import Exact
from jaxkf.core.tables import NO_LABELS, Labels, is_pandas
from jaxkf.kalman.problem import as_measurements

Mode = Literal["one", "shared", "each"]


class Inputs(eqx.Module, Exact):
    """What users give `build` for each series. Whole numbers stay so, as they may be indices."""

    tree: Any


class Data(eqx.Module):
    """Series as (B, T, m), padded with NaN beyond their `lengths`."""

    z: Float[Array, "B T m"]
    lengths: Any
    inputs: Inputs
    mode: Mode = eqx.field(static=True)
    resolution: float = eqx.field(static=True)


def pad_series(series: Any) -> Float[np.ndarray, "B T m"]:
    """Stack series of unequal lengths, each (T,) or (T, m), by ending the shorter ones in NaN.

    >>> import jaxkf as kf
    >>> kf.pad_series([[1, 2], [3]])[..., 0]
    array([[ 1.,  2.],
           [ 3., nan]])
    """
    arrays = [np.asarray(as_array(a, f"Series {i}")) for i, a in enumerate(series)]
    widths = {a.shape[1:] or (1,) for a in arrays if a.size}
    if len(widths) != 1 or any(a.ndim not in (1, 2) for a in arrays):
        shapes = sorted({a.shape for a in arrays})[:5]
        raise ValueError(f"Each series must have shape (T,) or (T, m), with one m; got {shapes}.")
    narrow = all(a.dtype == np.float32 for a in arrays)
    shape = len(arrays), max(map(len, arrays)), *widths.pop()
    padded = np.full(shape, np.nan, np.float32 if narrow else np.float64)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array.reshape(len(array), shape[-1])
    return padded


def _is_ragged(z: Any) -> bool:
    """Whether z can only be a list of series: rows of one series would all have one length."""
    if not isinstance(z, list | tuple) or not all(hasattr(a, "__len__") for a in z):
        return False
    return len({len(a) for a in z}) > 1 or any(map(is_pandas, z))


def read(z: Any, inputs: Any, *, each: bool) -> tuple[Data, Labels]:
    """The data and their labels. A list of tables has a tuple for its index, of each one's own."""
    labels, lengths = Labels.of(z), None
    if _is_ragged(z) or each and isinstance(z, list | tuple):
        members, z = z, pad_series(z)
        lengths = np.array([len(member) for member in members])
        if all(map(is_pandas, members)):
            labels = Labels(tuple(Labels.of(member).index for member in members))
    elif each and labels is not NO_LABELS:
        z = as_array(z, "z").reshape(len(z), -1).T[..., None]
    z, resolution = as_measurements(z)
    if z.ndim not in ((3,) if each else (1, 2, 3)) or 0 in z.shape:
        fits = "(B, T, m)" if each else "(T,), (T, m) or (B, T, m)"
        hint = " For series of one column, pass z[..., None]." * (each and z.ndim == 2)
        raise ValueError(f"z must have shape {fits}, and not be empty; got {z.shape}.{hint}")
    mode = "each" if each else "shared" if z.ndim == 3 else "one"
    if mode == "one":
        z = z.reshape(1, len(z), -1)
    return Data(z, lengths, as_inputs(inputs, mode, len(z)), mode, resolution), labels


def as_inputs(inputs: Any, mode: Mode, count: int) -> Inputs:
    """Inputs with a leading axis over the series. Lists are arrays; tuples and dicts are trees."""
    tree = jax.tree.map(
        lambda a: np.asarray(a) if not isinstance(a, jax.Array) else a,
        inputs,
        is_leaf=lambda a: isinstance(a, list),
    )
    if mode == "one":
        return Inputs(jax.tree.map(lambda a: a[None], tree))
    for leaf in jax.tree.leaves(tree):
        if leaf.shape[:1] != (count,):
            raise ValueError(
                f"inputs must have one row for each of {count} series; got {leaf.shape}."
            )
    return Inputs(tree)
