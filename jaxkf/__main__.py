"""`python -m jaxkf`: fit the Nile series, and learn a movement from simulated demonstrations."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

import jaxkf as kf


def fit_nile() -> tuple[np.ndarray, kf.FilterResult]:
    """Fit a local level from starting values of 1."""
    z = kf.datasets.nile()
    start = kf.StateSpaceModel(A=1.0, H=1.0, Q=1.0, R=1.0, P0="diffuse")
    result = kf.fit(start, z, free=("Q", "R"))
    print("The Nile's yearly flow as a local level, from starting values of 1")
    print(f"  {'variance':<14}{'estimate':>10}{'published':>12}  (Durbin and Koopman, 2012)")
    print(f"  {'measurement':<14}{result.model.R:>10.1f}{15099:>12}")
    print(f"  {'level':<14}{result.model.Q:>10.1f}{1469.1:>12}")
    print(f"  log-likelihood {result.log_likelihood:.4f}, after {result.iterations} iterations\n")
    return z, kf.kalman_filter(result.model, z)


def learn_reach() -> tuple[list[np.ndarray], kf.Frames, kf.Gaussian]:
    """Learn from all the demonstrations but the last, and reproduce that one from its frames."""
    demos, frames = kf.datasets.simulated_reaches(count=11)
    skill = kf.learn(demos[:-1], frames[:-1])
    path = skill.reproduce(frames[-1], len(demos[-1]))

    def error(guess: Any) -> float:
        return np.sqrt(((guess - demos[-1]) ** 2).sum(-1).mean())

    print(f"A reach learned from {len(demos) - 1} simulated demonstrations")
    print(f"  {skill.n_components} components, chosen on held-out demonstrations")
    print(f"  RMS error between new frames: {error(path.mean):.3f}")
    print(f"  RMS error of the demonstrations' average: {error(np.mean(demos[:-1], 0)):.3f}\n")
    return demos, frames[-1], path


def draw_nile(ax: Any, z: np.ndarray, level: kf.Gaussian) -> None:
    years = 1871 + np.arange(len(z))
    ax.plot(years, z, ".", color="0.4", label="measured")
    kf.plot.states(level, times=years, ax=ax, label="filtered level, 95%")
    ax.set(title="The Nile at Aswan", xlabel="year", ylabel="flow (1e8 m³)")


def draw_reach(ax: Any, demos: list[np.ndarray], frames: kf.Frames, path: kf.Gaussian) -> None:
    kf.plot.demonstrations(demos[:-1], frames, path, ax=ax)
    ax.plot(*demos[-1].T, "--", color="0.2", label="held out")
    ax.set(title="A simulated reach between new frames")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxkf", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the pictures")
    folder = parser.parse_args().output
    pictures = {"nile": (draw_nile, fit_nile()), "reach": (draw_reach, learn_reach())}
    if importlib.util.find_spec("matplotlib") is None:
        print("Install matplotlib to get a picture of each.")
        return
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    for name, (draw, drawn) in pictures.items():
        figure = Figure(figsize=(7, 4.2), layout="constrained")
        draw(ax := figure.subplots(), *drawn)
        ax.legend()
        figure.savefig(path := folder / f"jaxkf_{name}.png", dpi=120)
        print(f"Saved {path}")


if __name__ == "__main__":
    main()
