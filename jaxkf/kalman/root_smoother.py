"""A smoother whose values and derivatives stay accurate where the usual backward pass cancels.

The usual pass subtracts from the filtered covariance, which fails where that is many orders
wider than the smoothed one: under a large prior, or late in a long gap. This one differs twice.

It writes each prediction error as S ε, where S comes from a square-root filter, so that the
covariance P of ε is about the identity. Any regular S gives the same answer. So S is made regular
by a little extra noise and takes no derivative from Q, R or P0, whose roots have none where they
are singular. P, which sees the model's own noises, carries those derivatives.

And it only adds covariances, as Joseph's form does. The score of the measurements from step t on
is r = N ε + ρ, where ρ is independent of ε and has covariance M. The smoothed error is ε − P r,
and its covariance is Γ P Γ' + P M P with Γ = I − P N.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkf.core.fast_primal import fast_primal
from jaxkf.core.linalg import Matrix, eye, join, mm, squares, symmetric, tr, triangularize, whiten
from jaxkf.core.precision import eps
from jaxkf.kalman.matrices import BlockDiagonal, dense
from jaxkf.kalman.model import StateSpaceModel, prior_of
from jaxkf.kalman.prior import natural_scale
from jaxkf.kalman.problem import Problem, Steps
from jaxkf.kalman.recurrences import recur, scan
from jaxkf.kalman.step import Cov, as_mean, innovation


class _Link(NamedTuple):
    """One step in whitened coordinates, with u for its measurement and process noises.

    The whitened innovation is e = H ε + D u, and the next error is F ε + B u.
    """

    S: Matrix
    P: Matrix
    H: Matrix
    D: Matrix
    F: Matrix
    B: Matrix
    noise: Matrix
    """The covariance of u."""


def smooth_by_roots(model: StateSpaceModel, z: Array) -> tuple[Matrix, Matrix, Matrix, Matrix]:
    """The smoothed means, covariances and lag-one covariances, and the whitened innovations.

    All are given the unknown starting values.
    """
    steps, start, system, _, _ = Problem.of(model, z, roots=True)
    (A, _, Q), P0, identity = system.first, system.prior.P, eye(len(start.x), z)
    scale = natural_scale(system.transition, system.measurement)
    # The first covariance is passed as terms, since their sum would round away the small ones.
    terms = [(A, P0), (identity, Q)] if prior_of(model).at == "before" else [(identity, P0)]
    if system.scales.diffuse.any():
        root = identity * scale * system.scales.diffuse[:, None]
        terms.append((identity, Cov(root**2, root)))
    return _smooth(dense(steps), start.x, terms, scale)


def _regular(rows: Matrix, scale: Matrix) -> Matrix:
    """A diagonal root of extra noise, just enough to keep the rows independent after rounding."""
    size = jnp.sqrt(squares(lax.stop_gradient(rows))) + lax.stop_gradient(scale)
    return eps(rows) ** 0.75 * size * eye(len(rows), rows)


def _mapped(inverse: Matrix, root: Matrix, cov: Matrix, fast: bool) -> Matrix:
    """The covariance in whitened coordinates. Taken from the root, it stays singular."""
    mapped = mm(inverse, root)
    value = mm(mapped, tr(mapped))
    return value if fast else value + mm(inverse, cov - lax.stop_gradient(cov), tr(inverse))


def _first(terms: list[tuple[Matrix, Cov]], scale: Matrix, fast: bool) -> tuple[Matrix, Matrix]:
    """S and P of the first step, whose covariance is the sum of A C A' over the terms (A, C)."""
    terms = [(A, C._replace(root=lax.stop_gradient(C.root))) for A, C in terms]
    rows = join([mm(A, C.root) for A, C in terms])
    factor = triangularize(join([rows, _regular(rows, scale)]), len(rows))
    inverse = factor.whitening()[0]
    P = sum(_mapped(mm(inverse, A), C.root, C.cov, fast) for A, C in terms)
    return factor.L, jnp.asarray(P)


@fast_primal
def _smooth(
    steps: Steps, x: Matrix, terms: list[tuple[Matrix, Cov]], scale: Matrix, *, fast: bool
) -> tuple[Matrix, Matrix, Matrix, Matrix]:
    m, n = steps.H.shape[-3:-1]
    identity = eye(n, x)

    def forward(carry: tuple[Matrix, Matrix], now: Any) -> tuple[tuple[Matrix, Matrix], Any]:
        (S, P), (A, Q, H, R, observed) = carry, now
        Q, R = (noise._replace(root=lax.stop_gradient(noise.root)) for noise in (Q, R))
        # The measurement and the next state together, as maps of ε and of the noises.
        loading = mm(join([observed * H, A], -3), S)
        extra = _regular(join([loading[m:], Q.root]), scale)
        extra = join([jnp.zeros((m, n, 1), S.dtype), extra], -3)
        root = BlockDiagonal((observed * R.root, Q.root)).dense()
        factor = triangularize(join([loading, root, extra]), m + n)
        inverse = factor.whitening()[0]
        loading = mm(inverse, loading)
        cov = BlockDiagonal((observed * R.cov * tr(observed), Q.cov)).dense()
        noise = _mapped(inverse, root, cov, fast)
        joint = mm(loading, P, tr(loading[:m])) + noise[:, :m]
        # What is left to whiten and to condition on is slight, but it has a derivative.
        V = whiten(joint[:m] + eye(m, P) * (1 - observed))[0]
        gain = mm(joint[m:], tr(V), V)
        B, D = join([-gain, identity]), join([V, jnp.zeros((m, n, 1), P.dtype)])
        F, S_next = mm(B, loading), factor.L[m:, m:]
        P_next = symmetric(mm(F, P, tr(F)) + mm(B, noise, tr(B)))
        G = mm(factor.L[m:, :m] + mm(S_next, gain), inverse[:m, :m])
        link = _Link(S, P, mm(V, loading[:m]), D, F, B, noise)
        return (S_next, P_next), (link, G, mm(V, inverse[:m, :m]))

    def backward(later: tuple[Matrix, ...], link: _Link) -> tuple[tuple[Matrix, ...], Any]:
        (N_next, M_next, of_error_next, of_score_next), (S, P, H, D, F, B, noise) = later, link
        FN = mm(tr(F), N_next)
        N, U = mm(tr(H), H) + mm(FN, F), mm(tr(H), D) + mm(FN, B)
        MF, noise_U = mm(M_next, F), mm(noise, tr(U))
        M = mm(U, noise_U) + mm(tr(F), MF)
        # In the model's coordinates, the smoothed error is of_error ε − of_score ρ.
        of_score = mm(S, P)
        of_error = S - mm(of_score, N)
        with_error = mm(P, tr(of_error))
        cov = symmetric(mm(of_error, with_error) + mm(of_score, M, tr(of_score)))
        with_next = mm(F, with_error) - mm(B, mm(noise_U, tr(of_score)))
        cross = mm(of_error_next, with_next) + mm(of_score_next, MF, tr(of_score))
        return (N, M, of_error, of_score), (cov, cross, of_score)

    # Room for what a derivative keeps of each step is made even when this smoother is not
    # needed, so the steps are computed again instead.
    lean = (lambda step: step) if fast else lambda step: jax.checkpoint(step, prevent_cse=False)
    links, G, V = scan(lean(forward), _first(terms, scale, fast), steps.covariance_inputs)[1]
    cov, cross, of_score = scan(lean(backward), (0 * identity,) * 4, links, reverse=True)[1]

    def predict(x: Matrix, now: Any) -> tuple[Matrix, tuple[Matrix, Matrix]]:
        A, c, H, y, G, V = now
        nu = innovation(x, H, y)
        return mm(A, x) + as_mean(c, x) + mm(G, nu), (x, mm(V, nu))

    predicted, e = scan(predict, x, (steps.A, steps.c, steps.H, steps.y, G, V))[1]
    drive = mm(tr(links.H), e)
    later = recur(links.F, drive, jnp.zeros_like(x), reverse=True)[1]
    return predicted + mm(of_score, drive + mm(tr(links.F), later)), cov, cross, e
