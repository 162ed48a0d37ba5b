"""Seasonal ARIMA, and vector autoregression."""

import functools
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkf.core import limits, tuning
from jaxkf.core.limits import check_count
from jaxkf.estimation.nesting import Nesting
from jaxkf.estimation.parameters import Covariance, InvertibleMA, Positive, StationaryAR
from jaxkf.kalman.arma import Chandrasekhar
from jaxkf.models.component import Block, Component, Term, check_one_column
from jaxkf.models.statistics import autocovariances, centred, mean, spectral_peaks, variance


def _polynomial(coefficients: Array, step: int) -> Array:
    """The polynomial 1 + c[0] B^step + c[1] B^(2 step) + ... in the backshift operator B."""
    one = jnp.asarray(np.eye(1, step * len(coefficients) + 1)[0], coefficients.dtype)
    return one.at[step::step].set(coefficients)


def _product(a: Array, b: Array) -> Array:
    """The product of two polynomials."""
    terms = (jnp.pad(b * a[i], (i, len(a) - 1 - i)) for i in range(len(a)))
    return sum(terms, jnp.zeros((), a.dtype))


def _yule_walker(gamma: Array) -> tuple[Array, Array]:
    """The coefficients (p, m, m) of a stable VAR with these autocovariances, and its noise."""
    p, m = len(gamma) - 1, gamma.shape[-1]
    both = jnp.concatenate([gamma[:0:-1].mT, gamma])
    toeplitz = both[p + np.arange(p) - np.arange(p)[:, None]].swapaxes(1, 2).reshape(p * m, p * m)
    toeplitz += 1e-4 * jnp.diag(jnp.diag(toeplitz))
    ahead = jnp.hstack(list(gamma[1:]))
    coefficients = jnp.nan_to_num(jnp.linalg.solve(toeplitz, ahead.T).T)
    return coefficients.reshape(m, p, m).swapaxes(0, 1), gamma[0] - coefficients @ ahead.T


def _roots_at(angle: Array, radius: float) -> Array:
    """The coefficients a for which 1 − a[0] B − a[1] B² has the roots exp(± i angle) / radius."""
    return jnp.stack([2 * radius * jnp.cos(angle), jnp.full_like(angle, -(radius**2))])


def _has_gaps(z: np.ndarray) -> bool:
    """Whether any measurement follows a missing one."""
    seen = np.isfinite(z)
    return bool((seen[:, 1:] > seen[:, :-1]).any())


class Sarima(Term):
    name = "sarima"
    noise = False
    order: tuple[int, ...] = eqx.field(static=True)
    seasonal: tuple[int, ...] = eqx.field(static=True)
    constant: bool = eqx.field(static=True)

    def _differences(self) -> list[int]:
        """The lag of each difference."""
        return [1] * self.order[1] + [self.seasonal[3]] * self.seasonal[1]

    def arma_lags(self) -> dict[str, np.ndarray]:
        (p, _, q), (P, _, Q, s) = self.order, self.seasonal
        terms = {"ar": (p, 1), "ma": (q, 1), "seasonal_ar": (P, s), "seasonal_ma": (Q, s)}
        return {name: step * np.arange(1, k + 1) for name, (k, step) in terms.items() if k}

    def frequencies(self) -> list[float]:
        return sorted({k / lag for lag in self._differences() for k in range(lag // 2 + 1)})

    def count_regressors(self) -> int:
        return int(self.constant)

    def _differenced(self, z: Any) -> Any:
        return functools.reduce(lambda z, lag: z[:, lag:] - z[:, :-lag], self._differences(), z)

    def simplify(self, z: np.ndarray) -> tuple[Self, np.ndarray]:
        """The ARMA model of the differences, if no measurement follows a gap."""
        if _has_gaps(z) or not 0 < sum(self._differences()) < z.shape[1]:
            return self, z
        (p, _, q), (P, _, Q, s) = self.order, self.seasonal
        return replace(self, order=(p, 0, q), seasonal=(P, 0, Q, s)), self._differenced(z)

    def recursion(self, z: np.ndarray) -> Chandrasekhar | None:
        (p, _, _), (P, _, _, s), k = self.order, self.seasonal, sum(self._differences())
        return None if _has_gaps(z) or k >= z.shape[1] else Chandrasekhar(p + s * P, k)

    def widen(self) -> tuple[Term, Nesting] | None:
        """An order of zero stays, as a fit with no AR part or with one start is far cheaper."""
        (p, d, q), most = self.order, tuning.shared_order(max(self.order[::2]))
        if most is None:
            return None
        order = most * (p > 0), d, most * (q > 0 or p == 0)
        wider = _WiderSarima(order, self.seasonal, self.constant, self._cancelling_roots())
        lags = wider._arma_states() + np.arange(sum(self._differences()))
        states = *range(self._arma_states()), *lags.tolist()
        return wider, Nesting((("ar", p, order[0]), ("ma", q, order[2])), states)

    def _arma_states(self) -> int:
        (p, _, q), (P, _, Q, s) = self.order, self.seasonal
        return max(p + s * P, q + s * Q + 1)

    def _cancelling_roots(self) -> int:
        """How many roots of the AR and MA parts `other_starts` can set against each other."""
        return min(*self.order[::2], 2)

    def parameters(self, z: Array) -> dict[str, Any]:
        check_one_column(z, "sarima")
        (p, _, q), (P, _, Q, s), w = self.order, self.seasonal, self._differenced(z)
        # Without a constant, the AR part must carry any drift.
        e = jnp.nan_to_num(w) if self._differences() and not self.constant else centred(w)
        gamma = autocovariances(e, max(p, s * P))
        params: dict[str, Any] = {"variance": Positive(0.7 * variance(w, variance(z))[0])}
        for prefix, ar, ma, step in (("", p, q, 1), ("seasonal_", P, Q, s)):
            if ar:
                coefficients, _ = _yule_walker(gamma[: ar * step + 1 : step])
                params[f"{prefix}ar"] = StationaryAR(coefficients.ravel())
            if ma:
                params[f"{prefix}ma"] = InvertibleMA(jnp.zeros(ma, z.dtype))
        return params | ({"constant": mean(w)[0]} if self.constant else {})

    def other_starts(self, z: Array) -> list[dict[str, Any]]:
        """Starting points at which an AR and an MA factor nearly cancel.

        Such a pair adds one peak or trough to the spectrum, and the likelihood of a mixed model
        has a local maximum for each place where one fits. The places tried are the two ends of
        the spectrum and, where a pair of complex roots is possible, the peaks of the periodogram.
        """
        p, _, q = self.order
        if self._cancelling_roots() == 0:
            return []
        pairs = [([0.9], [0.7]), ([-0.9], [-0.7]), ([0.6], [0.95])]
        if self._cancelling_roots() == 2:
            highest, sharpest, second = spectral_peaks(centred(self._differenced(z)))
            pairs[2:] = [([0.8], [1.5, -0.54]), ([1.3, -0.45], [1.7, -0.72])]
            radii = (highest, 0.95, 0.8), (sharpest, 0.98, 0.93), (second, 0.95, 0.8)
            pairs += [(_roots_at(angle, ar), _roots_at(angle, ma)) for angle, ar, ma in radii]

        def padded(factor: Any, order: int) -> Array:
            return jnp.pad(jnp.asarray(factor, z.dtype), (0, order - len(factor)))

        starts = [(padded(ar, p), -padded(ma, q)) for ar, ma in pairs]
        return [{"ar": StationaryAR(ar), "ma": InvertibleMA(ma)} for ar, ma in starts]

    def block(self, p: dict[str, Array]) -> Block:
        none = jnp.zeros(0, p["variance"].dtype)

        def polynomial(name: str, sign: int) -> Array:
            plain, seasonal = (sign * p.get(key, none) for key in (name, f"seasonal_{name}"))
            return _product(_polynomial(plain, 1), _polynomial(seasonal, self.seasonal[3]))

        phi, theta = -polynomial("ar", -1)[1:], polynomial("ma", 1)
        differences = (np.r_[1, np.zeros(lag - 1), -1] for lag in self._differences())
        delta = -functools.reduce(np.convolve, differences, np.ones(1))[1:]
        # The first r states are the ARMA part in Harvey's form. The other k are past values of z.
        r, k = self._arma_states(), len(delta)
        H, latest = np.r_[1, np.zeros(r - 1), delta], np.arange(r + k) == r
        A = np.pad(np.eye(r, k=1), (0, k)) + np.pad(np.eye(k, k=-1), (r, 0)) + np.outer(latest, H)
        A = jnp.asarray(A, none.dtype).at[: len(phi), 0].set(phi) if len(phi) else A
        theta = jnp.pad(theta, (0, r + k - len(theta)))
        offsets = (p["constant"] * latest, p["constant"][None]) if self.constant else ()
        Q = p["variance"] * jnp.outer(theta, theta)
        return Block(A, Q, H[None], np.arange(r + k) >= r, *offsets)


class _WiderSarima(Sarima):
    """A model with coefficients to spare, which takes the starts of the one that it holds."""

    roots: int = eqx.field(static=True)

    def _cancelling_roots(self) -> int:
        return self.roots


def sarima(order: Any, seasonal: Any = None, constant: bool = False) -> Component:
    """A seasonal ARIMA model. Its log-likelihood is that of the differenced series.

    The series may have gaps. MA terms have a plus sign.

    With both AR and MA terms the likelihood often has several maxima, so a fit runs four searches
    side by side, or eight if p and q are both 2 or more. A start in `params=` replaces them.

    Args:
        order: (p, d, q), the numbers of AR terms, of differences and of MA terms.
        seasonal: (P, D, Q, s), the same at multiples of the period s.
        constant: whether to estimate the mean of the differenced series.

    Returns:
        A component with `sarima.variance` and, as far as the orders ask for them, `sarima.ar` (p,),
        `sarima.ma` (q,), `sarima.seasonal_ar` (P,), `sarima.seasonal_ma` (Q,) and
        `sarima.constant`.

    >>> import jaxkf as kf
    >>> model = kf.models.sarima((2, 0, 0)).model({"sarima.ar": [0.5, 0.3], "sarima.variance": 1.0})
    >>> print(model.A)
    [[0.5 1. ]
     [0.3 0. ]]
    """
    seasonal = (0, 0, 0, 2) if seasonal is None else seasonal
    if np.shape(order) != (3,) or np.shape(seasonal) != (4,):
        raise ValueError(f"order is (p, d, q) and seasonal (P, D, Q, s); got {order}, {seasonal}.")
    order, orders = (tuple(check_count(k, "An order", 0) for k in a) for a in (order, seasonal[:3]))
    period = check_count(seasonal[3], "The seasonal period", 2) if any(orders) else 1
    component = Sarima(order, (*orders, period), bool(constant))
    states = component._arma_states() + order[1] + period * orders[1]
    check_count(states, "The number of states that these orders need", most=limits.STATES)
    return component


class Var(Term):
    name = "var"
    noise = False
    order: int = eqx.field(static=True)
    constant: bool = eqx.field(static=True)

    def parameters(self, z: Array) -> dict[str, Any]:
        size = jnp.sqrt(variance(z))
        e = (centred(z) if self.constant else jnp.nan_to_num(z)) / size
        count = jnp.isfinite(z).sum(dtype=z.dtype)
        ar, noise = _yule_walker(autocovariances(e, self.order) * z.shape[-1] / count)
        noise = ((noise + noise.T) / 2 + 1e-4 * jnp.diag(jnp.diag(noise))) * jnp.outer(size, size)
        params = {"ar": ar * size[:, None] / size, "covariance": Covariance(noise)}
        return params | ({"mean": mean(z)} if self.constant else {})

    def arma_lags(self) -> dict[str, np.ndarray]:
        return {"ar": np.arange(1, self.order + 1)}

    def block(self, p: dict[str, Array]) -> Block:
        m, k = len(p["covariance"]), self.order * len(p["covariance"])
        A = jnp.vstack([jnp.hstack(list(p["ar"])), jnp.eye(k - m, k, dtype=p["ar"].dtype)])
        Q = jnp.pad(p["covariance"], (0, k - m))
        return Block(A, Q, np.eye(m, k), diffuse=False, measurement_offset=p.get("mean"))


def var(order: int = 1, constant: bool = True) -> Component:
    """A stationary vector autoregression on all the columns of z.

    Args:
        order: the number of lags.
        constant: whether to estimate the mean of each column. Otherwise it is zero.

    Returns:
        A component with the parameters `var.ar` (order, m, m), `var.covariance` (m, m) and, with
        `constant`, `var.mean` (m,).

    >>> import numpy as np, jaxkf as kf
    >>> values = {"var.ar": [0.5 * np.eye(2)], "var.covariance": np.eye(2), "var.mean": [1.0, 2.0]}
    >>> print(kf.models.var(1).model(values).A)
    [[0.5 0. ]
     [0.  0.5]]
    """
    return Var(check_count(order, "order", most=limits.STATES), bool(constant))
