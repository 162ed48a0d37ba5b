"""The forward pass: covariances and gains first, then the means."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxkf.core import tuning
from jaxkf.core.linalg import Matrix, diagonal, mm, square_root, tr
from jaxkf.core.precision import eps
from jaxkf.kalman import blocks
from jaxkf.kalman.health import Health, rounding, worst
from jaxkf.kalman.parallel import filtered_covariances
from jaxkf.kalman.problem import Steps
from jaxkf.kalman.recurrences import lanes_of, recur, scan, shift, widen
from jaxkf.kalman.start import Moments, in_last_column
from jaxkf.kalman.step import Covariance, Update, predict, update


class Factors(NamedTuple):
    """What the means need of the covariances."""

    K: Matrix
    V: Matrix
    G: Matrix
    """A K, which carries an innovation into the next prediction."""
    F: Matrix
    """A − G H, which carries an error into the next prediction."""

    @staticmethod
    def of(steps: Steps, K: Matrix, V: Matrix) -> "Factors":
        G = mm(steps.A, K)
        return Factors(K, V, G, steps.A - mm(G, steps.H))


class Gains(NamedTuple):
    """The covariance half of a block. `first` is the predicted covariance that it began with."""

    first: Covariance
    predicted: Covariance
    filtered: Matrix
    C: Matrix
    factors: Factors
    health: Health


class Means(NamedTuple):
    """The mean half of a block."""

    predicted: Matrix
    filtered: Matrix
    e: Matrix
    """The whitened innovations."""


def covariance_inputs(steps: Steps) -> tuple[Any, ...]:
    """What the covariances depend on."""
    return steps.A, steps.Q, steps.H, steps.R, steps.observed


def _sequential(P: Covariance, steps: Steps) -> tuple[Covariance, Covariance, Update, Matrix]:
    def step(P: Covariance, now: tuple[Any, ...]) -> tuple[Covariance, tuple[Covariance, Update]]:
        A, Q, H, R, observed = now
        updated = update(P, H, R, observed)
        return predict(updated.P, A, Q), (P, updated._replace(P=Covariance(updated.P.cov)))

    last, (predicted, updated) = scan(step, P, covariance_inputs(steps))
    return last, predicted, updated, jnp.zeros_like(updated.pivots[:, :1])


def _parallel(P: Covariance, steps: Steps) -> tuple[Covariance, Covariance, Update, Matrix]:
    A, Q, H, R, observed = covariance_inputs(steps)
    filtered = filtered_covariances(P.cov, A, Q.cov, H, R.cov, observed)
    root = None if P.root is None else square_root(lax.stop_gradient(filtered))
    after = predict(Covariance(filtered, root), A, Q)
    predicted = jax.tree.map(shift, after, P)
    updated = update(predicted, H, R, observed)
    # The scan is right if one ordinary step from each of its results lands on the next.
    size = jnp.sqrt(diagonal(lax.stop_gradient(after.cov)))
    miss = jnp.abs(mm(A, updated.P.cov - filtered, tr(A)))
    wrong = ~(miss <= eps(size) ** 0.6 * size * tr(size)).all((-3, -2), keepdims=True)
    updated = updated._replace(P=Covariance(updated.P.cov))
    return jax.tree.map(lambda a: a[-1], after), predicted, updated, wrong.astype(size.dtype)


def gains(P: Covariance, steps: Steps, method: str) -> tuple[Covariance, Gains]:
    """Run the covariance recursion over a block; also gives the covariance after it."""
    if method == "guarded":
        # Chosen on values alone, so that a failed attempt puts no NaN into a derivative.
        failed = _parallel(*lax.stop_gradient((P, steps)))[-1].any()
        found = lax.cond(failed, _sequential, _parallel, P, steps)
    else:
        found = (_parallel if method == "parallel" else _sequential)(P, steps)
    last, predicted, (filtered, K, V, pivots), wrong = found
    C = mm(steps.H, predicted.cov, tr(steps.H)) + steps.R.cov
    factors = Factors.of(steps, K, V)
    health = Health(pivots, worst(rounding(predicted, steps.A, factors.F), steps.observed), wrong)
    return last, Gains(P, predicted, filtered.cov, C, factors, health)


def means(x: Matrix, steps: Steps, table: Factors, method: str) -> tuple[Matrix, Means]:
    """Run the mean recursion over a block; also gives the mean after it."""
    columns = x.shape[-2]
    drive = in_last_column(mm(table.G, steps.y) + steps.c, columns)
    last, predicted = recur(table.F, drive, x, parallel=method != "sequential")
    innovation = in_last_column(steps.y, columns) - mm(steps.H, predicted)
    return last, Means(predicted, predicted + mm(table.K, innovation), mm(table.V, innovation))


def cut(steps: Steps, method: str, fast: bool) -> Steps:
    """The steps in blocks: only the sequential fast path has more than one."""
    T = len(steps.y)
    # A step of a scalar model costs less than keeping track of blocks does.
    whole = not fast or method != "sequential" or steps.H.shape[-3:-1] == (1, 1)
    return blocks.split(steps, T if whole else blocks.block_length(T))


def repeated(steps: Steps) -> Bool[Array, " blocks"] | None:
    """Which blocks have the matrices and gaps of the one before; None if none is reused."""
    *matrices, observed = covariance_inputs(steps)
    # Skipping a block is a branch, for which an accelerator would wait on the host.
    if not tuning.loops_are_cheap() or any(leaf.ndim > 3 for leaf in jax.tree.leaves(matrices)):
        return None
    return (observed == jnp.roll(observed, 1, axis=0)).all((1, 2, 3, 4))


def forward(
    steps: Steps,
    start: Moments,
    method: str,
    of_gains: Callable[[Gains], Any],
    of_means: Callable[[Means], Any],
    merged: int | None = None,
) -> blocks.Sweep:
    """Filter steps that are cut into blocks, keeping what the two functions take of each."""

    def covariance_half(P: Covariance, block: Steps) -> tuple[Covariance, Any]:
        P, table = gains(P, block, method)
        return P, (table.factors, of_gains(table))

    def mean_half(x: Matrix, block: Steps, table: Any) -> tuple[Matrix, Any]:
        x, found = means(x, block, table[0], method)
        return x, (table[1], of_means(found))

    return blocks.sweep(
        covariance_half,
        mean_half,
        widen(start.P, lanes_of(start.P, covariance_inputs(steps))),
        widen(start.x, lanes_of(start, steps)),
        steps,
        repeated(steps),
        merged=merged,
    )
