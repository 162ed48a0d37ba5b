"""A fit in words and tables."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np


class Text(str):
    """A string that shows as itself at a prompt and in a notebook."""

    __repr__ = str.__str__


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return ["  ".join(row).rstrip() for row in aligned]


def entries(tree: Any, lead: int) -> dict[str, Any]:
    """Each number of a tree by name, keeping `lead` axes."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array)):
        name, leaf = (
            jax.tree_util.keystr(path, simple=True, separator=".") or "value",
            np.asarray(leaf),
        )
        for at in np.ndindex(leaf.shape[lead:]):
            found[name + str(list(at)) * (math.prod(leaf.shape[lead:]) > 1)] = leaf[..., *at]
    return found


def of_one(result: Any) -> Text:
    """The estimates with their standard errors, and tests on the residuals."""
    if not result.status.ok:
        return Text(f"The fit failed. {result.status.message}")
    trees = result.params, result.std_errors, result.on_boundary, result.identified
    values, errors, edge, identified = (entries(tree, 0) for tree in trees)
    rows = [["parameter", "estimate", "std. error", ""]]
    for name, error in errors.items():
        note = "on the boundary" if edge[name] else "" if identified[name] else "not identified"
        note = note or "fixed" * bool(error == 0)
        rows.append([name, f"{values[name]:.6g}", f"{error:.4g}" if error > 0 else "-", note])
    ending = "Converged" if result.converged else "DID NOT CONVERGE"
    lines = [
        f"{ending} after {result.iterations} iterations, on {result.n_observations} observations",
        f"log-likelihood {result.log_likelihood:.4f}   AIC {result.aic:.2f}   BIC {result.bic:.2f}",
        "",
        *_table(rows),
    ]
    if np.ndim(result.residuals) == 2:
        # Ten lags, or more if the ARMA terms would leave fewer than three degrees of freedom.
        lags = next(k for k in itertools.count(10) if k - result._spec.lagged_terms(k) >= 3)
        lags = min(lags, max(len(result.residuals) - 1, 10))
        tests = np.transpose([*result.ljung_box(lags), *result.jarque_bera()])
        names = result._labels.columns or [f"column {i}" for i in range(len(tests))]
        rows = [
            [str(name), *(f"{a:.3g}" for a in row)] for name, row in zip(names, tests, strict=True)
        ]
        lines += [
            "",
            *_table([["residuals", f"Ljung-Box({lags})", "p", "Jarque-Bera", "p"], *rows]),
        ]
    return Text("\n".join(lines))


def of_each(result: Any) -> Text:
    """How the estimates vary over the series."""
    converged, ok = np.asarray(result.converged), np.asarray(result.status.ok)
    rows = [["parameter", "5%", "median", "95%"]]
    for name, values in entries(result.params, 1).items() if ok.any() else ():
        rows.append([name, *(f"{a:.6g}" for a in np.quantile(values[ok], [0.05, 0.5, 0.95]))])
    counts = f"{converged.sum()} converged, {(ok & ~converged).sum()} did not, {(~ok).sum()} failed"
    return Text("\n".join([f"{len(ok)} series: {counts}", "", *_table(rows)]))
