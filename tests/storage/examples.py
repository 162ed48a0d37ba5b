"""One object of each kind that can be saved. Run it to write the files of a new format."""

import functools
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxkf as kf

NILE = pd.Series(kf.datasets.nile(), pd.period_range("1871", periods=100, freq="Y"), name="flow")
X = np.cos(np.arange(120.0) ** 2).reshape(20, 2, 3)
EYE = np.eye(3)


class Variances(NamedTuple):
    level: object
    noise: object


START = Variances(kf.Positive(1.0), kf.Positive(1.0))


def build(p):
    return kf.StateSpaceModel(A=1, H=1, Q=p.level, R=p.noise, P0="diffuse")


def skill():
    demos, frames = kf.datasets.simulated_reaches(count=1)
    return kf.learn(demos, frames)


def models():
    weights, means = np.array([0.4, 0.6]), X[:2]
    return {
        "state space": kf.StateSpaceModel(
            A=X[:3, 0].T,
            H=np.float32(X[3]),
            Q=kf.Diagonal([1.0, 2, 0]),
            R=np.eye(2, dtype=int),
            P0=kf.Prior(EYE, diffuse=[True, False, False], at="first"),
        ),
        "sum": kf.models.local_linear_trend() + kf.models.fourier(52.5, 2) + kf.models.cycle(9),
        "terms": [
            kf.models.seasonal(4),
            kf.models.sarima((1, 0, 1)),
            kf.models.var(2),
            kf.models.regression(X[:, 0]),
            kf.models.constant_velocity(2, np.arange(4.0)),
        ],
        "gmm": kf.GMM(weights, means[:, 0], [EYE] * 2),
        "tpgmm": kf.TPGMM(weights, means, [[EYE] * 2] * 2),
        "tpmfa": kf.TPMFA(weights, means, means[::-1, ..., None], means**2),
        "tpmppca": kf.TPMPPCA(weights, means, means[..., None], means[..., 0] ** 2),
        "pgmm": kf.PGMM(weights, means.mT, [EYE] * 2),
        "frames": kf.Frames([EYE] * 2, X[0]),
        "pose": (kf.Pose(order="xyzw", extra=2), kf.Via(0.5, [1.0, np.nan])),
    }


EXAMPLES = {
    "models": models,
    "fit": lambda: kf.fit(kf.models.local_level(), NILE),
    "own_fit": lambda: kf.fit(build, NILE, params=START),
    "em": lambda: kf.em(kf.TPGMM.init(X, 2), X),
    "skill": skill,
}
EXAMPLES = {name: functools.cache(make) for name, make in EXAMPLES.items()}

if __name__ == "__main__":
    for name, make in EXAMPLES.items():
        kf.save(Path(sys.argv[1]) / f"{name}.safetensors", make())
