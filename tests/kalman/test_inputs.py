"""Bad input, data as users hold it, and the rules for precision."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from dense import close, random_model
from models import CV, CV_Z, NILE, UNIT

import jaxkf as kf

TWO = {"H": [[1], [1]]}
BAD = {
    "Q is not positive semidefinite": (UNIT, {"Q": -0.1}, [1]),
    "P0 is not positive semidefinite": (CV, {"P0": [[1e-9, 2], [2, 1e9]]}, CV_Z),
    "Q is not positive semidefinite at step 1": (UNIT, {"Q": [[[1]], [[-1]]]}, [1, 2]),
    "R is not symmetric": (UNIT, TWO | {"R": [[1, 0.5], [0, 1]]}, [[1, 1]]),
    "z holds infinity at step 1": (UNIT, {}, [1, np.inf]),
    "A holds NaN": (UNIT, {"A": np.nan}, [1]),
    "singular to working precision at step 0": (UNIT, {"Q": 0, "R": 0, "P0": 0}, [1]),
    "overflowed": (UNIT, {"A": 1e200}, [1, 2]),
    r"Q must have shape \(2, 2\).*a scalar": (CV, {"Q": 1}, CV_Z),
    "kf.Diagonal": (CV, {"Q": [1, 1]}, CV_Z),
    r"H must have shape \(2, 2\)": (CV, {"H": [[1], [0]]}, CV_Z),
    "R varies in time, so it must have 3 rows": (CV, {"R": np.ones((4, 1, 1))}, CV_Z),
    r"z must have shape \(T, 2\)": (UNIT, TWO | {"R": np.eye(2)}, [1, 2]),
    "z has no rows": (UNIT, {}, []),
    "z must be a rectangular array": (UNIT, {}, ["1", "x"]),
    '"diffuse" or "stationary"': (UNIT, {"P0": "flat"}, [1]),
    "needs cov=": (CV, {"P0": kf.Prior(diffuse=[True, False])}, CV_Z),
}


@pytest.mark.parametrize("message", BAD)
def test_errors_name_the_cause(message):
    model, changes, z = BAD[message]
    with pytest.raises(ValueError, match=message):
        kf.log_likelihood(model.replace(**changes), z)


def test_shapes_that_look_alike_have_one_meaning():
    """With T = n = m, a 2-D array is still a constant matrix, and an offset varies by row."""
    model, z = random_model(0, n=3, m=3, T=3, w=3, varying=("state_offset",))
    tiled = model.replace(Q=np.stack([model.Q] * 3), H=np.stack([model.H] * 3))
    close(kf.kalman_filter(model, z), kf.kalman_filter(tiled, z), 1e-12)


def test_failure_is_data_without_throw_and_under_jit():
    bad = UNIT.replace(Q=-0.1)
    for result in (
        kf.kalman_filter(bad, [1], throw=False),
        jax.jit(kf.kalman_filter)(bad, np.ones(1)),
    ):
        assert result.status.cause == kf.Cause.NOT_SEMIDEFINITE and "Q" in result.status.message
        assert np.isnan(result.mean).all() and np.isnan(result.log_likelihood)


@pytest.mark.parametrize(
    "spoil",
    [{"Q": -np.eye(2)}, {"A": np.full((3, 3), np.nan)}, {"A": 1e200 * np.eye(3)}],
    ids=["no covariance", "NaN", "overflow"],
)
def test_a_bad_member_leaves_the_others_and_a_shared_gradient_whole(spoil):
    model, z = random_model(1)
    batch = jax.tree.map(lambda *a: jnp.stack(a), model, model.replace(**spoil))
    values, gradient = _masked_total(model.R, batch, z)
    assert np.isnan(values[1])
    close((values[0], gradient), _single(model.R, model, z))


@jax.jit
def _single(R, model, z):
    return jax.value_and_grad(lambda R: kf.log_likelihood(model.replace(R=R), z))(R)


@jax.jit
def _masked_total(R, batch, z):
    def values(R):
        return jax.vmap(lambda model: kf.log_likelihood(model.replace(R=R), z))(batch)

    return values(R), jax.grad(lambda R: jnp.nansum(values(R)))(R)


def test_data_as_users_hold_it():
    clean = np.array([1, np.nan, 4, 2])
    expected = kf.kalman_filter(CV, clean)
    for z in (
        [1, None, 4, 2],
        np.ma.masked_equal([1, -99, 4, 2], -99),
        pd.Series([1, pd.NA, 4, 2], dtype="Int64"),
        pd.DataFrame({"z": pd.array([1, None, 4, 2], dtype="Float64")}),
        np.asfortranarray(clean[:, None]),
    ):
        close(kf.kalman_filter(CV, z), expected, 1e-14)


def test_precision_follows_the_data():
    z = kf.datasets.nile()
    with jax.enable_x64(False):
        wide, narrow, on_device = (
            kf.kalman_filter(NILE, a) for a in (z, np.float32(z), jnp.asarray(z))
        )
    assert (type(wide.mean), wide.mean.dtype) == (np.ndarray, np.float64)
    assert (type(narrow.mean), narrow.mean.dtype) == (np.ndarray, np.float32)
    assert isinstance(on_device.mean, jax.Array) and on_device.mean.dtype == np.float32
    close(narrow.mean, wide.mean, 1e-6)


def test_import_changes_no_setting_and_starts_no_backend():
    script = """
import jax, warnings
before = dict(jax.config.values), list(warnings.filters)
import jaxkf
assert all(jax.config.values[name] == value for name, value in before[0].items())
assert not any("jaxkf" in repr(entry) for entry in warnings.filters)
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
