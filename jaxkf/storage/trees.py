"""Trees of objects as JSON. A node is a plain value, or a pair [kind, content].

Containers and arrays are handled here, jaxkf's classes in `schema.py`, and labels in `labels.py`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkf.storage import labels, upgrades
from jaxkf.storage.schema import KINDS

MAX_DEPTH = 64


def to_json(node: Any, arrays: dict[str, np.ndarray], depth: int = 0) -> Any:
    """Convert a tree to JSON's values. Its arrays are added to `arrays`, and referred to by key."""
    if depth > MAX_DEPTH:
        raise ValueError(f"A tree nested more than {MAX_DEPTH} levels deep cannot be saved.")

    def each(values: Any) -> list[Any]:
        return [to_json(value, arrays, depth + 1) for value in values]

    if node is None or type(node) in (bool, int, float, str):
        return node
    if type(node) in (list, tuple):
        return [type(node).__name__, each(node)]
    if type(node) is dict:
        return ["dict", [each(node), each(node.values())]]
    if isinstance(node, np.ndarray | np.generic | jax.Array) and _is_numeric(node.dtype):
        key = str(len(arrays))
        # safetensors would scramble an array that is not in C order.
        arrays[key] = np.asarray(node, order="C")
        return ["scalar" if isinstance(node, np.generic) else "array", key]
    ours = ((name, kind.write(node)) for name, kind in KINDS.items() if type(node) is kind.cls)
    if (described := next(ours, None) or labels.describe(node)) is None:
        raise ValueError(f"A {type(node).__name__} cannot be saved.")
    name, entries = described
    return [name, dict(zip(entries, each(entries.values()), strict=True))]


def from_json(node: Any, arrays: dict[str, np.ndarray], version: int, depth: int = 0) -> Any:
    """The inverse of `to_json`, for a file of this format. It builds only the listed classes."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if node is None or isinstance(node, bool | int | float | str):
        return node

    def each(values: Any) -> list[Any]:
        return [from_json(value, arrays, version, depth + 1) for value in values]

    name, content = node
    if name in ("list", "tuple"):
        return each(content) if name == "list" else tuple(each(content))
    if name == "dict":
        return dict(zip(each(content[0]), each(content[1]), strict=True))
    if name in ("array", "scalar"):
        return arrays[content] if name == "array" else arrays[content][()]
    entries = dict(zip(content, each(content.values()), strict=True))
    if version == 1:
        entries = upgrades.from_format_1(name, entries)
    return KINDS[name].read(entries) if name in KINDS else labels.BUILDERS[name](**entries)


def _is_numeric(dtype: Any) -> bool:
    return dtype == jnp.bfloat16 or getattr(dtype, "kind", "O") in "biuf"
