"""With other libraries, and with data as they hold it."""

import datetime
import subprocess
import sys

import jax
import numpy as np
import numpyro
import pandas as pd
import polars as pl
import pytest
from dense import close

import jaxkf as kf

LEVEL = kf.StateSpaceModel(A=1, H=1, Q=1469.1, R=15099, P0="diffuse")


@pytest.mark.slow
def test_numpyros_posterior_for_the_nile_agrees_with_the_fit():
    z, names = kf.datasets.nile(), ("level.variance", "noise.variance")

    def model():
        Q, R = (
            jax.numpy.exp(numpyro.sample(name, numpyro.distributions.Normal(8, 5)))
            for name in names
        )
        numpyro.factor("z", kf.log_likelihood(LEVEL.replace(Q=Q, R=R), z))

    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=300, num_samples=1000, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    fit = kf.fit(kf.models.local_level(), z)
    for name, draws in mcmc.get_samples().items():
        error = fit.std_errors[name] / fit.params[name]
        assert abs(np.median(draws) - np.log(fit.params[name])) < 0.3 * error
        assert 0.75 < draws.std() / error < 1.25


ELSEWHERE = """
import pathlib, sys, jax, numpy as np
jax.config.update("jax_enable_x64", True)
for path in pathlib.Path(sys.argv[1]).glob("*.program"):
    given = np.load(path.with_suffix(".npz")).values()
    program = jax.export.deserialize(bytearray(path.read_bytes()))
    np.savez(path.with_suffix(".out.npz"), *program.call(*given))
assert "jaxkf" not in sys.modules
"""


@pytest.mark.slow
def test_exported_programs_run_without_jaxkf(tmp_path):
    demos, frames = kf.datasets.simulated_reaches(count=2)
    skill, (leaves, structure) = (
        kf.learn(demos[:1], frames[:1]),
        jax.tree.flatten(kf.initial_state(LEVEL)),
    )

    def step(z, *leaves):
        state = kf.update(LEVEL, kf.predict(LEVEL, jax.tree.unflatten(structure, leaves)), z)
        return jax.tree.leaves(state)

    def reproduce(A, b):
        return jax.tree.leaves(skill.reproduce(kf.Frames(A, b)))

    programs = {step: (np.float64(1120), *leaves), reproduce: (frames[1].A, frames[1].b)}
    for function, given in programs.items():
        path = tmp_path / f"{function.__name__}.program"
        path.write_bytes(jax.export.export(jax.jit(function))(*given).serialize())
        np.savez(path.with_suffix(".npz"), *given)
    subprocess.run([sys.executable, "-c", ELSEWHERE, tmp_path], check=True)
    for function, given in programs.items():
        close(list(np.load(tmp_path / f"{function.__name__}.out.npz").values()), function(*given))


PAIR = kf.StateSpaceModel(A=0.9, H=[[1], [2]], Q=1, R=np.eye(2), P0=1)
ROWS = [[1, 2], [None, 5], [4, 4], [3, None]]
CLEAN = np.array(ROWS, float)
HELD = {
    "lists with None": ROWS,
    "masked integers": np.ma.array(np.nan_to_num(CLEAN).astype(int), mask=np.isnan(CLEAN)),
    "nullable integers": pd.DataFrame(ROWS, dtype="Int64"),
    "mixed nullable columns": pd.DataFrame(ROWS).astype({0: "Float64", 1: "Int32"}),
    "objects": pd.DataFrame(ROWS, dtype=object),
    "polars": pl.DataFrame(ROWS, ["a", "b"], orient="row"),
    "read-only": np.frombuffer(CLEAN.tobytes()).reshape(4, 2),
    "Fortran order": np.asfortranarray(CLEAN),
}


@pytest.mark.parametrize("name", HELD)
def test_data_as_users_hold_it(name):
    assert kf.log_likelihood(PAIR, HELD[name]) == kf.log_likelihood(PAIR, CLEAN)


def test_one_column_or_a_vector():
    z = CLEAN[:, 0]
    for held in z[:, None], pd.Series(z, dtype="Int64"), pd.DataFrame(z), HELD["polars"]["a"]:
        assert kf.log_likelihood(LEVEL, held) == kf.log_likelihood(LEVEL, z)


@pytest.mark.slow
def test_a_polars_table_of_series():
    table = pd.DataFrame(kf.datasets.nile().reshape(50, 2), columns=["odd", "even"])
    ours, theirs = (
        kf.fit_each(kf.models.local_level(), t)
        for t in (table, pl.DataFrame(table.to_dict("list")))
    )
    pd.testing.assert_frame_equal(
        theirs.forecast(2).to_frame(), ours.forecast(2).to_frame().reset_index(drop=True)
    )


BAD = [
    ("column 'site' does not hold numbers", pd.DataFrame({"site": ["1", "b"], "z": [1, 2]})),
    ("column 'site' does not hold numbers", pl.DataFrame({"site": ["a", "b"], "z": [1, 2]})),
    ("column 'day'", pl.DataFrame({"day": [datetime.date(2020, 1, 1)], "z": [1.0]})),
    ("column 'day'", pd.DataFrame({"day": pd.date_range("2020", periods=2), "z": 1.0})),
    ("no rows", pl.DataFrame(schema={"a": float, "b": float})),
    ("no rows", np.zeros((0, 2))),
    ("rectangular", [[1, 2], [3]]),
]


@pytest.mark.parametrize("message, held", BAD, ids=range(len(BAD)))
def test_errors_name_the_cause(message, held):
    with pytest.raises(ValueError, match=message):
        kf.log_likelihood(PAIR, held)
