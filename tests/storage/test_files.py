"""Saving and loading, the files of every format so far, and files that are not ours."""

import dataclasses
import datetime
import enum
import json
from pathlib import Path

import dateutil.tz
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from dense import close
from models import CV
from pandas.tseries.holiday import USFederalHolidayCalendar
from pandas.tseries.offsets import CustomBusinessDay
from storage.examples import EXAMPLES, NILE, START, build

import jaxkf as kf
from jaxkf.data.labels import Labels
from jaxkf.data.time_axis import following
from jaxkf.storage import schema

FORMAT_1, FORMAT_2 = map(Path(__file__).with_name, ("format_1", "format_2"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def again(path, obj, **options):
    kf.save(path, obj)
    return kf.load(path, **options)


def identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["models", "em", "skill"])
def test_arrays_come_back_bit_for_bit_and_every_format_opens(path, name, folder):
    made, old = EXAMPLES[name](), kf.load(folder / f"{name}.safetensors")
    identical(again(path, made), made)
    assert jax.tree.structure(old) == jax.tree.structure(made)
    close(old, made, 1e-6)


def metadata(path):
    with safetensors.safe_open(path, "numpy") as opened:
        return opened.metadata()


def test_todays_code_writes_the_files_of_format_2(path):
    for old in FORMAT_2.iterdir():
        kf.save(path, kf.load(old))
        assert metadata(path) == metadata(old), old.name


def test_renaming_a_class_and_its_fields_changes_no_file(path, monkeypatch):
    class Renamed(eqx.Module):
        sigmas: object
        centres: object
        weights: object

    kind = schema.by_fields(Renamed, "weights", means="centres", covs="sigmas")
    monkeypatch.setitem(schema.KINDS, "GMM", kind)
    for folder in FORMAT_1, FORMAT_2:
        loaded = kf.load(folder / "models.safetensors")
        assert type(loaded["gmm"]) is Renamed
        close(loaded["gmm"].centres, EXAMPLES["models"]()["gmm"].means)
    kf.save(path, loaded)
    assert metadata(path) == metadata(FORMAT_2 / "models.safetensors")


def test_renumbering_the_causes_changes_no_file(path, monkeypatch):
    z = np.array([[1.0, 2.0], [1.0, np.inf], [3.0, 4.0]])
    status = jax.vmap(lambda z: kf.kalman_filter(CV, z).status)(z)
    state = kf.update(CV, kf.initial_state(CV), np.inf, throw=False)
    identical(again(path, [status, state]), [status, state])
    renumbered = enum.IntEnum("Cause", [cause.name for cause in kf.Cause][::-1])
    monkeypatch.setattr(schema, "Cause", renumbered)
    status, state = kf.load(path)
    assert [renumbered(cause).name for cause in status.cause] == ["OK", "INFINITE", "OK"]
    assert renumbered(state.status.cause).name == "INFINITE"
    assert renumbered(kf.load(FORMAT_1 / "em.safetensors").status.cause).name == "OK"


@pytest.mark.parametrize("name", sorted(schema.KINDS.keys() - {"Status", "Constant", "FitResult"}))
def test_the_schema_lists_every_field(name):
    cls, write, _ = schema.KINDS[name]
    fields = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
    read = set()

    class Recorder:
        def __getattr__(self, field):
            read.add(field)
            return np.zeros(2)

    write(Recorder())
    assert read >= set(fields)


def answers(result):
    trees = result.model, result.params, result.std_errors, result.on_boundary, result.final_state
    return trees, result.aic, result.bic, result.residuals, result.forecast(3).to_frame().to_numpy()


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
def test_a_fit_keeps_its_errors_labels_and_forecasts(path, folder):
    made = EXAMPLES["fit"]()
    identical(answers(again(path, made)), answers(made))
    old = kf.load(folder / "fit.safetensors")
    close(answers(old), answers(made), 1e-6)
    assert old.summary() == made.summary() and str(old.forecast(1).to_frame().index[0]) == "1971"
    close(old.final_state.mean, np.array([798.37]), 1e-5)
    close(old.apply(NILE[::-1].to_numpy()).log_likelihood, made.log_likelihood, 1e-6)


@pytest.mark.slow
def test_a_fit_of_ones_own_function_says_what_it_needs(path):
    made, bare = EXAMPLES["own_fit"](), kf.load(FORMAT_1 / "own_fit.safetensors")
    close(answers(bare)[1:], answers(made)[1:], 1e-6)
    close(bare.std_errors.arrays[".level"], made.std_errors.level, 1e-6)
    with pytest.raises(ValueError, match="spec="):
        bare.apply(NILE)
    with pytest.raises(ValueError, match="params="):
        again(path, bare, spec=build)
    with pytest.raises(ValueError, match="not the model that was fitted"):
        kf.load(path, spec=lambda p: build(p).replace(A=0.5), params=START)
    whole = kf.load(path, spec=build, params=START)
    close((whole.params.level, whole.apply(NILE).aic), (made.params.level, made.aic), 1e-6)


DAYS = pd.date_range("2020-03-27", periods=5)
SUNDAY_TO_THURSDAY = np.busdaycalendar("1111001", ["2020-01-09"])
INDEXES = [
    DAYS.tz_localize("Europe/Paris"),
    DAYS.as_unit("s").rename("day"),
    pd.bdate_range("2020-01-01", periods=5, freq="C", holidays=["2020-01-03"]),
    pd.date_range("2020-01-15", periods=5, freq=pd.DateOffset(months=1)),
    DAYS - DAYS[0],
    pd.period_range("2020", periods=5, freq="Q-MAR"),
    DAYS.tz_localize("UTC"),
    DAYS.tz_localize(dateutil.tz.gettz("America/New_York")),
    DAYS.tz_localize(datetime.timezone(datetime.timedelta(hours=1), "CET")),
    pd.date_range(
        "2020-01-16", periods=5, freq=CustomBusinessDay(calendar=USFederalHolidayCalendar())
    ),
    pd.date_range("2020-01-01", periods=5, freq=CustomBusinessDay(calendar=SUNDAY_TO_THURSDAY)),
    pd.date_range("2020-01-01", periods=5, freq="cbh"),
    pd.RangeIndex(3, 13, 2),
    pd.Index([0.5, 1.0]),
    pd.Index(["a", "b"]),
    pd.MultiIndex.from_product([["a"], DAYS], names=["x", "y"]),
]


def test_labels(path):
    saved = [Labels(index, ("a", 1, (2, "b"), DAYS[0], np.int64(4))) for index in INDEXES]
    for found, expected in zip(again(path, saved), saved, strict=True):
        pd.testing.assert_index_equal(found.index, expected.index, exact=True)
        assert getattr(found.index, "freq", None) == getattr(expected.index, "freq", None)
        assert found.columns == expected.columns
        assert list(map(repr, following(found.index, 400))) == list(
            map(repr, following(expected.index, 400))
        )


def test_states_tests_and_trainable_trees(path):
    model, gmm = CV.replace(P0="diffuse"), EXAMPLES["models"]()["gmm"]
    state = kf.update(model, kf.initial_state(model), 1.0)
    objects = [state, kf.innovation(model, state, 2.0), EXAMPLES["fit"]().ljung_box()]
    objects += [kf.trainable(gmm), kf.trainable(gmm, "means"), jnp.array([1.5, 3e38], jnp.bfloat16)]
    identical(loaded := again(path, objects), objects)
    onward = lambda state: kf.update(model, kf.predict(model, state), 3.0)  # noqa: E731
    identical(onward(loaded[0]), onward(state))


def test_no_flipped_bit_loads_as_something_else(path):
    gmm = kf.GMM([1.0], [[2.0]], [[[3.0]]])
    kf.save(path, gmm)
    whole = path.read_bytes()
    for bit in range(8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged|not a jaxkf file|newer"):
            kf.load(path)


def test_format_1_keeps_the_names_and_the_pairing_of_many_series():
    saved = kf.load(FORMAT_1 / "many.safetensors")
    for name, future in ("table", None), ("list", np.ones(2)):
        result, before = saved[name]
        ahead = result.forecast(2, future)
        close((ahead.mean, ahead.cov), (before.mean, before.cov))
        pd.testing.assert_frame_equal(ahead.to_frame(), before.to_frame())
    assert list(saved["table"][1].to_frame()["mean"]) == ["a", "b"]
    close(kf.unwrap(jax.tree.map(lambda a: 2 * a, saved["trainable"])).R, 15099.0)
    close(saved["track"][0].forecast(2).mean, saved["track"][1].mean)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    kf.save(path, [1.0])
    with pytest.raises(ValueError, match="function cannot be saved"):
        kf.save(path, [build])

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        kf.save(path, [2.0])
    assert kf.load(path) == [1.0] and list(path.parent.iterdir()) == [path]


def with_tree(tree, version="1"):
    return safetensors.numpy.save({}, {"jaxkf_format": version, "tree": tree})


WHOLE = (FORMAT_1 / "em.safetensors").read_bytes()
BAD = [
    ("cut short", WHOLE[:-1]),
    ("cut short", WHOLE[:100]),
    ("cut short", b""),
    ("not a jaxkf file", b"year,flow\n1871,1120\n"),
    ("not a jaxkf file", safetensors.numpy.save({"weight": np.ones(2)})),
    ("newer", with_tree("null", "3")),
    ("nested more than 64", with_tree('["list",[' * 70 + "]]" * 70)),
    ("nested more than 64", with_tree("[" * 100_000)),
    ("damaged", with_tree(json.dumps(["os.system", {"command": "true"}]))),
    ("damaged", with_tree(json.dumps(["GMM", {"weights": 1}]))),
]


@pytest.mark.parametrize("message, content", BAD, ids=range(len(BAD)))
def test_a_bad_file_says_how_it_is_bad(path, message, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        kf.load(path)
