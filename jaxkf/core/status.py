"""Numerical failure as data, and the error that a bare call makes of it."""

import enum
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxkf.core import tuning
from jaxkf.core.precision import Exact, transformed
from jaxkf.core.printing import concrete
from jaxkf.core.sharding import to_host
from jaxkf.core.transforms import only_if, with_derivative


class NumericalError(ValueError, ArithmeticError):
    """The numbers given admit no answer, or none at the working precision.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0=1)
    >>> try:
    ...     kf.kalman_filter(model, [1.0, float("inf")])
    ... except kf.NumericalError as error:
    ...     print(error)
    z holds infinity at step 1. Mark a missing measurement with NaN.
    """


class ConvergenceWarning(UserWarning):
    """An iteration stopped before it converged. To make that an error:

    >>> import warnings, jaxkf as kf
    >>> warnings.simplefilter("error", kf.ConvergenceWarning)
    """


class IdentificationWarning(UserWarning):
    """The data cannot determine a parameter, so its estimate is arbitrary. To silence that:

    >>> import warnings, jaxkf as kf
    >>> warnings.simplefilter("ignore", kf.IdentificationWarning)
    """


_FLOAT64 = "work in float64 (pass NumPy float64 arrays, or enable jax_enable_x64)"


# Causes are numbered from 0. Programs may keep those numbers, so a new one goes at the end.
class Cause(enum.IntEnum):
    """Why a computation failed. `Status.message` says it in words, with the remedy.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=-1, R=1, P0=1)
    >>> status = kf.kalman_filter(model, [1.0, 2.0], throw=False).status
    >>> print(status.cause == kf.Cause.NOT_SEMIDEFINITE)
    True
    """

    def __new__(cls, template: Any) -> "Cause":
        member = int.__new__(cls, len(cls.__members__))
        member._value_, member._template = int(member), template
        return member

    _template: str
    OK = "No failure."
    NOT_FINITE = "{name} holds NaN or infinity{at}. Give it finite numbers."
    INFINITE = "{name} holds infinity{at}. Mark a missing measurement with NaN."
    NOT_SYMMETRIC = "{name} is not symmetric{at}, so it is not a covariance."
    NOT_SEMIDEFINITE = (
        "{name} is not positive semidefinite{at}, so it is not a covariance. Look for a negative "
        "variance or a correlation beyond 1."
    )
    NOT_DEFINITE = (
        "{name} is not positive definite{at}. A mixture needs full-rank covariances; when "
        "fitting, use reg above 0 or fewer components."
    )
    NOT_WEIGHTS = "{name} must be finite and non-negative, with a positive sum."
    NOT_INVERTIBLE = "{name} is singular{at}. A frame needs linearly independent axes."
    NEGATIVE = "{name} is negative{at}. Time must run forwards."
    NOT_STATIONARY = (
        "A stationary start needs every eigenvalue of A inside the unit circle, and A has a unit "
        'or explosive root. Start those states with P0="diffuse" or kf.Prior(diffuse=...).'
    )
    COUPLED = (
        "A carries other states into those that P0 marks stationary, so they have no stationary "
        "distribution of their own. Mark them diffuse, or give them a covariance."
    )
    SINGULAR = (
        "The innovation covariance is singular to working precision{at}. Either the model "
        "predicts a measurement exactly (give it noise in R, or mark it missing), or a huge "
        f'variance has swamped the rest (use P0="diffuse", or {_FLOAT64}).'
    )
    PRECISION = (
        "The floating-point precision is too low for {name}{at}: rounding it loses as much as "
        f"the noise that the model allows. Subtract an origin near the data, or {_FLOAT64}."
    )
    OVERFLOW = (
        "The numbers overflowed{at}. Look for an explosive transition, rescale the data, or "
        f"{_FLOAT64}."
    )
    NOT_PARALLEL = (
        "The parallel method lost its accuracy{at}: H W Q W'H' + U R U' is singular, or the "
        'problem is too stiff. Use method="sequential".'
    )
    DIFFUSE = (
        "The data leave a diffuse state unknown{at}, so it has no distribution to draw from. "
        "Give it a proper prior, or more data."
    )
    OUT_OF_RANGE = (
        "The model's time-varying arrays have no row{at}. Make them longer, or pass this step's "
        "arrays as keywords."
    )
    NO_DATA = (
        "z has too few measurements. A fit needs one for each diffuse state, and one more for "
        "each parameter. Use a longer series or a smaller model."
    )
    CONSTANT = "z is constant, so its likelihood grows without bound as the variances shrink."
    NOT_POSITIVE = "{name} must be finite and above zero{at}."
    NOT_ROTATION = "{name} scales, shears or reflects{at}. Poses need frames that only turn."
    NOT_UNIT = "{name} holds a quaternion far from unit length{at}. Check its columns."
    NOT_PHASE = "{name} must lie between 0 and 1{at}: it is a share of the duration."
    CLASH = "Two exact via points fall on one step{at}. Move one, give it a cov, or use more steps."
    COLLINEAR = (
        "The floating-point precision is too low to tell the diffuse states apart: these data "
        "leave them nearly collinear. Use a longer series or fewer harmonics, centre the "
        f"regressors, give those states a proper prior, or {_FLOAT64}."
    )


# The longest name of an array that a status can hold, in bytes.
_NAME_BYTES = 20


class Status(eqx.Module, Exact):
    """Whether a computation succeeded and, if not, why and where.

    `ok` and `cause` are arrays, so they work inside `jit` and have the batch's shape after
    `vmap`. `message` is for a concrete result.

    >>> import jaxkf as kf
    >>> model = kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0=1)
    >>> status = kf.kalman_filter(model, [1.0, float("inf")], throw=False).status
    >>> bool(status.ok), kf.Cause(status.cause).name, status.message
    (False, 'INFINITE', 'z holds infinity at step 1. Mark a missing measurement with NaN.')
    """

    # See `encode`. The array's name is data so that every status has one structure, and one leaf
    # makes a call cheaper than four.
    code: Int[Array, "*batch 8"]

    @property
    def cause(self) -> Int[Array, "*batch"]:
        """A `kf.Cause` value; 0 for success."""
        return self.code[..., 0]

    @property
    def index(self) -> Int[Array, "*batch"]:
        """The step, row or component at fault, or -1 if there is none."""
        return (self.code[..., 1] - 1) * ~self.ok - 1

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """True where nothing failed."""
        return self.cause == 0

    @property
    def message(self) -> str:
        """The cause and the remedy in words; of a batch, those of its first failure."""
        return self._described()

    def _described(self, array: str | None = None) -> str:
        codes = to_host(self.code).reshape(-1, 8)
        member = int(np.argmax(codes[:, 0] != 0))
        cause, index, name, counts_steps = decode(codes[member])
        at = f" at {'step' if counts_steps else 'row'} {index}" if index >= 0 else ""
        text = cause._template.format(name=array or name, at=at)
        return f"Member {member}: {text}" if cause and self.code.ndim > 1 else text

    def __repr__(self) -> str:
        if not concrete(self.code):
            return super().__repr__()
        return "Status(ok)" if np.all(self.ok) else f"Status({self.message!r})"


def encode(cause: Cause, index: int, name: str, counts_steps: bool) -> Int[np.ndarray, " 8"]:
    """The `code` of one status: all zeros for success, and no zero for a failure.

    Statuses can then be combined entry by entry, which XLA compiles into a single kernel.
    """
    assert len(name.encode()) <= _NAME_BYTES
    letters = np.frombuffer(name.encode().ljust(_NAME_BYTES), "<i4")
    return np.array([cause, index + 2, counts_steps + 1, *letters], np.int32) * (cause != 0)


def decode(code: Int[np.ndarray, " 8"]) -> tuple[Cause, int, str, bool]:
    """The arguments that `encode` was given."""
    name = code[3:].astype("<i4").tobytes().rstrip(b" \0").decode()
    return Cause(code[0]), int(code[1] - 2 if code[0] else 0), name, bool(code[2] == 2)


def failure_at(cause: Cause, index: Any, name: str = "") -> Status:
    """A failure at `index`, or success where that is infinite.

    The index counts the rows of the array that is named, or else the steps of a filter.
    """
    index = jnp.broadcast_to(index, 8)
    return at_index(Status(jnp.isfinite(index) * encode(cause, 0, name, not name)), index)


def at_index(status: Status, index: Any) -> Status:
    """The same failure, at another row or step."""
    moved = (np.arange(8) == 1) & (status.code != 0)
    return Status(jnp.where(moved, jnp.int32(index) + 2, status.code))


def in_steps(status: Status) -> Status:
    """The status of an array whose rows are time steps, so that its message calls them that."""
    return Status(jnp.where((np.arange(8) == 2) & (status.code != 0), 2, status.code))


def failure(cause: Cause, bad: Bool[Array, "*rows"], name: str = "") -> Status:
    """A failure if `bad` holds anywhere; its first axis, if any, gives the position."""
    if bad.ndim == 0:
        return Status(jnp.where(bad, encode(cause, -1, name, not name), 0))
    rows = jnp.expand_dims(jnp.arange(len(bad), dtype=float), range(1, bad.ndim))
    return failure_at(cause, jnp.where(bad, rows, jnp.inf).min(initial=jnp.inf), name)


def first_failure(*statuses: Status) -> Status:
    """The first of the statuses that is a failure, or success. A batch is taken in its order."""
    first = jnp.zeros(8, jnp.int32)
    for code in (status.code for status in reversed(statuses)):
        if code.ndim > 1:
            # A sum and not an index, which would gather a sharded batch.
            chosen = jnp.arange(code.size // 8) == jnp.argmax(code[..., 0] != 0)
            code = (code.reshape(-1, 8) * chosen[:, None]).sum(0, dtype=jnp.int32)
        first = jnp.where(code != 0, code, first)
    return Status(first)


def together(*checked: tuple[Any, Status]) -> tuple[list[Any], Status]:
    """The arrays that some checks gave back, and their first failure."""
    return [array for array, _ in checked], first_failure(*(status for _, status in checked))


def nan_unless[T](ok: Bool[Array, "..."], tree: T) -> T:
    """The tree, with NaN for its floating numbers unless `ok`."""

    def blank(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf
        blanked = jnp.where(ok, leaf, jnp.nan)
        if jnp.ndim(ok) or not tuning.should_blank_in_place(leaf.size):
            return blanked
        return with_derivative(only_if(~ok, lambda a: a * jnp.nan, leaf), blanked)

    return jax.tree.map(blank, tree)


def raise_failure(status: Status, throw: bool = True, *, array: str | None = None) -> None:
    """Raise a failure, unless told not to or under a transformation. `array` renames its array."""
    if throw and not transformed() and to_host(status.code)[..., 0].any():
        raise NumericalError(status._described(array))


def value_or_raise[T](result: tuple[T, Status], throw: bool) -> T:
    """The value that a compiled function returned beside its status. A failure may be raised."""
    raise_failure(result[1], throw)
    return result[0]
