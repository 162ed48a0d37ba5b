"""Run by test_sharding.py: one process with four devices, or one of two with two each."""

import re
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

jax.config.update("jax_enable_x64", True)
if __name__ == "__main__":
    output, axis_type, *cluster = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
    if cluster:
        jax.distributed.initialize(
            coordinator_address=f"127.0.0.1:{cluster[0]}",
            coordinator_bind_address=f"127.0.0.1:{cluster[0]}",
            num_processes=2,
            process_id=int(cluster[1]),
            cluster_detection_method="deactivate",
            initialization_timeout=60,
        )

import jaxkf as kf  # noqa: E402

rng = np.random.default_rng(0)
Z = np.cumsum(rng.normal(size=(28, 50, 1)), 1) + rng.normal(size=(28, 50, 1))
Z[3, 7] = np.nan
X = rng.normal(size=(9996, 3)) + 4 * (np.arange(9996) % 3 == 0)[:, None]
WEIGHTS, B = rng.uniform(size=9996), rng.normal(size=(1204, 1, 3))
START = kf.GMM([0.5, 0.5], [[0.0] * 3, [3.0] * 3], [np.eye(3)] * 2)
FRAMED = kf.TPGMM(START.weights, START.means[:, None], START.covs[:, None])
PHASES = np.linspace(0, 1, 30)[:, None]

# Each piece of work, and its arguments, which are sharded on their first axes.
WORK = {
    "fit": (lambda z: kf.fit(kf.models.local_level(), z).params, Z),
    "fit_each": (lambda z: kf.fit_each(kf.models.local_level(), z).log_likelihood, Z),
    "em": (lambda x, w: kf.em(START, x, sample_weights=w).model, X, WEIGHTS),
    "gmr": (lambda t: kf.gmr(START, t).mean, X[:, :1]),
    "situations": (
        jax.vmap(lambda b: kf.gmr(FRAMED.adapt(kf.Frames([np.eye(3)], b)), PHASES).mean),
        B,
    ),
}


def largest_exchange(program):
    """The most numbers that any collective operation gives one device."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute"
    results = " ".join(re.findall(rf" = (.*?) (?:{kinds})(?:-start)?\(", program))
    sizes = [
        np.prod([int(n) for n in shape.split(",") if n])
        for shape in re.findall(r"\[([\d,]*)\]", results)
    ]
    return max(sizes, default=0)


if __name__ == "__main__":
    from jaxkf.core.sharding import to_host

    mesh = jax.make_mesh((4,), ("rows",), axis_types=(getattr(AxisType, axis_type),))
    by_rows, found = NamedSharding(mesh, PartitionSpec("rows")), {}
    for name, (work, *arrays) in WORK.items():
        given = [jax.make_array_from_callback(a.shape, by_rows, a.__getitem__) for a in arrays]
        program = jax.jit(work).lower(*given).compile()
        found[f"{name} exchanges"] = largest_exchange(program.as_text())
        # The cluster calls it bare, as users do.
        work = work if cluster else program
        found[name] = np.concatenate([to_host(a).ravel() for a in jax.tree.leaves(work(*given))])
    np.savez(Path(output), **found)
