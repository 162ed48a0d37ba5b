"""Tests on standardized residuals (..., T, m), one for each column. NaN marks a missing one."""

from typing import Any, NamedTuple

import numpy as np
import scipy


class Test(NamedTuple):
    """The outcome of a test, with one entry (..., m) for each column."""

    statistic: Any
    """The χ² statistic."""
    p_value: Any
    """The chance of a larger statistic if the model is right."""


def _centred(residuals: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The residuals less their mean, with 0 in the gaps; which are present; and how many."""
    residuals = np.asarray(residuals, float)
    seen = np.isfinite(residuals)
    count, residuals = seen.sum(-2), np.where(seen, residuals, 0)
    return seen * (residuals - (residuals.sum(-2) / count)[..., None, :]), seen, count


@np.errstate(divide="ignore", invalid="ignore")
def ljung_box(residuals: Any, lags: int, fitted: int = 0) -> Test:
    """Test the first `lags` autocorrelations, on `lags - fitted` degrees of freedom."""
    e, seen, count = _centred(residuals)
    statistic = 0
    for k in range(1, lags + 1):
        correlation = (e[..., k:, :] * e[..., :-k, :]).sum(-2) / (e**2).sum(-2)
        pairs = (seen[..., k:, :] & seen[..., :-k, :]).sum(-2)
        statistic += count * (count + 2) * correlation**2 / pairs
    return Test(statistic, scipy.special.chdtrc(lags - fitted, statistic))


@np.errstate(divide="ignore", invalid="ignore")
def jarque_bera(residuals: Any) -> Test:
    """Test whether the skewness and kurtosis are those of a normal distribution."""
    e, _, count = _centred(residuals)
    second, third, fourth = ((e**k).sum(-2) / count for k in (2, 3, 4))
    statistic = count / 6 * (third**2 / second**3 + (fourth / second**2 - 3) ** 2 / 4)
    return Test(statistic, scipy.special.chdtrc(2, statistic))
