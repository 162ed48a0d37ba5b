"""The state-space model as users write it, and the checks on its shapes."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import numpy as np

from jaxkf.core.printing import Record
from jaxkf.data.arrays import own_array
from jaxkf.data.labels import Labels, is_pandas
from jaxkf.data.time_axis import check_order
from jaxkf.kalman.matrices import Structured

TRANSITION = ("A", "W", "Q", "state_offset")
MEASUREMENT = ("H", "U", "R", "measurement_offset")
COVARIANCES = ("Q", "R", "P0")
ARRAYS = (*TRANSITION, *MEASUREMENT, "x0", "P0")

Mask = bool | tuple[bool, ...]


class Diagonal(Record):
    """A diagonal covariance, for Q, R or P0. With many measurements, such an R is much faster.

    Args:
        variances: (n,), or (T, n) to vary in time.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=[[1], [1]], Q=1, R=kf.Diagonal([1, 4]), P0="diffuse")
    >>> model.R.variances.tolist()
    [1.0, 4.0]
    """

    variances: Any

    def __init__(self, variances: Any) -> None:
        self.variances = own_array(variances, "Diagonal")


class Prior(Record):
    """How the states start, when one covariance or one word does not say it.

    Args:
        cov: (n, n). Rows and columns of diffuse and stationary states are ignored.
        diffuse: n booleans, or one for all: states with a flat prior at the first measured step.
        stationary: likewise, states that start in their stationary distribution.
        at: "before" puts `x0` and `cov` on step 0, before the first prediction; "first" puts
            them on the first measured step.

    >>> import jaxkf as kf
    >>> prior = kf.Prior(diffuse=[True, False], stationary=[False, True])
    >>> A, Q = [[1, 0], [0, 0.5]], kf.Diagonal([1, 1])
    >>> model = kf.StateSpaceModel(A=A, H=[[1, 1]], Q=Q, R=0, P0=prior)
    """

    cov: Any
    diffuse: Mask = eqx.field(static=True)
    stationary: Mask = eqx.field(static=True)
    at: str = eqx.field(static=True)

    def __init__(
        self,
        cov: Any = None,
        *,
        diffuse: Any = False,
        stationary: Any = False,
        at: Literal["before", "first"] = "before",
    ) -> None:
        if at not in ("before", "first"):
            raise ValueError(f'at must be "before" or "first"; got {at!r}.')
        self.cov = as_field(cov, "P0")
        self.diffuse = _as_mask(diffuse, "diffuse")
        self.stationary = _as_mask(stationary, "stationary")
        self.at = at

    def masks(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Which states are diffuse, and which stationary.

        Args:
            n: the number of states.

        Returns:
            Two arrays of n booleans.
        """
        for name, mask in (("diffuse", self.diffuse), ("stationary", self.stationary)):
            if np.shape(mask) not in ((), (n,)):
                raise ValueError(f"P0's {name} mask must have length {n}; got {np.size(mask)}.")
        diffuse, stationary = np.full(n, self.diffuse), np.full(n, self.stationary)
        if (diffuse & stationary).any():
            raise ValueError("P0 marks a state both diffuse and stationary; choose one.")
        if self.cov is None and not (diffuse | stationary).all():
            raise ValueError("P0 needs cov= for the states that are not diffuse or stationary.")
        return diffuse, stationary


class StateSpaceModel(Record):
    """A linear Gaussian state-space model with n states and m measurements.

        x[t] = A x[t-1] + state_offset       + W w      w ~ N(0, Q)
        z[t] = H x[t]   + measurement_offset + U u      u ~ N(0, R)

    The prior N(x0, P0) is on the step before the first prediction. A matrix is 2-D, or 3-D with
    time first; an offset is 1-D, or 2-D with time first. A scalar is a 1×1 matrix and nothing
    larger. Row t of a time-varying array belongs to z[t] and to the transition that leads to it.

    Covariances may be singular, and may be given as a `Diagonal`.

    Args:
        A: (n, n), the transition matrix.
        H: (m, n), the measurement matrix.
        Q: the covariance of w, with a row for each column of W.
        R: the covariance of u, with a row for each column of U.
        P0: (n, n), "stationary", "diffuse" or a `Prior`.
        x0: (n,); zero by default.
        W: (n, k), how the process noise enters; the identity by default.
        U: (m, l), how the measurement noise enters; the identity by default.
        state_offset: (n,); zero by default.
        measurement_offset: (m,); zero by default.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1.0, H=1.0, Q=1469.1, R=15099.0, P0="diffuse")
    """

    A: Any
    W: Any
    Q: Any
    state_offset: Any
    H: Any
    U: Any
    R: Any
    measurement_offset: Any
    x0: Any
    P0: Any

    def __init__(
        self,
        *,
        A: Any,
        H: Any,
        Q: Any,
        R: Any,
        P0: Any,
        x0: Any = None,
        W: Any = None,
        U: Any = None,
        state_offset: Any = None,
        measurement_offset: Any = None,
    ) -> None:
        if isinstance(P0, str):
            if P0 not in ("diffuse", "stationary"):
                raise ValueError(f'P0 as a word must be "diffuse" or "stationary"; got {P0!r}.')
            P0 = Prior(diffuse=P0 == "diffuse", stationary=P0 == "stationary")
        given = (A, W, Q, state_offset, H, U, R, measurement_offset, x0)
        for name, value in zip(ARRAYS, given, strict=False):
            setattr(self, name, as_field(value, name))
        self.P0 = P0 if isinstance(P0, Prior) else as_field(P0, "P0")
        sizes(self)

    def replace(self, **arrays: Any) -> "StateSpaceModel":
        """Change some arrays of the model.

        Args:
            **arrays: any arguments of the constructor.

        Returns:
            A new model.
        """
        return StateSpaceModel(**{name: getattr(self, name) for name in ARRAYS} | arrays)


def prior_of(model: StateSpaceModel) -> Prior:
    """The model's start as a `Prior`, however it was given."""
    return model.P0 if isinstance(model.P0, Prior) else Prior(model.P0)


def as_field(value: Any, name: str) -> Any:
    """One of a model's arrays, as the model stores it."""
    if isinstance(value, Diagonal) and name not in COVARIANCES:
        raise ValueError(f"Diagonal declares a covariance (Q, R or P0); give {name} as a matrix.")
    if value is None or isinstance(value, Diagonal | Structured):
        return value
    # A model keeps no labels, so the rows of a table over time must already be in order.
    if is_pandas(value) and name.endswith("offset") and value.ndim == 2:
        check_order(Labels.of(value).index, name)
    return own_array(value, name)


def _as_mask(mask: Any, name: str) -> Mask:
    array = np.asarray(mask)
    if array.dtype != bool or array.ndim > 1:
        raise ValueError(f"{name} must be True, False or one boolean per state; got {mask!r}.")
    return tuple(array.tolist()) if array.ndim else bool(array)


def rank(name: str) -> int:
    """The number of axes that an array of the model has when it is constant."""
    return 1 if name in ("x0", "state_offset", "measurement_offset", "start") else 2


def full_shape(value: Any, name: str) -> tuple[int, ...]:
    """The shape of an array of the model, with scalars and diagonals written out."""
    if isinstance(value, Diagonal):
        shape = np.shape(value.variances) or (1,)
        return (*shape, shape[-1])
    if isinstance(value, Structured):
        return value.shape[:-1]
    return np.shape(value) or (1,) * rank(name)


class Sizes(NamedTuple):
    """The numbers of states and measurements, and of rows in the time-varying arrays."""

    n: int
    m: int
    rows: dict[str, int]


def sizes(model: StateSpaceModel) -> Sizes:
    """Check that the arrays of a model fit each other."""
    for name in ("A", "H", "Q", "R", "P0"):
        if getattr(model, name) is None:
            raise ValueError(f"{name} is required; got None.")
    prior = prior_of(model)
    values = {name: getattr(model, name) for name in ARRAYS} | {"P0": prior.cov}
    shapes = {name: full_shape(a, name) for name, a in values.items() if a is not None}
    for name, shape in shapes.items():
        constant = name in ("x0", "P0")
        if len(shape) - rank(name) not in ((0,) if constant else (0, 1)) or 0 in shape:
            timed = "" if constant else f", or {rank(name) + 1}-D with time first"
            raise ValueError(
                f"{name} must be {rank(name)}-D{timed}, and not empty; got shape {shape}."
                + (" For variances alone, use kf.Diagonal." if name in COVARIANCES else "")
            )
    n, m = shapes["A"][-1], shapes["H"][-2]
    w, u = shapes.get("W", (n,))[-1], shapes.get("U", (m,))[-1]
    fits = ((n, n), (n, w), (w, w), (n,), (m, n), (m, u), (u, u), (m,), (n,), (n, n))
    for name, fit in zip(ARRAYS, fits, strict=True):
        if name in shapes and shapes[name][-rank(name) :] != fit:
            scalar = getattr(values[name], "shape", None) == ()
            got = "a scalar, which has size 1" if scalar else f"shape {shapes[name]}"
            raise ValueError(
                f"{name} must have shape {fit} at each step, in a model of {n} states and {m} "
                f"measurements; got {got}."
            )
    prior.masks(n)
    rows = {name: shape[0] for name, shape in shapes.items() if len(shape) > rank(name)}
    if len(set(rows.values())) > 1:
        raise ValueError(f"The time-varying arrays must have as many rows each; got {rows}.")
    return Sizes(n, m, rows)


def check_steps(model: StateSpaceModel, steps: int, needed_for: str) -> Sizes:
    """Check the model, and that its time-varying arrays have `steps` rows."""
    checked = sizes(model)
    for name, rows in checked.rows.items():
        if rows != steps:
            raise ValueError(
                f"{name} varies in time, so it must have {steps} rows for {needed_for}; got {rows}."
            )
    return checked
