"""Convert the user's lists, tables and masked arrays to plain arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.core
import numpy as np

from jaxkf.core.ownership import owned
from jaxkf.data.labels import entry_names, is_pandas, refuse_other_order, text_columns


def as_array(value: Any, name: str) -> Any:
    """Keep a JAX or NumPy array of real numbers as it is; make anything else float64.

    Masked entries, `None` and pandas' `NA` become NaN.
    """
    listed = isinstance(value, list | tuple)
    if listed and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        value = jax.numpy.asarray(value)
    if isinstance(value, np.memmap):
        value = np.asarray(value)
    if isinstance(value, jax.Array) or type(value) is np.ndarray:
        if value.dtype.kind in "fiubV":  # bfloat16 has kind V
            return value
        if value.dtype.kind != "O":
            raise ValueError(f"{name} must hold real numbers; got dtype {value.dtype}.")
    if isinstance(value, Mapping):
        raise ValueError(f"{name} must be an array or a table, such as pd.DataFrame(a_dict).")
    if listed and value and is_pandas(value[0]):
        for row in value[1:]:
            refuse_other_order(entry_names(value[0]), entry_names(row), f"A member of {name}")
    if others := text_columns(value):
        raise ValueError(
            f"{name}'s column {others[0]!r} does not hold numbers. Drop it, or if it holds the "
            "times of a pandas table, make it the index."
        )
    try:
        return _convert(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None


def _convert(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "fiubO":
        raise TypeError(f"got dtype {array.dtype}")
    if array.dtype.kind == "O" and hasattr(value, "isna"):
        array = np.where(value.isna(), np.nan, array)
    if array.dtype != np.float32:
        array = array.astype(np.float64)
    return np.where(value.mask, np.nan, array) if np.ma.isMaskedArray(value) else array


def own_array(value: Any, name: str) -> Any:
    """`as_array`, as a read-only copy, for an object that will keep the array."""
    return owned(as_array(value, name))


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any array is JAX's and `numpy` otherwise, for code that keeps their kind."""
    return jax.numpy if any(isinstance(array, jax.Array) for array in arrays) else np


def require(holds: Any, message: str) -> None:
    """Raise unless a condition holds everywhere. A traced one cannot be checked, so it passes."""
    if not isinstance(holds, jax.core.Tracer) and not np.all(holds):
        raise ValueError(message)


def optional_array(value: Any, name: str) -> Any:
    """`as_array` for an argument that may be None."""
    return None if value is None else as_array(value, name)


def non_negative(value: Any, name: str) -> Any:
    """Check a setting that is one number, and make it an array so that it is not compiled in."""
    array = own_array(value, name)
    if array.shape != () or not (isinstance(array, jax.Array) or 0 <= array < np.inf):
        raise ValueError(f"{name} must be one finite number, 0 or more; got {value!r}.")
    return array
