"""Absurd sizes are refused at once. They run in a process whose memory and time are capped."""

import subprocess
import sys

import numpy as np
import pytest

import jaxkf as kf

ABSURD = """
import resource, jax, numpy as np, jaxkf as kf
key, M, z = jax.random.key(0), kf.models, kf.datasets.nile()
x = np.sin(np.arange(400.0)).reshape(200, 2)
level = kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0=1)
wide = kf.StateSpaceModel(A=np.eye(50), H=np.ones((1, 50)), Q=np.eye(50), R=1, P0=np.eye(50))
gmm, (demos, frames) = kf.GMM([1.0], [[0.0, 0]], [np.eye(2)]), kf.datasets.simulated_reaches()
fit, skill = (kf.load(f"tests/storage/format_2/{name}.safetensors") for name in ("fit", "skill"))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for call in (
    lambda: kf.forecast(level, z, 10**9),
    lambda: kf.forecast(wide, z, 10**6),
    lambda: fit.forecast(10**9),
    lambda: fit.ljung_box(10**9),
    lambda: kf.simulate(level, 10**10, key=key),
    lambda: kf.sample_posterior(level, z, key=key, samples=10**8),
    lambda: kf.fit(M.local_level(), z, n_starts=10**7),
    lambda: M.seasonal(10**6),
    lambda: M.fourier(1e9, 10**6),
    lambda: M.sarima((1, 0, 0), (0, 1, 0, 10**6)),
    lambda: M.var(10**6),
    lambda: kf.GMM.init(x, n_components=10**6),
    lambda: kf.TPMFA.init(x[:, None], 2, n_factors=10**6),
    lambda: kf.em(gmm, x, max_iter=10**8),
    lambda: kf.em(gmm, x, n_init=10**7),
    lambda: gmm.sample(10**10, key=key),
    lambda: kf.learn(demos, frames, n_components=10**6),
    lambda: skill.reproduce(frames[0], 10**9),
):
    try:
        call()
        print("accepted")
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_absurd_sizes(request):
    options = {"capture_output": True, "text": True, "timeout": 120, "cwd": request.config.rootpath}
    done = subprocess.run([sys.executable, "-c", ABSURD], check=True, **options)
    messages = done.stdout.splitlines()
    assert len(messages) == 18 and [m for m in messages if "at most" not in m] == []


def test_a_sample_beyond_the_range_of_the_numbers():
    one = np.ones((2, 1, 1))
    for mixture in (
        kf.GMM([0.5, 0.5], [[0.0], [1.0]], one),
        kf.TPMFA([0.5, 0.5], one, one[..., None], one),
    ):
        X = np.array([1e200, 0.5, -1e308]).reshape(3, *mixture.sample_shape)
        far, near, farthest = mixture.log_prob(X)
        assert far == farthest == -np.inf and near == mixture.log_prob(X[1])
        with pytest.raises(kf.NumericalError, match="overflowed at row 0"):
            mixture.responsibilities(X)


def test_a_covariance_has_the_name_that_it_is_given():
    assert kf.unwrap(kf.Covariance([[4.0]], name="mine")) == 4
    with pytest.raises(kf.NumericalError, match="^mine is not positive semidefinite"):
        kf.Covariance([[-4.0]], name="mine")
