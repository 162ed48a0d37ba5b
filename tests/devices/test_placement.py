"""Work runs where it is fastest, is tuned for that device, and fits in its memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dense import close, random_model

import jaxkf as kf
from jaxkf.core import devices, tuning
from jaxkf.core.precision import compiled

needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
rng = np.random.default_rng(0)
WALKS = rng.normal(size=(40, 30, 1)).cumsum(1) + rng.normal(size=(40, 30, 1))


@compiled
def tuned_for_cpu(*_):
    return jnp.array(devices.platform() == "cpu")


@needs_gpu
def test_a_job_runs_where_it_is_fastest():
    small, large, cpu = np.zeros(10), np.zeros(devices.LARGE_JOB), jax.devices("cpu")[0]
    with jax.default_device(None):
        assert tuned_for_cpu(small) and not tuned_for_cpu(large)
        assert tuned_for_cpu(random_model(0, n=8)[0], large) != devices.kernels_are_proven()
        assert tuned_for_cpu(random_model(0, n=30)[0], large)
        assert not tuned_for_cpu(jnp.zeros(10))
        on_cpu = tuned_for_cpu(jax.device_put(large, cpu))
        assert on_cpu and on_cpu.devices() == {cpu}
    with jax.default_device(cpu):
        assert tuned_for_cpu(large)
    with jax.default_device(jax.devices()[0]):
        assert not tuned_for_cpu(small)


@needs_gpu
def test_a_program_tuned_for_the_gpu_is_still_right_on_the_cpu():
    given, run = random_model(0), jax.jit(jax.value_and_grad(kf.log_likelihood))
    close(run(*jax.device_put(given, jax.devices("cpu")[0])), run(*given))


def test_beside_an_accelerator_small_numpy_jobs_choose_the_cpu(monkeypatch):
    def device(*args, float64=False):
        with jax.default_device(None), devices.chosen_for(args, float64):
            return jax.default_device.value

    cpu, large = jax.devices("cpu")[0], np.zeros(devices.LARGE_JOB)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert [device(large[:9]), device(large), device(large, float64=True)] == [cpu, None, cpu]


def test_the_threads_of_fit_each_keep_the_callers_device(monkeypatch):
    from jaxkf.estimation import driver

    seen, advance, device = [], driver.advance, jax.devices("cpu")[0]

    def recording(*args):
        seen.append((jax.default_device.value, devices.platform()))
        return advance(*args)

    monkeypatch.setattr(driver, "advance", recording)
    with jax.default_device(device):
        kf.fit_each(kf.models.local_level(), WALKS)
    assert set(seen) == {(device, "cpu")}


@pytest.mark.slow
def test_fit_each_takes_groups_that_fit_in_an_accelerators_memory(monkeypatch):
    def results():
        each = kf.fit_each(kf.models.local_level(), WALKS)
        answers = each.log_likelihood, each.params, each.std_errors, each.forecast(3).mean
        assert all(type(a) is np.ndarray and a.dtype == float for a in jax.tree.leaves(answers))
        return answers, each._uncertainty.driver.width

    with jax.default_device("cpu"):
        expected, _ = results()
    monkeypatch.setattr(devices, "memory", lambda: 1000)
    with kf.tuned_for("gpu"), jax.enable_x64(False):
        assert tuning.series_in_memory(30, 2, WALKS) == 16
        grouped, width = results()
        traced = jax.jit(lambda z: kf.fit_each(kf.models.local_level(), z).log_likelihood)
        close(traced(np.float32(WALKS)), expected[0], 1e-3)
    assert width == 14
    close(grouped, expected, 1e-4, size=1)
    jax.clear_caches()
