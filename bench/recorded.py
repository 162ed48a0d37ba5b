"""Recorded demonstrations, from the folder JAXKF_TEST_DATA."""

import os
from pathlib import Path

import numpy as np

import jaxkf as kf

FOLDER = Path(os.environ.get("JAXKF_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
NAMES = ["calinon_data02", "reach_target", "dlr_sara"]


def demonstrations(names=NAMES):
    """For each set that is present: its name, demonstrations, frames and all its arrays."""
    for name in names:
        if not (path := FOLDER / f"{name}.npz").exists():
            print(f"| {path.name} is absent; set JAXKF_TEST_DATA to its folder |")
            continue
        data = dict(np.load(path))
        yield name, *unpack(data), data


def unpack(data):
    """The demonstrations and their frames."""
    lengths = data.get("lengths", [None] * len(data["x"]))
    demos = [x[:T] for x, T in zip(data["x"], lengths, strict=True)]
    return demos, list(map(kf.Frames, data["A"], data["b"]))
