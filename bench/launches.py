"""Count the kernel launches, waits and memory of each feature on an H100. It needs no GPU.

XLA's real GPU compiler runs, but nothing is executed, so these are counts and not speeds. It needs
the CUDA toolkit in CUDA_HOME, and jax-cuda13-pjrt and jax-cuda13-plugin of jax's own version.
"""

import argparse
import functools
import re

import jax
import numpy as np

import jaxkf as kf
from bench import hlo
from bench.kalman import LIKELIHOODS, dynamax_parallel, our_likelihood, our_model, with_gradient
from bench.timing import installed
from jaxkf.core import devices


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def state_space(function, n, m, T, *batch):
    """A function of (A, H, Q, R) and z, for one series or a batch of models."""
    arrays = tuple(shaped(*batch, *shape) for shape in [(n, n), (m, n), (n, n), (m, m)])
    return jax.vmap(function) if batch else function, arrays, shaped(*batch, T, m)


def gradients():
    sizes = [(4, 2, T) for T in (200, 1000, 10_000, 1_000_000)]
    sizes += [(4, 2, 500, 4096), (13, 1, 1000, 10_000), (32, 24, 1000)]
    for n, m, T, *batch in sizes:
        shape = f"n={n} m={m} T={T:,}" + "".join(f", {B:,} models" for B in batch)
        peer = LIKELIHOODS["dynamax"] if batch or n > 4 else dynamax_parallel
        for name, likelihood in ("gradient", our_likelihood), ("dynamax's gradient", peer):
            if likelihood is our_likelihood or installed("dynamax"):
                yield name, shape, *state_space(with_gradient(likelihood), n, m, T, *batch)


def inference():
    key = jax.random.key(0)
    verbs = {
        "kalman_filter": kf.kalman_filter,
        "kalman_smoother": kf.kalman_smoother,
        "forecast": functools.partial(kf.forecast, steps=20),
        "sample_posterior": functools.partial(kf.sample_posterior, key=key),
        "simulate": lambda model, z: kf.simulate(model, len(z), key=key),
    }
    for name, verb in verbs.items():
        call = lambda arrays, z, verb=verb: verb(our_model(*arrays), z)  # noqa: E731
        yield f"`{name}`", "n=4 m=2 T=500, 4,096 models", *state_space(call, 4, 2, 500, 4096)


def fits():
    level, season = kf.models.local_level(), kf.models.local_linear_trend() + kf.models.seasonal(12)
    yield "`fit`", "local level, T=200", lambda z: kf.fit(level, z).params, shaped(200, dtype=float)
    for name, spec in ("local level", level), ("trend and season", season):
        fit = lambda z, spec=spec: kf.fit_each(spec, z).params  # noqa: E731
        yield (
            "`fit_each`",
            f"{name}, T=200, 100,000 series",
            fit,
            shaped(10**5, 200, 1, dtype=float),
        )


def mixtures():
    gmm = jax.eval_shape(lambda x: kf.GMM.init(x, 10), shaped(100, 8))
    yield "`em`", "D=8 K=10 N=1,000,000", kf.em, gmm, shaped(10**6, 8)
    yield "`gmr`", "D=8 K=10 N=1,000,000", kf.gmr, gmm, shaped(10**6, 1)


def movements():
    demos, frames = kf.datasets.simulated_reaches(count=3)
    skill = jax.tree.map(np.float32, kf.learn(demos[:2], frames[:2]))
    new = jax.tree.map(np.float32, frames[2])
    yield "`reproduce`", "1,000 steps", lambda skill, new: skill.reproduce(new, 1000), skill, new
    via = lambda skill, new: skill.reproduce(new, 1000, via=kf.Via(0.5, [0.5, 0.5]))  # noqa: E731
    yield "`reproduce`", "1,000 steps, a via point", via, skill, new
    track = functools.partial(kf.track, dt=0.01)
    path = kf.Gaussian(shaped(1000, 3), shaped(1000, 3, 3))
    yield "`track`", "1,000 steps in 3-D", track, path


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.launches", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern that a row's name must hold")
    parser.add_argument("--kernels", action="store_true", help='let "auto" choose fused kernels')
    only = (options := parser.parse_args()).only
    if options.kernels:
        devices.PROVEN_GPUS.add("9.0")
    hlo.without_a_gpu()
    print(f"jax {jax.__version__}\n\n| work | shape | launches | waits | memory, MB |")
    print("|---|---|---|---|---|")
    for suite in gradients, inference, fits, mixtures, movements:
        for work, shape, function, *args in suite():
            if re.search(only, f"{work} {shape}"):
                wide = any(a.dtype == float for a in jax.tree.leaves(args))
                with kf.tuned_for("gpu"), jax.enable_x64(wide):
                    program = hlo.compile_for_h100(function, *args)
                launches, reads = hlo.count(program.as_text())
                memory = program.memory_analysis().temp_size_in_bytes / 1e6
                print(f"| {work} | {shape} | {launches:,} | {reads} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
