"""Matrices that know their structure, and whether they vary in time.

Their arrays are laid out as `jaxkf.core.linalg` wants them: (rows, columns, lanes) if constant,
and with time first if not. A solver uses what structure it can, and asks `dense` for the rest.
"""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkf.core.linalg import Matrix, eye


class Structured(eqx.Module):
    """A matrix that stores only the entries that its structure leaves free."""

    @abc.abstractmethod
    def dense(self) -> Matrix:
        """All the entries, as one array."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        return jax.eval_shape(type(self).dense, self).shape

    @property
    def varies(self) -> bool:
        """Whether the matrix differs from step to step."""
        return any(map(varies, jax.tree.leaves(self)))


class Dense(Structured):
    """A matrix with no known structure."""

    entries: Matrix

    def dense(self) -> Matrix:
        return self.entries


class DiagonalMatrix(Structured):
    """A square matrix that is zero off its diagonal, which is stored as a column."""

    diagonal: Matrix

    def dense(self) -> Matrix:
        return eye(self.diagonal.shape[-3], self.diagonal) * self.diagonal


class BlockDiagonal(Structured):
    """Blocks along the diagonal, as a sum of components has. Each may vary in time."""

    blocks: tuple[Matrix, ...]

    def dense(self) -> Matrix:
        shapes = np.array([block.shape[-3:-1] for block in self.blocks])
        margins = np.stack([shapes.cumsum(0) - shapes, shapes.sum(0) - shapes.cumsum(0)], -1)
        pairs = zip(self.blocks, margins.tolist(), strict=True)
        padded = [jnp.pad(a, [(0, 0)] * varies(a) + margin + [(0, 0)]) for a, margin in pairs]
        return sum(padded[1:], padded[0])


def block_diagonal(blocks: list[Array]) -> Any:
    """What a model holds for these blocks (..., k, k). One alone stays a plain array."""
    blocks = [block for block in blocks if block.size]
    return BlockDiagonal(tuple(a[..., None] for a in blocks)) if len(blocks) > 1 else blocks[0]


def varies(array: Any) -> bool:
    """Whether an array has a time axis."""
    return array.ndim > 3


def dense[T](tree: T, convert: Callable[[Matrix], Array] = lambda a: a) -> T:
    """The tree with an array in place of each structured matrix."""
    structured = lambda node: isinstance(node, Structured)  # noqa: E731
    as_array = lambda node: convert(node.dense()) if structured(node) else node  # noqa: E731
    return jax.tree.map(as_array, tree, is_leaf=structured)


def plain_arrays[T](model: T) -> T:
    """The model as users see it: dense, and without lanes."""
    return dense(model, lambda a: a[..., 0])
