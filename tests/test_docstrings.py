"""Every public name says what it is for, what it takes and gives, and shows an example."""

import inspect
import re

import pytest

import jaxkf as kf


def public():
    for module in kf, kf.models, kf.plot, kf.datasets:
        for name, member in vars(module).items():
            home = getattr(member, "__module__", "")
            exported = home == module.__name__ or module in (kf, kf.models)
            if callable(member) and exported and not name.startswith("_"):
                yield pytest.param(member, id=f"{module.__name__}.{name}")


def ours(function):
    return inspect.isfunction(function) and function.__module__.startswith("jaxkf")


def faults(function, text):
    signature = inspect.signature(function)
    section = text.partition("Args:")[2]
    for name in signature.parameters.keys() - {"self", "cls"}:
        if not re.search(rf"^    \**{name}:", section, re.MULTILINE):
            yield f"{function.__name__} does not describe {name}"
    if signature.return_annotation not in (None, "None") and "Returns:" not in text:
        yield f"{function.__name__} has no Returns"


@pytest.mark.parametrize("member", list(public()))
def test_docstring(member):
    text = inspect.cleandoc(member.__doc__)
    missing = [] if ">>>" in text else ["there is no example"]
    if not inspect.isclass(member):
        missing += faults(member, text)
    else:
        # A result has no constructor of its own, and describes its fields where they stand.
        bases = [base for base in member.__mro__ if base.__module__.startswith("jaxkf")]
        if any("def __init__" in inspect.getsource(base) for base in bases):
            missing += faults(member.__init__, text)
        for name, method in inspect.getmembers(member):
            method = getattr(method, "__func__", method)
            if ours(method) and not name.startswith("_"):
                missing += faults(method, inspect.getdoc(getattr(member, name)) or "")
    assert not missing
