"""Densities and statistics for covariances Λ Λ' + Ψ, at a cost that is linear in D."""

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
from jaxkf.mixture.loop import Expectation
from jaxkf.mixture.partition import Partition
from jaxkf.mixture.samples import Chunk, Samples, reduce_chunks
from jaxkf.mixture.statistics import Statistics, centre_samples, merge, normalize, outer, reciprocal

_SUBSPACE_ITERATIONS = 10
# The multiple of I that is added to each correlation matrix for the first loadings. Without it a
# loading could start at exactly zero, from where EM never moves it.
_DIAGONAL_SHIFT = 1e-3


def whiten_rows(rows: Float[Array, "K P d n"]) -> tuple[Array, Array]:
    """The matrix that makes the rows orthonormal, and the logarithm of det(rows rows').

    The matrix has a row of zeros for each row that adds nothing to those before it.
    """
    whitening, lengths = triangularize(rows[..., None], rows.shape[-2]).whitening()
    return whitening[..., 0], 2 * jnp.log(lengths).sum((-3, -2, -1))


class Woodbury(NamedTuple):
    """The inverse of Λ Λ' + Ψ by Woodbury's identity, as Ψ⁻¹ − V' V."""

    log_peaks: Float[Array, " K"]
    """The log-density of each component at its mean."""
    precisions: Float[Array, "K P D"]
    """The diagonal of Ψ⁻¹."""
    V: Float[Array, "K P d D"]
    whitening: Float[Array, "K P d d"]
    """The inverse of the Cholesky factor of I + Λ' Ψ⁻¹ Λ."""

    @staticmethod
    def of(loadings: Float[Array, "K P D d"], psi: Float[Array, "K P D"]) -> "Woodbury":
        """The inverse for these loadings Λ and this diagonal of Ψ."""
        psi = jnp.where(psi > 0, psi, 1)
        scaled = (loadings * lax.rsqrt(psi)[..., None]).mT[..., None]
        # Forming I + Λ' Ψ⁻¹ Λ would lose a weak factor beside a strong one.
        whitening, log_det = whiten_rows(join([scaled, eye(loadings.shape[-1], psi)])[..., 0])
        log_det += (jnp.log(psi) + LOG_2PI).sum(-1)
        V = whitening @ loadings.mT / psi[..., None, :]
        return Woodbury(-0.5 * log_det.sum(1), 1 / psi, V, whitening)

    @property
    def B(self) -> Float[Array, "K P d D"]:
        """The regression of the factors on a sample (63)."""
        return self.whitening.mT @ self.V

    @property
    def factor_cov(self) -> Float[Array, "K P d d"]:
        """The covariance of the factors given a sample, I − B Λ."""
        return self.whitening.mT @ self.whitening

    def fused_e_step(self, log_weights: Array, means: Array, samples: Samples) -> Expectation:
        """The E-step on the features [x, x²], which all components share; see `quadratic.py`."""
        K, P, d, D = self.V.shape
        # One product with x gives, for each component, V x and below it μ' Ψ⁻¹ x.
        scaled_means = self.precisions * means
        linear = jnp.concatenate([self.V, scaled_means[:, :, None]], 2).swapaxes(0, 1)
        origin = jnp.pad(jnp.matvec(self.V, means).swapaxes(0, 1), [(0, 0), (0, 0), (0, 1)])
        constant = log_weights + self.log_peaks - 0.5 * (scaled_means * means).sum((1, 2))
        linear, last = linear.reshape(P, -1, D), np.arange(d + 1)[:, None] == d

        def measure(chunk: Chunk) -> tuple[Array, ...]:
            squares = lax.collapse(chunk.x**2, 0, 2)
            y = (linear @ chunk.x).reshape(P, K, d + 1, -1) - origin[..., None]
            terms = jnp.where(last, y, 0.5 * y**2)
            logits = functools.reduce(jnp.add, [terms[p, :, i] for p, i in np.ndindex(P, d + 1)])
            logits += constant[:, None] - 0.5 * self.precisions.reshape(K, -1) @ squares
            h, log_density = normalize(logits)
            h *= chunk.weights
            # A second product gives Σ h V (x − μ) x', and below it Σ h x'.
            weighted = (jnp.where(last, 1, y) * h[:, None]).reshape(P, K * (d + 1), -1)
            return log_density @ chunk.weights, h.sum(-1), weighted @ chunk.x.mT, h @ squares.T

        width = P * (2 * D + 2 * K * d)
        log_likelihood, mass, cross, squares = reduce_chunks(measure, samples, width)
        share = reciprocal(mass)[:, None, None]
        cross = cross.reshape(P, K, d + 1, D).swapaxes(0, 1) * share[..., None]
        mean = cross[:, :, d]
        SV = cross[:, :, :d].mT - outer(mean, jnp.matvec(self.V, mean - means))
        variances = squares.reshape(K, P, D) * share - mean**2
        cov = jnp.concatenate([SV @ self.whitening, variances[..., None]], -1)
        return Expectation(log_likelihood, Statistics(mass, mean, cov))


def projected_statistics(B: Array, h: Float[Array, "K c"], x: Float[Array, "P D c"]) -> Statistics:
    """The statistics of a chunk, with [S B', diagonal of S] in place of S (62)."""
    mass, mean, deviations, weighted = centre_samples(h, x)
    variances = jnp.vecdot(weighted, deviations)[..., None]
    return Statistics(mass, mean, jnp.concatenate([weighted @ (B @ deviations).mT, variances], -1))


def projected_outer(B: Float[Array, "K P d D"], a: Array, b: Array) -> Array:
    """The outer product a b' in the form in which `projected_statistics` keeps S."""
    return jnp.concatenate([outer(a, jnp.matvec(B, b)), (a * b)[..., None]], -1)


def principal_loadings(
    partition: Partition, samples: Samples, d: int, variances_from: Callable[[Statistics], Array]
) -> tuple[Statistics, Float[Array, "K P D d"]]:
    """The statistics and the d principal components of each part of the samples.

    The columns are standardized by `variances_from(statistics)`. Subspace iteration needs no
    eigenvectors, so its derivative stays finite where eigenvalues repeat.
    """
    K, (P, D) = partition.K, samples.centre.shape

    def iterate(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple]:
        rows, old_std = state
        basis = whiten_rows(rows)[0] @ rows
        B = basis / old_std[..., None, :]
        statistics = reduce_chunks(
            lambda chunk: projected_statistics(B, partition(chunk), chunk.x),
            samples,
            2 * K * P * D,
            functools.partial(merge, outer=functools.partial(projected_outer, B)),
        )
        std = jnp.sqrt(variances_from(statistics))
        image = (statistics.cov[..., :-1] / std[..., None]).mT + _DIAGONAL_SHIFT * basis
        # The standard deviations start infinite, and the first pass serves only to find them.
        rows = jnp.where(jnp.isfinite(old_std[..., None, :]), image, rows)
        loadings = (Factored.of(image @ basis.mT).whitening @ image).mT * std[..., None]
        return (rows, std), (statistics, loadings)

    rows = np.random.default_rng(0).normal(size=(d, D)).astype(samples.centre.dtype)
    start = jnp.broadcast_to(rows, (K, P, d, D)), jnp.full((K, P, D), jnp.inf, rows.dtype)
    _, each_pass = lax.scan(iterate, start, length=_SUBSPACE_ITERATIONS + 1)
    return jax.tree.map(lambda a: a[-1], each_pass)
