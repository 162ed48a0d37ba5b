"""Data as users hold it, turned into arrays."""

from typing import Any

import jax
import jax.core
import numpy as np

from jaxkf.core.tables import is_pandas, is_polars


def as_array(value: Any, name: str) -> Any:
    """Keep a JAX or NumPy array of real numbers as it is; make anything else float64.

    Masked entries, `None` and pandas' `NA` become NaN.
    """
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)
    ):
        value = jax.numpy.asarray(value)
    if isinstance(value, np.memmap):
        value = np.asarray(value)
    if isinstance(value, jax.Array) or type(value) is np.ndarray:
        if value.dtype.kind in "fiubV":  # bfloat16 has kind V
            return value
        if value.dtype.kind != "O":
            raise ValueError(f"{name} must hold real numbers; got dtype {value.dtype}.")
    _check_columns(value, name)
    try:
        return _convert(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None


def _check_columns(table: Any, name: str) -> None:
    """Name a column of text or dates. Beside numbers, polars would turn dates into more numbers."""
    if is_polars(table) and hasattr(table, "schema"):
        others = [
            c
            for c, kind in table.schema.items()
            if not kind.is_numeric() and kind.to_python() not in (bool, type(None))
        ]
    elif is_pandas(table) and table.ndim == 2:
        from pandas.api.types import infer_dtype

        kinds = {
            table.columns[i]: infer_dtype(table.iloc[:, i])
            for i, dtype in enumerate(table.dtypes)
            if dtype.kind not in "fiub"
        }
        others = [
            c for c, kind in kinds.items() if kind.startswith(("string", "date", "time", "period"))
        ]
    else:
        return
    if others:
        raise ValueError(
            f"{name}'s column {others[0]!r} does not hold numbers. Drop it, or if it holds the "
            "times of a pandas table, make it the index."
        )


def _convert(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "fiubO":
        raise TypeError(f"got dtype {array.dtype}")
    if array.dtype.kind == "O" and hasattr(value, "isna"):
        array = np.where(value.isna(), np.nan, array)
    if array.dtype != np.float32:
        array = array.astype(np.float64)
    return np.where(value.mask, np.nan, array) if np.ma.isMaskedArray(value) else array


def check_count(value: Any, name: str, least: int = 1) -> int:
    """A whole number that fixes a shape or a loop length."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a Python int of at least {least}; got {value!r}.")
    return int(value)


def namespace(array: Any) -> Any:
    """`jax.numpy` for a JAX array and `numpy` otherwise, for a constructor that keeps its kind."""
    return jax.numpy if isinstance(array, jax.Array) else np


def require(holds: Any, message: str) -> None:
    """Check values that a constructor is given, unless they are traced: then bad ones give NaN."""
    if not isinstance(holds, jax.core.Tracer) and not np.all(holds):
        raise ValueError(message)


def optional_array(value: Any, name: str) -> Any:
    """An array, or None."""
    return None if value is None else as_array(value, name)


def non_negative(value: Any, name: str) -> Any:
    """A setting that is one number. It is passed as an array, so a new value compiles nothing."""
    array = as_array(value, name)
    if array.shape != () or not (isinstance(array, jax.Array) or 0 <= array < np.inf):
        raise ValueError(f"{name} must be one finite number, 0 or more; got {value!r}.")
    return array
