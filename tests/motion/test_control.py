"""Via points and tracking, against dense least squares."""

import functools

import jax
import numpy as np
import pytest
from dense import close
from scipy.linalg import block_diag

import jaxkf as kf

DEMOS, FRAMES = kf.datasets.simulated_reaches(count=5, seed=2)
S = 41


@functools.cache
def skill():
    return kf.learn(DEMOS[:4], FRAMES[:4], n_components=24)


def path(via=None):
    return skill().reproduce(FRAMES[4], S, via=via)


def dense_bend(plain, via):
    """The objective in the manual, with the points as constraints."""
    h, length, typical = 1 / (S - 1), 0.1, plain.cov.mean(0)
    second = np.diff(np.eye(S), 2, axis=0)
    cost = h / length * block_diag(*np.linalg.inv(plain.cov + typical / 10))
    cost += (length / h) ** 3 * np.kron(second.T @ second, np.linalg.inv(typical))
    at, given = np.rint(via.phase * (S - 1)).astype(int), ~np.isnan(via.value).ravel()
    rows, wanted = (
        np.kron(np.eye(S)[at], np.eye(2))[given],
        (via.value - plain.mean[at]).ravel()[given],
    )
    system = np.block([[cost, rows.T], [rows, -block_diag(*via.cov)[given][:, given]]])
    return np.linalg.solve(system, np.append(np.zeros(2 * S), wanted))[: 2 * S].reshape(S, 2)


def three(phase, value, cov=(0, 0, 0)):
    return kf.Via(phase, value, np.multiply.outer(cov, [[1, 0.3], [0.3, 2]]))


@pytest.mark.parametrize(
    "via",
    [
        three([0, 0.41, 1], [[0.1, 0.2], [0.5, 0.9], [1.3, -0.2]]),
        three([0.8, 0.3, 0.3], [[1, np.nan], [0.1, 0.5], [0.3, 0.4]], (0, 1e-4, 1e-3)),
        three([0.5, 0.5, 0.7], [[1, np.nan], [np.nan, 0.5], [0.3, 0.4]], (0, 0, 1e-3)),
    ],
    ids=["start, middle and goal", "loose", "an entry each"],
)
def test_via_points_match_the_dense_solution(via):
    plain, bent = path(), path(via)
    close(bent.mean, plain.mean + dense_bend(plain, via))
    assert np.linalg.eigvalsh(bent.cov).min() > 0 and (bent.std <= plain.std).all()


def test_a_point_on_the_path_changes_only_the_covariance():
    plain, steps = path(), np.array([0, 20, 40])
    bent = path(three(steps / 40, plain.mean[steps]))
    close(bent.mean, plain.mean)
    assert (bent.std[steps] < plain.std[steps] / 500).all()


def test_a_moved_goal_bends_the_path_without_overshoot():
    plain = path()
    via = three([0, 0, 1], [plain.mean[0], [np.nan] * 2, plain.mean[-1] + [0.2, 0]])
    bend = np.linalg.norm(path(via).mean - plain.mean, axis=1)
    assert bend.argmax() == S - 1 and bend[: S // 2].max() < 0.02


def test_new_frames_and_points_compile_nothing(caplog):
    path(three([0, 0.5, 1], np.zeros((3, 2))))
    with jax.log_compiles():
        skill().reproduce(FRAMES[0], S, via=three([0.1, 0.2, 0.9], np.ones((3, 2))))
    assert not caplog.records


def test_bad_points():
    with pytest.raises(kf.NumericalError, match="fall on one step at row 1"):
        path(three([0.5, 0.501, 1], np.eye(3, 2)))
    with pytest.raises(kf.NumericalError, match="between 0 and 1 at row 2"):
        path(three([0, 1, 2.5], np.eye(3, 2)))


def dense_track(mean, cov, dt, start, velocity, r):
    """The accelerations, which the positions depend on linearly."""
    t = np.arange(len(mean))
    effect = np.kron(np.tril(t[:, None] - t - 0.5, -1) * dt**2, np.eye(2))
    coasting = start + dt * t[:, None] * velocity
    W = block_diag(*np.linalg.inv(np.linalg.cholesky(cov)))
    system = np.vstack([W @ effect, r**0.5 * np.eye(len(W))])
    u = np.linalg.lstsq(system, np.append(W @ (mean - coasting).ravel(), np.zeros(len(W))))[0]
    return coasting + (effect @ u).reshape(-1, 2), u.reshape(-1, 2)


@pytest.mark.parametrize("r", [1e-4, 1, 1e3])
def test_tracking_matches_the_dense_solution(r):
    plain, dt, start, velocity = path(), 0.05, np.array([0.3, -0.2]), np.array([1.0, 0.5])
    found = kf.track(plain, dt=dt, start=start, velocity=velocity, control_cost=r)
    position, u = dense_track(plain.mean, plain.cov, dt, start, velocity, r)
    close((found.position, found.acceleration), (position, u))
    close(found.velocity, velocity + dt * (np.cumsum(u, 0) - u))
    for t in 0, 17, S - 2:
        push = np.array([0.1, -0.3, 0.2, 0.4])
        state = position[t] + push[:2], found.velocity[t] + push[2:]
        replanned = dense_track(plain.mean[t:], plain.cov[t:], dt, *state, r)[1][0]
        close(u[t] - found.gain[t] @ push, replanned)


def test_the_default_is_stiff_where_the_demonstrations_agree():
    plain = path()
    found = kf.track(plain)
    stiffness = np.trace(found.gain[:, :, :2], axis1=1, axis2=2)
    assert stiffness[0] > 3 * stiffness[plain.std.sum(1).argmax()]
    assert np.abs(found.position - plain.mean).max() < 0.02
