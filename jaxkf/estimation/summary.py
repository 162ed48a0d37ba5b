"""The text of `FitResult.summary`."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np


class Text(str):
    """A string that a prompt or a notebook shows without quotes and escapes."""

    __repr__ = str.__str__


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return ["  ".join(row).rstrip() for row in aligned]


def entries(tree: Any, batch_axes: int) -> dict[str, Any]:
    """Split a tree into its single numbers, named like "sarima.ar[0]". Batch axes are kept."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array)):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "value"
        leaf, shape = np.asarray(leaf), leaf.shape[batch_axes:]
        for at in np.ndindex(shape):
            named[name + str(list(at)) * (math.prod(shape) > 1)] = leaf[..., *at]
    return named


def of_one(result: Any) -> Text:
    """The estimates with their standard errors, and tests on the residuals."""
    if not result.status.ok:
        return Text(f"The fit failed. {result.status.message}")
    trees = result.params, result.std_errors, result.on_boundary, result.identified
    values, errors, on_boundary, identified = (entries(tree, 0) for tree in trees)
    rows = [["parameter", "estimate", "std. error", ""]]
    for name, error in errors.items():
        note = "fixed" * bool(error == 0) if identified[name] else "not identified"
        note = "on the boundary" if on_boundary[name] else note
        # At a maximum, only an exact fit leaves any other standard error undefined.
        note = note or "exact fit" * bool(result.converged and np.isnan(error))
        rows.append([name, f"{values[name]:.6g}", f"{error:.4g}" if error > 0 else "-", note])
    ending = "Converged" if result.converged else "DID NOT CONVERGE"
    lines = [
        f"{ending} after {result.iterations} iterations, on {result.n_observations} observations",
        f"log-likelihood {result.log_likelihood:.4f}   AIC {result.aic:.2f}   BIC {result.bic:.2f}",
        "",
        *_table(rows),
    ]
    if result._task.data.mode == "one":
        lines += ["", *_residual_tests(result)]
    return Text("\n".join(lines))


def _residual_tests(result: Any) -> list[str]:
    """Ljung-Box takes ten lags, or enough more to leave it three degrees of freedom."""
    lags = next(k for k in itertools.count(10) if k - result._spec.count_arma_terms(k) >= 3)
    lags = min(lags, max(result._task.data.z.shape[1] - 1, 10))
    rows = [["residuals", f"Ljung-Box({lags})", "p", "Jarque-Bera", "p"]]
    for i, numbers in enumerate(zip(*result.ljung_box(lags), *result.jarque_bera(), strict=True)):
        name = result._labels.columns[i] if result._labels.columns else f"column {i}"
        rows.append([str(name), *(f"{a:.3g}" for a in numbers)])
    return _table(rows)


def of_each(result: Any) -> Text:
    """How the estimates vary over the series."""
    converged, ok = np.asarray(result.converged), np.asarray(result.status.ok)
    rows = [["parameter", "5%", "median", "95%"]]
    for name, values in entries(result.params, 1).items() if ok.any() else ():
        rows.append([name, *(f"{a:.6g}" for a in np.quantile(values[ok], [0.05, 0.5, 0.95]))])
    counts = f"{converged.sum()} converged, {(ok & ~converged).sum()} did not, {(~ok).sum()} failed"
    return Text("\n".join([f"{len(ok)} series: {counts}", "", *_table(rows)]))
