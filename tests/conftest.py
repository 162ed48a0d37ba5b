import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest
import shapes

# The independent answers need float64. Set JAX_ENABLE_X64=0 to test with JAX's own default.
jax.config.update("jax_enable_x64", os.environ.get("JAX_ENABLE_X64") != "0")

# Nearly all of the suite's time is compilation, which this cuts by a third. Set XLA_FLAGS to "" to
# test the code that XLA generates by default.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

# Tracing makes many small objects, and collecting them less often saves a tenth of the time.
gc.set_threshold(100_000, 20, 100)

# On a GPU every test runs there, however small it is, and several processes may share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if jax.default_backend() == "gpu":
    jax.config.update("jax_default_device", jax.devices()[0])

shapes.import_jaxkf()


def pytest_configure(config):
    # In pyproject.toml, this would import jaxkf before the checks on its shapes are installed.
    config.addinivalue_line("filterwarnings", "error::jaxkf.ConvergenceWarning")


@pytest.fixture(scope="session")
def recorded():
    """Loads a recorded data set by name, or skips the test where the data are absent."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("JAXKF_TEST_DATA", default))

    def load(name):
        path = folder / f"{name}.npz"
        if not path.exists():
            reason = f"{path.name} is absent; set JAXKF_TEST_DATA to the folder that holds it"
            (pytest.fail if os.environ.get("JAXKF_REQUIRE_DATA") else pytest.skip)(reason)
        return dict(np.load(path))

    return load


@pytest.fixture(params=["sequential", "parallel", *["fused"] * (jax.default_backend() == "gpu")])
def method(request):
    return request.param


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles something."""
    events = []

    def listen(name, seconds, **_):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """jaxkf bounds its own programs, but those of the tests' `jit`s would pile up."""
    yield
    jax.clear_caches()
