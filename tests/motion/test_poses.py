"""Orientations, against SciPy's rotations."""

import functools

import jax
import numpy as np
import pytest
from dense import close
from scipy.spatial.transform import Rotation

import jaxkf as kf

S = np.linspace(0, 1, 100)[:, None]
EASED, AXIS = S**2 * (3 - 2 * S), np.array([2, -1, 2]) / 3
POSE = kf.Pose(order="wxyz", extra=1)


def screw(seed, degrees):
    """A simulated turn about a tilted axis from a start pose to a goal, as a gripper closes."""
    rng = np.random.default_rng(seed)
    turn = Rotation.random(rng=rng)
    ends = rng.normal(size=3) + turn.apply([[0, 0, 0], [1, 0, 0] + 0.1 * rng.normal(size=3)])
    quat = (turn * Rotation.from_rotvec(EASED * AXIS * np.radians(degrees))).as_quat(
        scalar_first=True
    )
    rows = np.hstack([ends[0] + EASED * (ends[1] - ends[0]), quat, 80 * S**2])
    return rows, kf.Frames.from_poses(ends, quat[[0, -1]], order="wxyz")


DEMOS, FRAMES = zip(*map(screw, range(5), (165, 200, 290, 250, 265)), strict=True)


def rotations(rows):
    return Rotation.from_quat(rows[..., 3:7], scalar_first=True)


def degrees(a, b):
    return np.degrees((rotations(a) * rotations(b).inv()).magnitude())


def learn(demos=DEMOS[:4], frames=FRAMES[:4]):
    return kf.learn(demos, frames, layout=POSE, n_components=24)


@functools.cache
def path():
    return learn().reproduce(FRAMES[4])


def test_frames_from_poses():
    turns = Rotation.random(2, rng=0)
    for order, first in ("wxyz", True), ("xyzw", False):
        frames = kf.Frames.from_poses(
            np.ones((2, 3)), turns.as_quat(scalar_first=first), order=order
        )
        close(frames, kf.Frames(turns, np.ones((2, 3))))
    close(kf.Frames.from_poses(np.ones((2, 3)), turns).A, turns.as_matrix())
    with pytest.raises(ValueError, match="order must be"):
        kf.Frames.from_poses(np.ones((2, 3)), turns.as_quat())


@pytest.mark.slow
def test_a_turn_past_half_a_circle():
    mean = path().mean
    assert mean.shape == (100, 8) and path().cov.shape == (100, 7, 7)
    close(np.linalg.norm(mean[:, 3:7], axis=1), np.ones(100))
    assert degrees(mean, DEMOS[4]).max() < 15 and degrees(mean, DEMOS[4])[[0, -1]].max() < 1
    assert abs(degrees(mean[1:], mean[:-1]).sum() - 265) < 3
    assert np.abs(mean[:, 7] - DEMOS[4][:, 7]).max() < 0.2
    assert np.linalg.eigvalsh(path().cov).min() > 0


def test_quaternion_signs_change_nothing():
    demos = np.array(DEMOS[:4])
    demos[0, :, 3:7] *= -1
    demos[2, 50:, 3:7] *= -1
    demos[3, ::3, 3:7] *= -1
    close(learn(demos).reproduce(FRAMES[4]), path())


def test_rigid_motion():
    turn = Rotation.random(rng=9)
    R = turn.as_matrix()
    moved = learn().reproduce(kf.Frames(R @ FRAMES[4].A, FRAMES[4].b @ R.T))
    close(rotations(moved.mean).as_matrix(), R @ rotations(path().mean).as_matrix())
    close(moved.mean[:, :3], path().mean[:, :3] @ R.T)
    close(moved.cov[:, 3:6, 3:6], R @ path().cov[:, 3:6, 3:6] @ R.T)


@pytest.mark.slow
def test_a_via_pose_and_a_via_position_are_met_and_tracked():
    values = np.array([DEMOS[4][40], DEMOS[4][99] + 0.1])
    values[0, 3:7] = -(Rotation.from_rotvec([0.3, 0, 0]) * rotations(values[0])).as_quat(
        scalar_first=True
    )
    values[1, 3:] = np.nan
    bent = learn().reproduce(FRAMES[4], via=kf.Via([40 / 99, 1], values))
    close(bent.mean[[40, 99], :3], values[:, :3])
    assert degrees(bent.mean[40], values[0]) < 1e-6
    tracked = kf.track(bent)
    assert (
        degrees(tracked.position, bent.mean)[40] < 0.01
        and degrees(tracked.position, bent.mean).max() < 5
    )
    spin = (
        rotations(tracked.position[1:]) * rotations(tracked.position[:-1]).inv()
    ).as_rotvec() * 99
    close(spin, (tracked.velocity[1:, 3:6] + tracked.velocity[:-1, 3:6]) / 2, 0.05)


@pytest.mark.slow
def test_the_derivative_for_a_frames_pose():
    skill, quat = learn(), DEMOS[4][[0, -1], 3:7]

    def middle(quat):
        return skill.reproduce(kf.Frames.from_poses(FRAMES[4].b, quat, order="wxyz")).mean[50]

    step = np.random.default_rng(0).normal(size=quat.shape) * 1e-6
    slope = np.tensordot(jax.jit(jax.jacrev(middle))(quat), step, 2)
    close(slope * 1e6, (middle(quat + step) - middle(quat - step)) * 5e5, 1e-6)


def test_errors_name_the_cause():
    demos = np.array(DEMOS[:4])
    demos[2, 7, 3:7] *= 2
    with pytest.raises(ValueError, match="Demonstration 2: Its quaternion at row 7"):
        learn(demos)
    with pytest.raises(ValueError, match="Demonstration 0: frames.A scales, shears or reflects"):
        learn(frames=[kf.Frames(-f.A, f.b) for f in FRAMES[:4]])
    with pytest.raises(ValueError, match="far from unit length at row 1"):
        kf.Frames.from_poses(np.ones((2, 3)), [[1, 0, 0, 0], [0, 0, 0, 0]], order="wxyz")
    with pytest.raises(ValueError, match="order must be"):
        kf.Pose(order="scalar first")
