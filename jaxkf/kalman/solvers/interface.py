"""What a solver is, and what it is asked.

A `Query` says what is wanted: the filter's moments, the smoother's, or the gradient. A `Solver`
answers any query. It is either a `Recursion`, which runs the step over time, or it changes the
problem and passes it to a solver in one of its fields. Both are frozen dataclasses with no arrays.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from jaxkf.core.linalg import Matrix, mm
from jaxkf.kalman import recurrences
from jaxkf.kalman.accuracy import Accuracy, rounding_floor
from jaxkf.kalman.matrices import dense
from jaxkf.kalman.problem import Likelihood, Steps
from jaxkf.kalman.recurrences import lanes_of, widen
from jaxkf.kalman.step import Cov, Gain, Moments, as_mean, update_mean

Answer = tuple[Likelihood, Any]
"""The log-likelihood, and whatever else a query asks for."""
Keep = Callable[[Cov, Gain], Any]
"""Picks what a query needs of the predicted covariances and the gains of some steps."""


class Means(NamedTuple):
    """The mean half of some steps."""

    predicted: Matrix
    filtered: Matrix
    e: Matrix
    """The whitened innovations."""


class History(NamedTuple):
    """What a forward pass leaves, with a row for each step."""

    accuracy: Accuracy
    kept: Any
    """What the query's `Keep` picked."""
    means: Means
    private: Any = None
    """Anything that the solver needs for its own backward pass."""


class Halves(NamedTuple):
    """A pass over time, as two functions of a block of steps, and the moments that it starts at."""

    covariances: Callable[[Cov, Any], tuple[Cov, Any]]
    """Takes P and a block. Gives the next P and a table, which depend on no measured value."""
    means: Callable[[Matrix, Any, Any], tuple[Matrix, Any]]
    """Takes x, a block and its table. Gives the next x and the block's outputs. In a backward
    pass it is a pytree, whose leaves are any other arrays that it reads."""
    start: Moments


class Query(abc.ABC):
    """What is wanted of a solver."""

    needs_every_step: ClassVar[bool] = True
    """Whether the steps after the last measurement have a part in the answer."""

    @abc.abstractmethod
    def answer(self, solver: "Recursion", steps: Steps, start: Moments) -> Answer:
        """Run the solver's passes over dense steps."""

    def history_size(self, n: int, m: int) -> int:
        """The numbers of each step that a solver could compute again instead of keeping."""
        return 0

    def under_derivative(self) -> "Query":
        """The query to ask when the answer will be differentiated."""
        return self

    def through_collapse(self, collapse: Any, solve: Callable[["Query"], Answer]) -> Answer:
        """The answer for a wide panel, given its `Collapse` and a way to solve that."""
        return solve(self)


class Solver(abc.ABC):
    """A way to answer queries. All give the same answers, to rounding."""

    @abc.abstractmethod
    def solve(self, query: Query, steps: Steps, start: Moments) -> Answer:
        """Answer a query. `start` is the first predicted state."""


class Recursion(Solver):
    """A solver that runs the step over time. It must give `forward`, and may replace the rest."""

    def solve(self, query: Query, steps: Steps, start: Moments) -> Answer:
        return query.answer(self, *prepared(steps, start))

    @abc.abstractmethod
    def forward(self, steps: Steps, start: Moments, keep: Keep) -> History:
        """Filter the series."""

    def backward(self, halves: Halves, steps: Steps, history: History, keep: Keep) -> Any:
        """Run the halves of `backward.py` in reverse. Gives the last r and N, and the outputs."""
        block = steps, history.kept, history.means
        N, table = halves.covariances(halves.start.P, block)
        r, outputs = halves.means(halves.start.x, block, table)
        return Moments(r, N), outputs

    def recur(
        self, F: Matrix, u: Matrix, x: Matrix, reverse: bool = False, both: bool = False
    ) -> recurrences.Ends:
        """Run a linear recurrence, such as those of the means, and of r and N."""
        return recurrences.recur(F, u, x, reverse, both)

    def accumulate(self, combine: Callable[[Any, Any], Any], nothing: Any, steps: Any) -> Any:
        """The total after each step, of a `combine` that is associative and starts at `nothing`."""
        return recurrences.scan(lambda total, now: (combine(total, now),) * 2, nothing, steps)[1]

    def means(self, x: Matrix, steps: Steps, factors: "Factors") -> tuple[Matrix, Means]:
        """The mean half of some steps, given their gains; and first the mean after them."""
        K, V, G, F = factors
        last, predicted = self.recur(F, as_mean(mm(G, steps.y) + steps.c, x), x)
        return last, Means(predicted, *update_mean(predicted, steps.H, steps.y, K, V))


def prepared(steps: Steps, start: Moments) -> tuple[Steps, Moments]:
    """Dense steps, and a start with the lanes that each half of the recursion will have."""
    P = widen(start.P, lanes_of(start.P, steps.covariance_inputs))
    return dense(steps), Moments(widen(start.x, lanes_of(start, steps)), P)


class Factors(NamedTuple):
    """The gains, as the recurrences for the means and for the backward pass use them."""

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


def assess(steps: Steps, predicted: Cov, gain: Gain) -> tuple[Accuracy, Factors]:
    """The accuracy and the factors of some steps, from their covariance half."""
    factors = Factors.of(steps, gain.K, gain.V)
    floor = rounding_floor(predicted, steps.A, factors.F, steps.observed).max(0, keepdims=True)
    return Accuracy(gain.pivots, floor, jnp.zeros_like(gain.pivots[:, :1])), factors
