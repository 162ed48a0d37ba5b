"""Fit series of many lengths in one process, and print its memory along the way. Linux only."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

import jaxkf as kf


def series(length):
    steps, noise = np.random.default_rng(length).normal(size=(2, length))
    return steps.cumsum() + noise


def level(i):
    """A fit of a model's own arrays, which compiles for each length."""
    model = kf.StateSpaceModel(A=1.0, H=1.0, Q=1.0, R=1.0, P0="diffuse")
    kf.fit(model, series(100 + i), free=("Q", "R"), throw=False)


def sarima(i):
    spec = kf.models.sarima((i % 3, 1, 1), (0, 1, 1, 12))
    kf.fit(spec, series(100 + i), throw=False).forecast(12)


def learn(i):
    kf.learn(*kf.datasets.simulated_reaches(count=4 + i % 5, steps=50 + i))


def gradient(i):
    model = kf.StateSpaceModel(A=1.0, H=1.0, Q=1.0, R=1.0, P0="diffuse")
    jax.grad(lambda model, z: kf.kalman_smoother(model, z).mean.sum())(model, series(100 + i))


def batch(i):
    model = kf.StateSpaceModel(A=1.0, H=1.0, Q=1.0, R=1.0, P0="diffuse")
    jax.vmap(kf.log_likelihood, (None, 0))(model, np.tile(series(100), (2 + i, 1)))


JOBS = {job.__name__: job for job in (level, sarima, learn, gradient, batch)}


def memory():
    """The resident megabytes of this process, and its number of memory maps."""
    status = Path("/proc/self/status").read_text()
    kilobytes = int(status.split("VmRSS:")[1].split()[0])
    return kilobytes * 1024 / 1e6, len(Path("/proc/self/maps").read_text().splitlines())


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    parser.add_argument("job", nargs="?", choices=JOBS, default="level", help="what to repeat")
    parser.add_argument("--count", type=int, default=300, help="how many distinct shapes to run")
    parser.add_argument("--every", type=int, default=20, help="the number of shapes between rows")
    options = parser.parse_args()
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {options.job}\n")
    print("| shapes | RSS, MB | memory maps | CPU time, s |\n|---|---|---|---|")
    for done in range(1, options.count + 1):
        JOBS[options.job](done - 1)
        if done in (1, options.count) or done % options.every == 0:
            megabytes, maps = memory()
            print(f"| {done} | {megabytes:.0f} | {maps} | {time.process_time():.0f} |", flush=True)


if __name__ == "__main__":
    main()
