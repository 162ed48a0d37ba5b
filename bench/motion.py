"""Skills: learning, reproduction and tracking. Times are for one call."""

import jax
import numpy as np
from scipy.linalg import solve

import jaxkf as kf
from bench import movements, recorded
from bench.timing import Case


def skill(chosen):
    for name, demos, frames, data in recorded.demonstrations(["dlr_sara"]):
        for kind, given, layout in (
            ("positions", (demos, frames), None),
            ("poses", movements.poses(data), kf.Pose(order="wxyz")),
        ):
            learn = lambda given=given, layout=layout: kf.learn(*given, layout=layout)  # noqa: E731
            yield Case("`learn`", f"{name}, {kind}", learn, {})
            learned, new = jax.device_put((learn(), given[1][0]))
            via = jax.device_put(kf.Via([0.5, 1], given[0][1][[900, -1]]))
            path = jax.jit(lambda skill, new, via: skill.reproduce(new, 200, via=via))
            for label, points in ("", None), (", 2 via points", via):
                call = lambda args=(learned, new, points), path=path: path(*args)  # noqa: E731
                yield Case("`reproduce`, jitted", f"200 steps, {kind}{label}", call, {})


def dense_track(path, dt, r):
    """The normal equations for all the accelerations at once."""
    (S, d), t = path.mean.shape, np.arange(len(path.mean))
    effect = np.kron(np.tril(t[:, None] - t - 0.5, -1) * dt**2, np.eye(d))
    weighted = (np.linalg.inv(path.cov) @ effect.reshape(S, d, -1)).reshape(S * d, -1)
    wanted = (path.mean - path.mean[0]).ravel()
    u = solve(effect.T @ weighted + r * np.eye(S * d), weighted.T @ wanted, assume_a="pos")
    return path.mean[0] + (effect @ u).reshape(S, d)


def track(chosen):
    for S in [10_000, 1000, 100_000][chosen]:
        rng = np.random.default_rng(S)
        roots = 0.05 * rng.normal(size=(S, 3, 6))
        path = kf.Gaussian(np.cumsum(0.01 * rng.normal(size=(S, 3)), 0), roots @ roots.mT)
        peers = (
            {"(dense)": lambda path=path: lambda: dense_track(path, 0.01, 0.1)} if S <= 1000 else {}
        )
        ours = lambda path=path: kf.track(path, dt=0.01, control_cost=0.1).position  # noqa: E731
        yield Case("`track`", f"{S:,} steps in 3-D", ours, peers, 20)


SUITES = [skill, track]
