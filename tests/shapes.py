"""Checks jaxtyping's shapes and dtypes on every call into jaxkf, for as long as the tests run."""

import ast
import sys
import typing
from importlib.machinery import PathFinder, SourceFileLoader

import beartype
import jax
import jaxtyping
import numpy as np
import pytest


def _has_shape(hint):
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        return True
    return any(map(_has_shape, typing.get_args(hint)))


def _check(function):
    """Check the annotations that give a shape. The others are left to pyright."""
    hints = function.__annotations__
    function.__annotations__ = {name: hint for name, hint in hints.items() if _has_shape(hint)}
    return beartype.beartype(function)


class _CheckingLoader(SourceFileLoader):
    """Decorates each function and class. jaxtyping 0.3.11's own hook fails on Python 3.15."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name.partition(".")[0] == "jaxkf" and (spec := PathFinder.find_spec(name, path)):
            spec.loader = cls(name, spec.origin)
            return spec

    def create_module(self, spec):
        module = type(sys)(spec.name)
        module._check_shapes = jaxtyping.jaxtyped(typechecker=_check)
        return module

    def get_code(self, fullname):
        tree = ast.parse(self.get_source(fullname), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                place = 0 if isinstance(node, ast.ClassDef) else len(node.decorator_list)
                node.decorator_list.insert(place, ast.Name("_check_shapes", ast.Load()))
        return compile(ast.fix_missing_locations(tree), self.path, "exec")


def import_jaxkf():
    """Import jaxkf with the checks. Where it says Array, NumPy inputs give NumPy arrays."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jaxtyping, "Array", jax.Array | np.ndarray | np.generic, raising=False)
        patch.setattr(sys, "meta_path", [_CheckingLoader, *sys.meta_path])
        import jaxkf  # noqa: F401
