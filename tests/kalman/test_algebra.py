"""Our own primitives and the parallel scan, against JAX's operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxkf as kf
from jaxkf.core.linalg import mm
from jaxkf.core.status import nan_unless
from jaxkf.kalman.solvers.parallel import Parallel

SHAPES = [
    ((3, 4, 1), (4, 2, 1)),
    ((5, 3, 4, 1), (4, 2, 6)),
    ((2, 1, 3, 4, 6), (5, 4, 1, 1)),
    ((21, 20, 1), (20, 3, 2)),
    ((13, 12, 1), (2, 12, 1, 1)),
    ((2, 37, 3), (2, 37, 3, 3)),
    ((2, 37, 3), (37, 1, 3)),
    ((2, 37, 1), (2, 37, 3, 1)),
]


def plain(a, b):
    return jnp.einsum("...ijl,...jkl->...ikl", a, b)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_each_way_to_multiply_has_the_value_and_derivatives_of_einsum(platform):
    rng = np.random.default_rng(0)
    pairs = [[rng.normal(size=shape) for shape in shapes] for shapes in SHAPES]

    def everything(product, a, b):
        gradient = jax.grad(lambda a, b: (product(a, b) ** 2).sum(), (0, 1))
        many = jax.vmap(product, (-1, None))(jnp.stack([a, 2 * a], -1), b)
        return product(a, b), jax.jvp(gradient, (a, b), (a, -b)), many

    with kf.tuned_for(platform):
        ours, theirs = (
            jax.jit(lambda pairs, f=f: [everything(f, *pair) for pair in pairs])(pairs)
            for f in (mm, plain)
        )
    for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("steps, reverse", [(1, False), (16, True), (83, False), (273, True)])
def test_prefixes_match_the_associative_scan(steps, reverse):
    turns = np.linalg.qr(np.random.default_rng(steps).normal(size=(steps, 3, 3)))[0][..., None]
    ours, theirs = (
        jax.jit(lambda turns, scan=scan: scan(plain, turns, reverse))(turns)
        for scan in (Parallel().prefixes, lax.associative_scan)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_the_parallel_program_does_not_grow_with_the_series():
    model = kf.StateSpaceModel(A=np.eye(2), H=np.ones((1, 2)), Q=np.eye(2), R=1.0, P0=np.eye(2))
    run = jax.jit(lambda z: kf.log_likelihood(model, z, method="parallel"))
    short, long = (run.lower(np.zeros(T)).as_text().count("\n") for T in (1000, 1_000_000))
    assert long < 1.1 * short


def test_a_product_works_inside_shard_map():
    a, b = np.random.default_rng(0).normal(size=(2, 4, 3, 3, 1))
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
    split = jax.shard_map(mm, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
    ours, theirs = (jax.grad(lambda a, f=f: (f(a, b) ** 2).sum())(a[0]) for f in (split, plain))
    np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_a_large_infinite_variance_stays_so_under_a_derivative():
    flat = jnp.full(2**18, jnp.inf)
    value, slope = jax.jvp(lambda a: nan_unless(jnp.array(True), a), (flat,), (jnp.ones(2**18),))
    assert np.isinf(value).all() and (slope == 1).all()
