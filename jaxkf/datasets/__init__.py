"""Data for trying the library: public-domain series, and simulated demonstrations."""

from importlib import resources

import numpy as np

from jaxkf.mixture.frames import Frames


def _column(name: str) -> np.ndarray:
    with (resources.files(__name__) / f"{name}.csv").open() as file:
        return np.genfromtxt(file, delimiter=",", skip_header=1, usecols=[1])


def nile() -> np.ndarray:
    """The Nile's yearly flow at Aswan from 1871 to 1970, in 1e8 m³ (Cobb, 1978).

    Returns:
        The 100 flows, as an array (100,).

    >>> import jaxkf as kf
    >>> kf.datasets.nile()[:3]
    array([1120., 1160.,  963.])
    """
    return _column("nile")


def co2() -> np.ndarray:
    """Weekly CO2 at Mauna Loa in ppm from 29 March 1958, with 59 gaps (Keeling and Whorf, 2004).

    Returns:
        An array (2284,), with NaN for the missing weeks.

    >>> import numpy as np, jaxkf as kf
    >>> print(np.isnan(kf.datasets.co2()).sum())
    59
    """
    return _column("co2")


def simulated_reaches(
    count: int = 5, steps: int = 100, seed: int = 0
) -> tuple[list[np.ndarray], list[Frames]]:
    """Simulate planar movements from a start frame to a goal frame.

    Each leaves its start along that frame's first axis, and enters its goal against the goal's.

    Args:
        count: the number of movements.
        steps: the rows of each.
        seed: the seed of the random frames and noise.

    Returns:
        A list of the movements, each (steps, 2), and a list of their `Frames`: start, then goal.

    >>> import jaxkf as kf
    >>> demos, frames = kf.datasets.simulated_reaches(count=3)
    >>> len(demos), demos[0].shape, frames[0].b.shape
    (3, (100, 2), (2, 2))
    """
    rng = np.random.default_rng(seed)
    phase = np.linspace(0, 1, steps)[:, None]
    s = phase**2 * (3 - 2 * phase)
    bezier = np.hstack([(1 - s) ** 3, 3 * s * (1 - s) ** 2, 3 * s**2 * (1 - s), s**3])
    demonstrations, frames = [], []
    for _ in range(count):
        angles = np.pi / 2 + rng.uniform(-0.8, 0.8, 2)
        A = np.array([[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in angles])
        b = np.array([[0, 0], [1, 0]]) + rng.uniform(-0.3, 0.3, (2, 2))
        handles = b + 0.7 * A[:, :, 0] + 0.03 * rng.normal(size=(2, 2))
        path = bezier @ np.array([b[0], *handles, b[1]])
        demonstrations.append(path + 0.002 * rng.normal(size=path.shape))
        frames.append(Frames(A, b))
    return demonstrations, frames
