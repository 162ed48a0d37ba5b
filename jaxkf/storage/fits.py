"""A `FitResult` in a file, which holds neither the search nor any code of the user's."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np
import paramax

from jaxkf.estimation import paths
from jaxkf.estimation.adapters import FreeArrays, MissingCode, as_spec
from jaxkf.estimation.coordinates import as_parameters, hide_static
from jaxkf.estimation.data import FitData, Inputs
from jaxkf.estimation.result import FitResult
from jaxkf.estimation.task import Task
from jaxkf.estimation.uncertainty import Uncertainty
from jaxkf.models.component import Summable
from jaxkf.models.sum import Sum, is_ready_made


class ByPath(eqx.Module):
    """The arrays of a tree whose classes are the user's own, by their paths in that tree."""

    arrays: dict[str, Any]


def _is_plain(tree: Any) -> bool:
    if type(tree) in (dict, list, tuple):
        return all(map(_is_plain, tree.values() if isinstance(tree, dict) else tree))
    return tree is None or isinstance(tree, ByPath | bool | str) or eqx.is_array(tree)


def _without_user_classes(tree: Any) -> Any:
    if _is_plain(tree):
        return tree
    leaves = jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array))
    return ByPath({jax.tree_util.keystr(path): array for path, array in leaves})


# These entries of a file are named after the public attributes that they hold.
_PLAIN = "model", "log_likelihood", "n_observations", "converged", "iterations", "status"
_UNCERTAINTY = "std_errors", "on_boundary", "identified"


def write_fit(result: FitResult) -> dict[str, Any]:
    """The entries of a fit in a file. The keys are part of the format."""
    spec, data = result._spec, result._task.data
    ready_made = isinstance(spec, Sum) and all(map(is_ready_made, spec.components))
    return {
        **{name: getattr(result, name) for name in _PLAIN},
        **{k: _without_user_classes(getattr(result, k)) for k in ("params", *_UNCERTAINTY)},
        "z": data.z,
        "lengths": data.lengths,
        "mode": data.mode,
        "resolution": data.resolution,
        "inputs": data.inputs.tree,
        "input_columns": result._input_columns,
        "spec": spec if ready_made or isinstance(spec, FreeArrays) else MissingCode(),
        "method": result._task.method,
        "n_parameters": result.n_parameters,
        "labels": result._labels,
    }


def read_fit(saved: dict[str, Any]) -> FitResult:
    """The inverse of `write_fit`."""
    inputs = Inputs(saved["inputs"])
    data = FitData(saved["z"], saved["lengths"], inputs, saved["mode"], saved["resolution"])
    return FitResult(
        **{name: saved[name] for name in _PLAIN},
        _values=hide_static(saved["params"]),
        _spec=saved["spec"],
        _task=Task.of(saved["spec"], data, saved["labels"], saved["method"]),
        _uncertainty=Uncertainty(*(saved[name] for name in _UNCERTAINTY)),
        _n_parameters=saved["n_parameters"],
        _labels=saved["labels"],
        _input_columns=saved["input_columns"],
    )


def _fill(template: Any, saved: ByPath, keep_others: bool = False) -> Any:
    """Put the saved arrays in their places in a tree. Its other leaves are kept, or become None."""
    unused = dict(saved.arrays)

    def restore(path: Any, leaf: Any) -> Any:
        return unused.pop(jax.tree_util.keystr(path), leaf if keep_others else None)

    tree = jax.tree.map_with_path(restore, template)
    if unused:
        raise ValueError(f"params has no place for the saved {', '.join(unused)}.")
    return tree


def restore_user_code(result: Any, spec: Any, params: Any) -> FitResult:
    """Give a loaded fit back the user's function or components, and the classes of its params."""
    if not isinstance(result, FitResult):
        raise ValueError("spec= and params= are for a file that holds one FitResult.")
    if isinstance(result.params, ByPath):
        if params is None:
            raise ValueError(
                "The parameters were in classes of your own. Pass a tree like them as params=."
            )
        template = paramax.unwrap(as_parameters(params))
        uncertainty = Uncertainty(*(_fill(template, tree) for tree in result._uncertainty.get()))
        values = hide_static(_fill(template, result.params, keep_others=True))
        result = dataclasses.replace(result, _values=values, _uncertainty=uncertainty)
    if spec is None or not isinstance(result._task.spec, MissingCode):
        return result
    data, values = result._task.data, result._values
    if isinstance(spec, Summable):
        spec, data = as_spec(spec), dataclasses.replace(data, inputs=Inputs(None))
    else:
        first = jax.tree.map(lambda a: a[0], values) if data.mode == "each" else values
        spec = as_spec(spec, params=paramax.unwrap(first))
    spec = spec.freeze(data)
    task = Task.of(spec, data, result._labels, result._task.method)
    log_likelihood = paths.score(task, values)[1]
    if not np.allclose(log_likelihood, result.log_likelihood, 1e-4, 1e-4, equal_nan=True):
        raise ValueError("spec is not the model that was fitted: it gives another log-likelihood.")
    return dataclasses.replace(result, _spec=spec, _task=task)
