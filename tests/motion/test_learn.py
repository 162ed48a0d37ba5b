"""Skills from simulated demonstrations. Most share one program."""

import equations
import jax
import numpy as np
import pandas as pd
import pytest
from dense import close
from jax.test_util import check_grads

import jaxkf as kf
from jaxkf.core import tuning

DEMOS, FRAMES = kf.datasets.simulated_reaches(count=5, seed=2)
NEW, PHASE = FRAMES[4], np.linspace(0, 1, 100)


def rms(a, b):
    return np.sqrt(((a - b) ** 2).sum(-1).mean())


def learn(demos=DEMOS[:4], frames=FRAMES[:4], **options):
    # One K keeps every skill in one shape.
    return kf.learn(demos, frames, **{"n_components": 24} | options)


def read(x, phase):
    return np.column_stack([np.interp(phase, np.linspace(0, 1, len(x)), c) for c in x.T])


def test_other_counts_and_lengths_compile_nothing(compilations):
    learn().reproduce(NEW)
    compilations.clear()
    for count, steps in (2, 40), (5, 300), (16, 77):
        skill = learn(*kf.datasets.simulated_reaches(count=count, steps=steps))
        assert skill.held_out.shape == (count, 1) and np.isfinite(skill.reproduce(NEW).cov).all()
    assert not compilations


@pytest.mark.slow
def test_padding_the_demonstrations_changes_no_answer(monkeypatch):
    padded = kf.learn(DEMOS, FRAMES, align=True)
    monkeypatch.setattr(tuning, "shared_demonstrations", lambda count, by_em: count)
    close(padded, kf.learn(DEMOS, FRAMES, align=True), 1e-10)


def test_a_new_situation():
    skill = learn()
    path = skill.reproduce(NEW)
    assert rms(path.mean, DEMOS[4]) < rms(np.mean(DEMOS[:4], 0), DEMOS[4]) / 3
    close(path.mean[[0, -1]], NEW.b, 0.01)
    assert path.relevance[0, 0] > 0.99 and path.relevance[-1, 1] > 0.99
    close((path.relevance.sum(1), path.times), (np.ones(100), PHASE))
    bends = [np.abs(np.diff(x, 2, axis=0)).max() for x in (path.mean, DEMOS[4])]
    assert bends[0] < bends[1]


@pytest.mark.slow
def test_the_recorded_error_is_that_of_leaving_each_out():
    settings = {"shrinkage": 0.3, "slack": 0.2}
    skill, rest = learn(**settings), learn(DEMOS[1:4], FRAMES[1:4], **settings)
    expected = rms(rest.reproduce(FRAMES[0], 256).mean, read(DEMOS[0], np.linspace(0, 1, 256)))
    close(skill.held_out[0, 0], expected, 1e-5)
    assert (skill.n_components, skill.shrinkage, skill.slack) == (24, 0.3, 0.2)


def test_the_settings_follow_the_evidence():
    """The tool stays far from the frame that matters, and passes close by one that does not."""
    rng = np.random.default_rng(0)
    local = np.column_stack([3 + PHASE, 0.1 * np.sin(16 * np.pi * PHASE)])
    origins = rng.uniform(-0.3, 0.3, (5, 2, 2)) + [[0, 0], [3.5, 0]]
    frames = [kf.Frames([np.eye(2)] * 2, b) for b in origins]
    demos = [local + b[0] + 1e-3 * rng.normal(size=local.shape) for b in origins]
    skill = kf.learn(demos[:4], frames[:4])
    assert skill.slack == 0 and skill.n_components == 64
    assert rms(skill.reproduce(frames[4]).mean, demos[4]) < 0.02


def test_a_tool_that_keeps_its_distance_from_the_goal_still_ends_there():
    aside = [kf.Frames(f.A, f.b - [[0], [0.5]] * f.A[:, :, 0]) for f in FRAMES]
    close(learn(frames=aside[:4]).reproduce(aside[4]).mean[[0, -1]], NEW.b, 0.01)


def test_rigid_motion_and_units():
    turn, shift, s = np.array([[0.6, -0.8], [0.8, 0.6]]), np.array([500.0, -7]), 1e-4
    moved = [kf.Frames(turn @ f.A, s * (f.b @ turn.T + shift)) for f in FRAMES]
    plain = learn().reproduce(NEW)
    close(learn().reproduce(kf.Frames(turn @ NEW.A, NEW.b @ turn.T)).mean, plain.mean @ turn.T)
    path = learn([s * (x @ turn.T + shift) for x in DEMOS[:4]], moved[:4]).reproduce(moved[4])
    close(
        (path.mean / s - shift, path.cov / s**2), (plain.mean @ turn.T, turn @ plain.cov @ turn.T)
    )


def test_unequal_lengths_rates_and_dates():
    rng = np.random.default_rng(1)
    phases = [np.sort([0, 1, *rng.uniform(size=T) ** 1.5]) for T in (400, 500, 700, 900)]
    demos = [pd.DataFrame(read(x, phase)) for x, phase in zip(DEMOS[:4], phases, strict=True)]
    times = [1.7e9 + duration * phase for duration, phase in zip((2, 3, 4, 7), phases, strict=True)]
    times[0] = pd.Series(pd.to_datetime(times[0], unit="s", utc=True))
    path = learn(demos, times=times).reproduce(NEW)
    close(path.mean, learn().reproduce(NEW).mean, 3e-3)
    close(path.times, 4 * PHASE, 1e-6)


def test_a_moving_frame_is_followed():
    def moving(frames, drift):
        return kf.Frames(frames.A, frames.b + drift[:, None])

    drifts = np.random.default_rng(2).normal(size=(5, 1, 2)) * np.sin(3 * PHASE)[:, None]
    skill = learn(DEMOS[:4] + drifts[:4], list(map(moving, FRAMES[:4], drifts)))
    close(skill.reproduce(moving(NEW, drifts[4])).mean, learn().reproduce(NEW).mean + drifts[4])


@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_demonstrations(count):
    skill = learn(DEMOS[:count], FRAMES[:count])
    own, path = skill.reproduce(FRAMES[0]), skill.reproduce(NEW)
    assert rms(own.mean, DEMOS[0]) < (0.01, 0.1)[count - 1]
    close(path.mean[[0, -1]], NEW.b, 0.01)
    assert rms(path.mean, DEMOS[4]) < rms(DEMOS[0], DEMOS[4]) / 2
    assert (skill.held_out_error is None) == (count == 1)
    assert np.linalg.eigvalsh(path.cov).min() > 0


def test_exact_ends_and_identical_demonstrations_keep_a_covariance():
    own = [kf.Frames(f.A, x[[0, -1]]) for x, f in zip(DEMOS, FRAMES, strict=True)]
    for skill in learn(frames=own[:4]), learn([DEMOS[0]] * 4, [own[0]] * 4):
        variances = np.linalg.eigvalsh(skill.reproduce(own[4]).cov)
        assert variances.min() > 1e-10


def test_alignment_takes_out_pauses():
    def paused(x, at):
        return np.concatenate([x[:at], np.tile(x[at], (60, 1)), x[at:]])

    demos = list(map(paused, DEMOS[:4], (15, 40, 60, 85)))
    plain, aligned = (learn(demos, align=align).reproduce(NEW).mean for align in (False, True))
    steady = learn().reproduce(NEW).mean
    assert rms(aligned, steady) < rms(plain, steady) / 2


def product_then_regression(skill):
    frames = kf.Frames(NEW.A, NEW.b / skill.scale).with_time()
    gmm = equations.product(skill.model.means, skill.model.covs, frames.A, frames.b)
    return skill.scale * [equations.gmr(skill.model.weights, *gmm, [t], (0,))[0] for t in PHASE]


@pytest.mark.slow
def test_the_textbook_model():
    skill = learn(model=kf.TPGMM, n_components=4, reg=0.01)
    close(skill.reproduce(NEW).mean, product_then_regression(skill))
    X = np.concatenate(list(map(kf.Frames.to_local, FRAMES[:4], DEMOS[:4]))) / skill.scale
    X = np.concatenate([np.tile(PHASE, 4)[:, None, None].repeat(2, 1), X], -1)
    close(kf.em_step(skill.model, X, reg=0.01).model.means, skill.model.means, 0.03)


@pytest.mark.slow
def test_a_subspace_model():
    skill = learn(model=kf.TPMPPCA, n_factors=1, n_components=6, reg=0.01)
    assert skill.model.loadings.shape == (6, 2, 3, 1)
    close(skill.reproduce(NEW).mean, product_then_regression(skill))


@pytest.mark.slow
def test_frames_may_come_from_a_batch_or_a_network():
    skill, stack = learn(), jax.tree.map(lambda *a: np.stack(a), *FRAMES)
    stack.A[1, 0] = 0
    paths = jax.jit(jax.vmap(skill.reproduce))(stack)
    assert paths.status.ok.tolist() == [True, False, True, True, True]
    close(jax.tree.map(lambda a: a[4], paths), skill.reproduce(NEW))

    @jax.jit
    def moments(A, b):
        path = skill.reproduce(kf.Frames(A, b), 5)
        return path.mean, path.cov

    check_grads(moments, (NEW.A, NEW.b), order=1, modes=["rev"], eps=1e-6)


def test_float32():
    single = lambda tree: jax.tree.map(np.float32, tree)  # noqa: E731
    path, expected = (
        learn(single(DEMOS[:4]), single(FRAMES[:4])).reproduce(single(NEW)),
        learn().reproduce(NEW),
    )
    assert path.mean.dtype == np.float32
    close((path.mean, path.std), (expected.mean, expected.std), 1e-4)


def second(value, items):
    return [items[0], value, *items[2:4]]


BAD = {
    "4 demonstrations but 5 frames": lambda: learn(frames=FRAMES),
    "Demonstration 1: frames.A is singular": lambda: learn(
        frames=second(kf.Frames(0 * NEW.A, NEW.b), FRAMES)
    ),
    "Demonstration 1: It has 1 frames": lambda: learn(
        frames=second(kf.Frames(NEW.A[:1], NEW.b[:1]), FRAMES)
    ),
    "Demonstration 1: .*NaN .* row 50": lambda: learn(
        second(np.where(PHASE[:, None] > 0.5, np.nan, DEMOS[1]), DEMOS)
    ),
    r"Demonstration 1: .*shape \(T, 2\)": lambda: learn(second(DEMOS[1].T, DEMOS)),
    "Demonstration 1: .*backwards at row 1": lambda: learn(times=second(-PHASE, [PHASE] * 4)),
    "Demonstration 1: .*move over 3": lambda: learn(
        frames=second(kf.Frames(NEW.A, [NEW.b] * 3), FRAMES)
    ),
    "one kf.Frames for each": lambda: learn(frames=NEW),
    "reg has no effect without": lambda: learn(reg=0.1),
    "n_factors goes with": lambda: learn(model=kf.TPMFA),
    "2 frames of 2 dimensions; got 2 of 3": lambda: learn().reproduce(NEW.with_time()),
    "a row for each of 9 steps": lambda: learn().reproduce(kf.Frames(NEW.A, [NEW.b] * 3), 9),
}


@pytest.mark.parametrize("message", BAD)
def test_errors_name_the_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
