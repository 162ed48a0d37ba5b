"""Nothing that the caller does later changes a result, or leaves a stale one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from dense import close
from models import CV, CV_Z, NILE

import jaxkf as kf

M, Z = kf.models, kf.datasets.nile()
START = {"q": kf.Positive(1.0)}


@pytest.mark.parametrize("held", [np.array, pd.Series])
def test_a_fit_keeps_its_own_data(held):
    z = held(Z.copy())
    result = kf.fit(M.local_level(), z)
    z[:] = (z - z.mean()) / z.std()
    close(result.forecast(1).mean, np.array([[798.37]]), 1e-5)
    close(result.std_errors, kf.fit(M.local_level(), Z).std_errors)


MAKERS = {
    "model": lambda a: kf.StateSpaceModel(
        A=a, H=a, Q=kf.Diagonal(a[0]), R=a, P0=kf.Prior(a), x0=a[0]
    ),
    "replace": lambda a: CV.replace(A=a),
    "GMM": lambda a: kf.GMM(a[0], a, np.broadcast_to(a, (2, 2, 2))),
    "TPMFA": lambda a: kf.TPMFA(a[0], a[:, None], a[:, None, :, None], a[:, None]),
    "frames": lambda a: kf.Frames(a[None], a[:1]),
    "via": lambda a: kf.Via(a[0], a, a),
    "Gaussian": lambda a: kf.Gaussian(a[0], a),
    "parameters": lambda a: (kf.Free(a), kf.Fixed(a), kf.Positive(a), kf.Covariance(a)),
    "components": lambda a: M.regression(a) + M.constant_velocity(times=a[1]),
}


@pytest.mark.parametrize("name", MAKERS)
def test_an_object_keeps_its_own_arrays(name):
    array = np.array([[2.0, 0.5], [0.5, 3.0]])
    made, expected = MAKERS[name](array), MAKERS[name](array.copy())
    array[:] = -7
    close(made, expected, 0)


def test_build_is_read_at_each_fit_and_never_after():
    def build(p):
        return NILE.replace(Q=p["q"], R=R * ones)

    results, ones = [], np.ones((1, 1))
    for R in 15099.0, 100.0:  # noqa: B007
        results.append(kf.fit(build, Z, params=START))
    ones[:] = 150.99
    results.append(kf.fit(build, Z, params=START))
    close([r.params["q"] for r in results], [1469.06, 27637.5, 1469.06], 1e-5)
    ones[:] = 5
    close(results[0].forecast(2).cov, kf.forecast(NILE.replace(Q=1469.06), Z, 2).cov, 1e-5)
    close(results[0].apply(Z[:50]).model.R, np.array([[15099.0]]))


def test_a_new_function_that_computes_the_same_compiles_nothing(caplog):
    def fit(R):
        def build(p):
            A, Q = kf.discretize(0.0, None, jax.nn.softplus(p), 1.0)
            return NILE.replace(A=A, Q=Q, R=R)

        return kf.fit(build, Z, params=1000.0).model.Q

    fit(15099.0)
    with jax.log_compiles():
        close(fit(100.0), np.array([[27637.5]]), 1e-5)
    assert "Compiling" not in caplog.text


def test_numbers_inside_a_nested_function_tell_programs_apart():
    def fit(scale):
        scaled = jax.jit(lambda q: (q * np.full(3, scale)).mean() * scale)
        return kf.fit(lambda q: NILE.replace(Q=scaled(q)), Z, params=kf.Positive(1.0)).params

    close(fit(1.0), 4 * fit(2.0), 1e-6)


def test_longer_inputs_need_the_function_that_was_fitted():
    def build(p, ones):
        return NILE.replace(Q=p["q"], R=R * ones[:, None, None])

    R = 15099.0
    result = kf.fit(build, Z, params=START, inputs=np.ones(100))
    close(result.forecast(2, inputs=np.ones(102)).mean, np.full((2, 1), 798.37), 1e-5)
    R = 100.0
    with pytest.raises(ValueError, match="has changed since the fit"):
        result.forecast(2, inputs=np.ones(102))


def test_a_component_is_read_at_each_fit():
    class Walk(M.Component):
        def parameters(self, z):
            return {"variance": kf.Positive(M.step_variance(z)[0])}

        def block(self, p):
            return M.Block(np.eye(1), scale * p["variance"] * np.eye(1), np.eye(1))

    scale = 1.0
    first = kf.fit(Walk(), Z)
    scale = 10.0
    close(kf.fit(Walk(), Z).params["component.variance"], 146.918, 1e-5)
    close(Walk().model(first.params).Q, 10 * first.model.Q)
    close(first.forecast(1).cov, kf.forecast(first.model, Z, 1).cov)


def decayed(tree, loss):
    optimizer = optax.adamw(0.01, weight_decay=0.5)

    def step(carry, _):
        gradient = jax.grad(lambda tree: loss(kf.unwrap(tree)))(carry[0])
        updates, memory = optimizer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), memory), None

    return kf.unwrap(jax.lax.scan(step, (tree, optimizer.init(tree)), length=50)[0][0])


def test_weight_decay_moves_no_fixed_array():
    model, free = CV.replace(H=[[1.1, 0.3]]), {"Q": True, "H": [[False, True]]}

    def trained(model):
        return decayed(kf.trainable(model, free), lambda m: -kf.log_likelihood(m, CV_Z))

    for found, tol in (trained(model), 0), (jax.jit(trained)(model), 1e-14):
        close((found.A, found.R, found.P0, found.H[0, 0]), (model.A, model.R, model.P0, 1.1), tol)
        assert found.H[0, 1] != 0.3 and found.Q[0, 0] != 1
    gmm = kf.GMM([0.3, 0.7], [[0.0], [1.0]], [[[0.7]], [[1.3]]])
    found = decayed(kf.trainable(gmm, "means"), lambda m: -m.log_prob(jnp.ones(1)))
    close((found.weights, found.covs), (gmm.weights, gmm.covs), 0)


def test_an_optimizer_is_read_at_each_fit_and_moves_no_fixed_parameter():
    def fit(optimizer):
        params = {"noise.variance": kf.Fixed(15099.0), "level.variance": kf.Positive(1.0)}
        options = {"optimizer": optimizer, "max_iter": 400, "throw": False}
        return kf.fit(M.local_level(), Z, params=params, **options).params["level.variance"]

    def shrink(updates, params):
        """Decays the one large leaf, which is the fixed variance."""
        return jax.tree.map(lambda u, p: jnp.where(p > 1000, -0.01 * p, u), updates, params)

    optimizer = optax.chain(optax.adam(lambda _: rate), optax.stateless(shrink))
    rate = 0.0
    assert fit(optimizer) < 2
    rate = 0.05
    close(fit(optimizer), 1469.06, 1e-3)


def test_a_sum_keeps_the_parameters_that_its_terms_were_given():
    week = M.fourier(7, 1).with_params({"fourier.variance": kf.Fixed(2.0)})
    level = M.local_level().with_params({"noise.variance": kf.Fixed(3.0)})
    start = kf.unwrap((level + M.fourier(12, 1) + week).initial_params(Z[None, :, None]))
    assert (start["noise.variance"], start["fourier_2.variance"]) == (3, 2)
    assert start["fourier.variance"] != 2
    with pytest.raises(ValueError, match="Both terms of the sum set 'noise.variance'"):
        level + week.with_params({"noise.variance": kf.Fixed(4.0)})
