"""EM on samples that are read again at each pass."""

import jax
import numpy as np
import pytest
from dense import close
from equations import random_mixture

import jaxkf as kf

x = random_mixture(0, K=3, P=1, N=1000, spread=3)[1][:, 0]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("jaxkf.core.tuning.STREAM_BLOCK_BYTES", 8 * 3 * 300)


def test_a_memory_mapped_array_with_several_starts(tmp_path):
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    found, expected = (kf.em(kf.GMM.init(a, 3), a, n_init=3) for a in (mapped, x))
    close(found, expected)


def test_a_reader_may_reuse_its_buffer_and_progress_is_shown(monkeypatch, capsys):
    monkeypatch.setattr("jaxkf.core.progress._QUIET", 0)
    monkeypatch.setattr("jaxkf.core.progress._PAUSES", (0, 0))

    def chunks():
        buffer = np.empty((100, 3))
        for part in np.split(x, 10):
            buffer[:] = part
            yield buffer

    start = kf.GMM.init(x, 3)
    close(kf.em(start, chunks), kf.em(start, x))
    assert "pass 2, 100%, log-likelihood" in capsys.readouterr().err


def test_a_start_from_a_long_stream_sees_all_of_it(monkeypatch):
    monkeypatch.setattr("jaxkf.mixture.stream._SUBSET_BYTES", 8 * 3 * 400)
    ordered = x + 100 * (np.arange(1000) >= 800)[:, None]
    close(np.sort(kf.GMM.init(lambda: [ordered], 2).weights), np.array([0.2, 0.8]), 0.05)


def test_memory_does_not_grow_with_the_samples():
    def working_memory(N):
        fit = jax.jit(kf.em).lower(kf.GMM.init(x, 3), jax.ShapeDtypeStruct((N, 3), float))
        return fit.compile().memory_analysis().temp_size_in_bytes

    assert working_memory(10_000_000) < 2e6


once = iter([x])
BAD = {
    "row 712": lambda: [x[:712], x[712:] * np.nan],
    "Chunk 1 has rows of shape": lambda: [x, x[:, :2]],
    "Chunk 0 must be an array": lambda: [(x, x[:, 0])],
    "start again": lambda: once,
    "read only once": iter([x]),
    "no rows": list,
}


@pytest.mark.parametrize("message", BAD)
def test_errors_name_the_cause(message):
    with pytest.raises(ValueError, match=message):
        kf.em(kf.GMM.init(x, 3), BAD[message])
