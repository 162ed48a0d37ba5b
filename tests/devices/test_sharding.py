"""Sharded data must give the answer of one device, and stay where they are."""

import functools
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from dense import close
from devices.sharded import WORK

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("sharded.py")


@functools.cache
def on_one_device():
    found = {name: jax.tree.leaves(work(*arrays)) for name, (work, *arrays) in WORK.items()}
    return {name: np.concatenate(list(map(np.ravel, leaves))) for name, leaves in found.items()}


def run(folder, *commands):
    outputs = [folder / f"{i}.npz" for i in range(len(commands))]
    started = [
        subprocess.Popen([sys.executable, SCRIPT, output, *command])
        for output, command in zip(outputs, commands, strict=True)
    ]
    try:
        assert [process.wait(300) for process in started] == [0] * len(started)
    finally:
        for process in started:
            process.kill()
    results = [dict(np.load(output)) for output in outputs]
    for found in results:
        close({name: found[name] for name in WORK}, on_one_device(), 1e-6)
        # The moments of 2 components in 3 dimensions from each device; a shard holds 350 or more.
        assert max(found[f"{name} exchanges"] for name in WORK) <= 4 * 2 * 10


def test_four_devices_exchange_only_gradients_and_statistics(tmp_path):
    run(tmp_path, ["Auto"])


def test_two_processes_on_a_mesh_with_explicit_axes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    run(tmp_path, ["Explicit", port, "0"], ["Explicit", port, "1"])
