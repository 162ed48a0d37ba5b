"""A fit without its search, and without the parts that are the user's own code."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np
import paramax

from jaxkf.estimation import paths
from jaxkf.estimation.coordinates import as_parameters, hide_static
from jaxkf.estimation.data import Data, Inputs
from jaxkf.estimation.result import Assessed, FitResult
from jaxkf.estimation.spec import Absent, FreeArrays, Spec, as_spec
from jaxkf.estimation.task import Task
from jaxkf.estimation.uncertainty import Uncertainty
from jaxkf.models.sum import Sum, is_ready_made

_PUBLIC = ("model", "log_likelihood", "n_observations", "converged", "iterations", "status")


class ByPath(eqx.Module):
    """The arrays of a tree whose classes are the user's own, by their paths in it."""

    arrays: dict[str, Any]


def _is_plain(tree: Any) -> bool:
    if type(tree) in (dict, list, tuple):
        return all(map(_is_plain, tree.values() if isinstance(tree, dict) else tree))
    return tree is None or isinstance(tree, ByPath | bool | str) or eqx.is_array(tree)


def _portable(tree: Any) -> Any:
    if _is_plain(tree):
        return tree
    found = jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array))
    return ByPath({jax.tree_util.keystr(path): array for path, array in found})


def _ours(spec: Spec) -> bool:
    if isinstance(spec, Sum):
        return all(map(is_ready_made, spec.components))
    return isinstance(spec, FreeArrays)


def taken_apart(result: FitResult) -> dict[str, Any]:
    """The arguments of `put_together`."""
    task, trees = result._task, {"params": result.params} | result._origin.uncertainty()._asdict()
    return {
        **{name: getattr(result, name) for name in _PUBLIC},
        **{name: _portable(tree) for name, tree in trees.items()},
        **{name: getattr(task.data, name) for name in ("z", "lengths", "mode", "resolution")},
        "inputs": task.data.inputs.tree,
        "input_columns": result._input_columns,
        "spec": result._spec if _ours(result._spec) else Absent(),
        "method": task.method,
        "n_parameters": result.n_parameters,
        "labels": result._labels,
    }


def put_together(**saved: Any) -> FitResult:
    """The result, with what its search would have said."""
    data = Data(
        saved["z"], saved["lengths"], Inputs(saved["inputs"]), saved["mode"], saved["resolution"]
    )
    uncertainty = Uncertainty(*(saved[name] for name in Uncertainty._fields))
    return FitResult(
        **{name: saved[name] for name in _PUBLIC},
        _values=hide_static(saved["params"]),
        _spec=saved["spec"],
        _task=Task.of(saved["spec"], data, data.timeline(saved["labels"]), saved["method"]),
        _origin=Assessed(uncertainty, saved["n_parameters"]),
        _labels=saved["labels"],
        _input_columns=saved["input_columns"],
    )


def _shaped_like(template: Any, saved: ByPath, keep_others: bool) -> Any:
    left = dict(saved.arrays)

    def restore(path: Any, leaf: Any) -> Any:
        return left.pop(jax.tree_util.keystr(path), leaf if keep_others else None)

    tree = jax.tree.map_with_path(restore, template)
    if left:
        raise ValueError(f"params has no place for the saved {', '.join(left)}.")
    return tree


def completed(result: Any, spec: Any, params: Any) -> FitResult:
    """A loaded result, given back the user's function and the classes of its parameters."""
    if not isinstance(result, FitResult):
        raise ValueError("spec= and params= are for a file that holds one FitResult.")
    if isinstance(result.params, ByPath):
        if params is None:
            raise ValueError(
                "The parameters were in classes of your own. Pass a tree like them as params=."
            )
        template = paramax.unwrap(as_parameters(params))
        trees = (_shaped_like(template, tree, False) for tree in result._origin.uncertainty())
        result = dataclasses.replace(
            result,
            _values=hide_static(_shaped_like(template, result.params, True)),
            _origin=Assessed(Uncertainty(*trees), result.n_parameters),
        )
    if spec is None or not isinstance(result._task.spec, Absent):
        return result
    data = result._task.data
    if isinstance(spec, Spec):
        data = dataclasses.replace(data, inputs=Inputs(None))
    values = jax.tree.map(lambda a: a[0], result._values) if data.mode == "each" else result._values
    family = as_spec(spec, None, None if isinstance(spec, Spec) else paramax.unwrap(values))
    family = family.captured(data)
    task = Task.of(family, data, data.timeline(result._labels), result._task.method)
    value = paths.likelihoods(task, result._values)[1]
    if not np.allclose(value, result.log_likelihood, 1e-4, 1e-4, equal_nan=True):
        raise ValueError("spec is not the model that was fitted: it gives another log-likelihood.")
    return dataclasses.replace(result, _spec=family, _task=task)
