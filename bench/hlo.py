"""Compile for an H100 on a machine without one, and count what the program would do there."""

import os
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 } dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_block_limit: 65536 registers_per_core_limit: 65536
}"""
LAUNCHES = {"fusion", "custom-call", "copy", "sort", "triangular-solve", "cholesky"}


def without_a_gpu():
    """Set XLA up to compile without trying anything on a device. Call it before JAX is used."""
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    # Triton's matrix products can only be configured by trying them.
    flags = " --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    flags += f" --xla_gpu_cuda_data_dir={toolkit}"
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + flags
    jax.config.update("jax_platforms", "cpu")
    jax.devices()


def compile_for_h100(function, *args):
    """The function, compiled for the shapes and dtypes of these trees of arrays."""
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    device = jax.sharding.SingleDeviceSharding(topology.devices[0])
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=device), args)
    return jax.jit(function).lower(*shapes).compile()


class Count(NamedTuple):
    """A loop of unknown length counts for one turn, and a branch for its cheaper side."""

    launches: int = 0
    reads: int = 0
    """The times that the host waits for a flag from the device."""


def count(text):
    """The launches and reads of a compiled program, given as text."""
    blocks = re.findall(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    bodies = {name: body for _, name, body in blocks}

    def of_instruction(operation, rest):
        if operation == "while":
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            turn, turns = (
                of_body(re.search(r"body=%([^\s,]+)", rest)[1]),
                int(known[1]) if known else 1,
            )
            return Count(turns * turn.launches, turns * turn.reads + (not known))
        if operation == "conditional":
            named = re.search(r"branch_computations=\{.*?\}|true_computation=\S+ \S+", rest)[0]
            side = min(map(of_body, re.findall(r"%([^\s,}]+)", named)))
            return side._replace(reads=side.reads + 1)
        if operation == "call":
            return of_body(re.search(r"to_apply=%([^\s,]+)", rest)[1])
        return Count(int(operation in LAUNCHES))

    def of_body(name):
        instructions = re.findall(r"^\s*(?:ROOT )?%\S+ = .*? ([a-z-]+)\((.*)$", bodies[name], re.M)
        parts = [of_instruction(*instruction) for instruction in instructions]
        return Count(*map(sum, zip(Count(), *parts, strict=True)))

    return of_body(next(name for entry, name, _ in blocks if entry))
