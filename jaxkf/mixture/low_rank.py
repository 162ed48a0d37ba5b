"""Densities and moments for covariances Λ Λ' + Ψ, at a cost that is linear in D."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkf.core.gaussian import LOG_2PI
from jaxkf.core.linalg import eye, join, triangularize
from jaxkf.mixture.full import Factored
from jaxkf.mixture.moments import (
    Expectation,
    Moments,
    Product,
    centred,
    log_weights,
    merge,
    normalize,
    outer,
    reciprocal,
)
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Chunk, Samples, fold

_POWER_STEPS = 10
# Added to each correlation matrix at the start, as EM never moves a loading from exactly zero.
_LIFT = 1e-3


def _whitening(rows: Float[Array, "K P d n"]) -> tuple[Array, Array]:
    """W with W rows rows' W' = I, and the logarithm of det(rows rows')."""
    W, lengths = triangularize(rows[..., None], rows.shape[-2]).whitening()
    return W[..., 0], 2 * jnp.log(lengths).sum((-3, -2, -1))


class Woodbury(NamedTuple):
    """The inverse of Λ Λ' + Ψ, as Ψ⁻¹ − V' V."""

    log_scale: Float[Array, " K"]
    means: Float[Array, "K P D"]
    loadings: Float[Array, "K P D d"]
    precisions: Float[Array, "K P D"]
    V: Float[Array, "K P d D"]
    W: Float[Array, "K P d d"]
    """W' W is the factors' covariance given a sample, and W' V is B."""

    @staticmethod
    def of(weights: Array, means: Array, loadings: Array, psi: Array) -> "Woodbury":
        psi = jnp.where(psi > 0, psi, 1)
        white = (loadings * lax.rsqrt(psi)[..., None]).mT
        # Forming I + Λ' Ψ⁻¹ Λ would lose a weak factor beside a strong one.
        W, log_det = _whitening(join([white[..., None], eye(white.shape[-2], psi)])[..., 0])
        log_det += (jnp.log(psi) + LOG_2PI).sum(-1)
        V = W @ loadings.mT / psi[..., None, :]
        return Woodbury(log_weights(weights) - 0.5 * log_det.sum(1), means, loadings, 1 / psi, V, W)

    @property
    def B(self) -> Float[Array, "K P d D"]:
        """Eq. 63."""
        return self.W.mT @ self.V

    @property
    def cov(self) -> Float[Array, "K P d d"]:
        return self.W.mT @ self.W

    def logits(self, x: Float[Array, "P D c"]) -> Float[Array, "K c"]:
        """The logarithm of the numerator of (57), from a sum of squares so that nothing cancels."""
        d = x - self.means[..., None]
        z = self.B @ d
        left = jnp.einsum("kpd,kpdc->kc", self.precisions, (d - self.loadings @ z) ** 2)
        return self.log_scale[:, None] - 0.5 * (left + (z**2).sum((1, 2)))

    def expect(self, samples: Samples) -> Expectation:
        """The E-step on the features [x, x²], which all components share. See `quadratic`."""
        K, P, d, D = self.V.shape
        pull = self.precisions * self.means
        linear = jnp.concatenate([self.V, pull[:, :, None]], 2).swapaxes(0, 1).reshape(P, -1, D)
        origin = jnp.matvec(self.V, self.means).swapaxes(0, 1)[..., None]
        constant = self.log_scale - 0.5 * (pull * self.means).sum((1, 2))

        def measure(chunk: Chunk) -> tuple[Array, ...]:
            squares = lax.collapse(chunk.x**2, 0, 2)
            products = (linear @ chunk.x).reshape(P, K, d + 1, -1)
            last = np.arange(d + 1)[:, None] == d
            y = products - jnp.pad(origin, [(0, 0), (0, 0), (0, 1), (0, 0)])
            terms = jnp.where(last, y, 0.5 * y**2)
            logits = functools.reduce(jnp.add, [terms[p, :, i] for p, i in np.ndindex(P, d + 1)])
            logits += constant[:, None] - 0.5 * self.precisions.reshape(K, -1) @ squares
            h, log_density = normalize(logits)
            h *= chunk.weights
            weighted = (jnp.where(last, 1, y) * h[:, None]).reshape(P, K * (d + 1), -1)
            return log_density @ chunk.weights, h.sum(-1), weighted @ chunk.x.mT, h @ squares.T

        log_likelihood, mass, cross, squares = fold(measure, samples, P * (2 * D + 2 * K * d))
        share = reciprocal(mass)[:, None, None]
        cross = cross.reshape(P, K, d + 1, D).swapaxes(0, 1) * share[..., None]
        mean = cross[:, :, d]
        SV = cross[:, :, :d].mT - outer(mean, jnp.matvec(self.V, mean - self.means))
        variances = squares.reshape(K, P, D) * share - mean**2
        cov = jnp.concatenate([SV @ self.W, variances[..., None]], -1)
        return Expectation(log_likelihood, Moments(mass, mean, cov))


def projected(h: Float[Array, "K c"], x: Float[Array, "P D c"], B: Array) -> Moments:
    """The moments of a chunk, with S B' and the diagonal of S in place of S (62)."""
    mass, mean, d, shared = centred(h, x)
    variances = jnp.vecdot(shared, d)[..., None]
    return Moments(mass, mean, jnp.concatenate([shared @ (B @ d).mT, variances], -1))


def projected_product(B: Float[Array, "K P d D"]) -> Product:
    """The product in the form that `projected` gives."""
    return lambda a, b: jnp.concatenate([outer(a, jnp.matvec(B, b)), (a * b)[..., None]], -1)


def principal_loadings(
    divide: Partition, samples: Samples, d: int, scales: Callable[[Moments], Array]
) -> tuple[Moments, Float[Array, "K P D d"]]:
    """Each share's moments and leading components, with columns measured in the given variances.

    Subspace iteration needs no eigenvectors, so repeated eigenvalues do its derivative no harm.
    """
    K, (P, D) = divide.K, samples.centre.shape

    def iterate(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple]:
        rows, std = state
        basis = _whitening(rows)[0] @ rows
        B = basis / std[..., None, :]
        moments = fold(
            lambda chunk: projected(divide(chunk), chunk.x, B),
            samples,
            2 * K * P * D,
            functools.partial(merge, product=projected_product(B)),
        )
        new = jnp.sqrt(scales(moments))
        image = (moments.cov[..., :-1] / new[..., None]).mT + _LIFT * basis
        # The first pass only finds the scales.
        rows = jnp.where(jnp.isfinite(std[..., None, :]), image, rows)
        loadings = (Factored.of(image @ basis.mT).W @ image).mT * new[..., None]
        return (rows, new), (moments, loadings)

    rows = np.random.default_rng(0).normal(size=(d, D)).astype(samples.centre.dtype)
    start = jnp.broadcast_to(rows, (K, P, d, D)), jnp.full((K, P, D), jnp.inf, rows.dtype)
    return jax.tree.map(lambda a: a[-1], lax.scan(iterate, start, length=_POWER_STEPS + 1)[1])
