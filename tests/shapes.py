"""Checks jaxtyping's shapes and dtypes on every call into jaxkf, for as long as the tests run."""

import typing

import beartype
import jax
import jaxtyping
import numpy as np
import pytest


def _has_shape(hint):
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        return True
    return any(map(_has_shape, typing.get_args(hint)))


def check(function):
    """Check the annotations that give a shape. The others are left to pyright."""
    hints = function.__annotations__
    function.__annotations__ = {name: hint for name, hint in hints.items() if _has_shape(hint)}
    return beartype.beartype(function)


def import_jaxkf():
    """Import jaxkf with the checks. Where it says Array, NumPy inputs give NumPy arrays."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jaxtyping, "Array", jax.Array | np.ndarray | np.generic, raising=False)
        with jaxtyping.install_import_hook("jaxkf", "shapes.check"):
            import jaxkf  # noqa: F401
