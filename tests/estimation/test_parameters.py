"""Constraints hold for any numbers, and serve a loop of one's own."""

import jax
import numpy as np
import optax
import pytest
from dense import close, random_model
from equations import random_mixture
from models import NILE

import jaxkf as kf


def inside(coefficients):
    return (np.abs(np.roots(np.r_[1, coefficients])) < 1).all()


CONSTRAINTS = {
    "positive": (kf.Positive, [1e-9, 0, 3e7], lambda a: (a >= 0).all()),
    "bounded": (
        lambda a: kf.Bounded(a, -2, 5),
        [-2, 0.3, 4],
        lambda a: (abs(a - 1.5) <= 3.5).all(),
    ),
    "covariance": (kf.Covariance, [[1e-4, 1], [1, 1e4]], lambda a: np.linalg.det(a) > 0 < a[0, 0]),
    "ar": (kf.StationaryAR, [1.2, -0.5, 0.1], lambda a: inside(-a)),
    "ma": (kf.InvertibleMA, [1.2, 0.5], inside),
}


def shaken(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: a + 2 * rng.normal(size=np.shape(a)), tree)


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_starts_at_its_value_and_stays_valid(name):
    kind, value, valid = CONSTRAINTS[name]
    np.testing.assert_allclose(kf.unwrap(kind(value)), value, rtol=1e-12)
    assert all(valid(kf.unwrap(shaken(kind(value), seed))) for seed in range(20))


@pytest.mark.parametrize(
    "make",
    [
        lambda: kf.Positive(-1),
        lambda: kf.Bounded(2, 0, 1),
        lambda: kf.Covariance([[1, 2], [2, 1]]),
        lambda: kf.StationaryAR([0.7, 0.4]),
        lambda: kf.Free([1, 2], where=[True]),
    ],
)
def test_an_invalid_start_is_refused(make):
    with pytest.raises(ValueError, match="must|not positive"):
        make()


def descend(loss, tree, steps):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.2, steps))

    def step(carry, _):
        updates, memory = optimizer.update(
            jax.grad(lambda t: loss(kf.unwrap(t)))(carry[0]), carry[1]
        )
        return (optax.apply_updates(carry[0], updates), memory), None

    return kf.unwrap(jax.lax.scan(step, (tree, optimizer.init(tree)), length=steps)[0][0])


def test_a_loop_of_ones_own_finds_the_nile_estimates():
    tree = kf.trainable(NILE.replace(Q=1e3, R=1e3), free=("Q", "R"))
    model = descend(lambda model: -kf.log_likelihood(model, kf.datasets.nile()), tree, 500)
    close((model.A, model.Q, model.R), (1.0, 1469.18, 15098.52), 1e-4)


def test_any_numbers_give_a_valid_model():
    model, z = random_model(0)
    model = model.replace(P0=kf.Prior(kf.Diagonal([1, 2, 3]), diffuse=[True, False, False]))
    tree = kf.trainable(
        model, free=("A", "W", "Q", "H", "U", "R", "x0", "P0", "state_offset", "measurement_offset")
    )
    close(kf.unwrap(tree), model, 1e-12)
    assert np.isfinite(kf.log_likelihood(kf.unwrap(shaken(tree, 0)), z))


def test_a_mixture_reaches_the_optimum_of_em():
    x = random_mixture(1, K=2, P=1, D=2, spread=1.5)[1][:, 0]
    start = kf.GMM.init(x, n_components=2)
    tree = kf.trainable(start, free=("weights", "means", "covs"))
    found = descend(lambda model: -model.log_prob(x).mean(), tree, 500)
    close(found, kf.em(start, x, reg=0, tol=1e-13).model, 1e-4)
