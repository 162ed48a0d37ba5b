"""How models and results show at a prompt."""

import dataclasses
import textwrap
from typing import Any

import equinox as eqx
import jax
import jax.core
import numpy as np

# Larger arrays show their shape alone.
_FEW = 16


class Record(eqx.Module):
    """A module that prints its small arrays in full, and leaves out the fields that are None."""

    def _shown(self) -> dict[str, Any]:
        fields = (field.name for field in dataclasses.fields(self) if field.name[0] != "_")
        return {name: getattr(self, name) for name in fields}

    def __repr__(self) -> str:
        entries = [_entry(f"{k}=", v) for k, v in self._shown().items() if v is not None]
        return _listed(f"{type(self).__name__}(", entries, ")")


def _listed(opening: str, entries: list[str], closing: str) -> str:
    line = opening + ", ".join(entries) + closing
    if len(line) <= 72 and "\n" not in line:
        return line
    return "\n".join([opening, *(textwrap.indent(f"{entry},", "  ") for entry in entries), closing])


def _entry(label: str, value: Any) -> str:
    if isinstance(value, dict):
        return _listed(label + "{", [_entry(f"{k!r}: ", v) for k, v in value.items()], "}")
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        return label + repr(value)
    if value.size > _FEW or not concrete(value):
        return f"{label}{value.dtype}{list(value.shape)}"
    return label + np.array2string(np.asarray(value), precision=5, separator=", ", prefix=label)


def concrete(array: Any) -> bool:
    """Whether this process can read the numbers of an array."""
    if isinstance(array, jax.Array):
        return not isinstance(array, jax.core.Tracer) and array.is_fully_addressable
    return isinstance(array, np.ndarray | np.generic)
