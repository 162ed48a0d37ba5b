"""How well `learn` predicts a recorded demonstration that it has not seen."""

import itertools

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.stats import chi2

import jaxkf as kf
from bench import recorded
from bench.framed import local_samples

PHASE = np.linspace(0, 1, 100)


def resampled(x):
    return np.column_stack([np.interp(PHASE, np.linspace(0, 1, len(x)), c) for c in x.T])


def folds(demos, frames):
    """The other demonstrations and their frames, and the frames and rows of the one left out."""
    for i, demo in enumerate(demos):
        yield demos[:i] + demos[i + 1 :], frames[:i] + frames[i + 1 :], frames[i], resampled(demo)


def rms(errors):
    return np.sqrt((errors**2).sum(-1).mean())


def accuracy(demos, frames):
    """The RMS error, the error at the end, and the share of points in the 95% region."""
    found = []
    for *seen, new, truth in folds(demos, frames):
        path = kf.learn(*seen).reproduce(new, 100)
        errors = truth - path.mean
        squares = np.vecdot(errors, np.linalg.solve(path.cov, errors[..., None])[..., 0])
        inside = squares <= chi2.ppf(0.95, errors.shape[1])
        found.append((rms(errors), rms(errors[-1]), inside.mean()))
    return np.mean(found, axis=0)


def textbook(demos, frames, K, reg):
    """The mean path of a TP-GMM in each fold, and the truth."""
    for *seen, new, truth in folds([resampled(x) for x in demos], frames):
        X = local_samples(*seen)
        model = kf.em(kf.TPGMM.init(X, K, phase=X[:, 0, 0]), X, reg=reg, throw=False).model
        yield kf.gmr(model.adapt(new.with_time()), PHASE[:, None]).mean, truth


def degrees(pairs):
    """The RMS angle between paths whose last four columns are quaternions, averaged over folds."""
    turns = ([Rotation.from_quat(a[:, -4:], scalar_first=True) for a in pair] for pair in pairs)
    return np.degrees(np.mean([rms((a * b.inv()).magnitude()[:, None]) for a, b in turns]))


def poses(data):
    demos = list(np.concatenate([data["x"], data["quat"]], -1))
    return demos, [
        kf.Frames.from_poses(*pose, order="wxyz")
        for pose in zip(data["b"], data["frame_quat"], strict=True)
    ]


def angle(data):
    pose = kf.Pose(order="wxyz")
    return degrees(
        (kf.learn(*seen, layout=pose).reproduce(new).mean, truth)
        for *seen, new, truth in folds(*poses(data))
    )


def as_four_numbers(data):
    """Frames that leave the quaternion's four columns as they are."""
    demos, frames = poses(data)
    wide = [np.tile(np.eye(7), (len(f.A), 1, 1)) for f in frames]
    for A, f in zip(wide, frames, strict=True):
        A[:, :3, :3] = f.A
    return demos, [
        kf.Frames(A, np.pad(f.b, [(0, 0), (0, 4)])) for A, f in zip(wide, frames, strict=True)
    ]


def naive_angle(data):
    return degrees(
        (kf.learn(*seen).reproduce(new).mean, truth)
        for *seen, new, truth in folds(*as_four_numbers(data))
    )


if __name__ == "__main__":
    print("| data | error | textbook, best in hindsight | at the end | inside the 95% region |")
    print("|---|---|---|---|---|")
    for name, demos, frames, data in recorded.demonstrations():
        error, end, inside = accuracy(demos, frames)
        best = min(
            np.mean([rms(a - b) for a, b in textbook(demos, frames, K, reg)])
            for K, reg in itertools.product((3, 5, 8, 12), (1e-6, 1e-3, 1e-2, 0.1, 1))
        )
        print(f"| `{name}` | {error:.3g} | {best:.3g} | {end:.2g} | {inside:.0%} |")
        if "quat" in data:
            print(
                f"\nOrientation: {angle(data):.1f}°, and {naive_angle(data):.1f}° as four numbers"
            )
