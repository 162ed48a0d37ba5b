"""Recorded demonstrations: Calinon's tutorial data, Idiap's reaches and DLR's SARA robot."""

import equations
import numpy as np
import pytest
from dense import close

import jaxkf as kf

SETS = ["calinon_data02", "reach_target", "dlr_sara"]


def demonstrations(data):
    """Each demonstration as samples [phase, position], with its frames."""
    lengths = data.get("lengths", [data["x"].shape[1]] * len(data["x"]))
    return [
        (np.column_stack([np.linspace(0, 1, T), x[:T]]), kf.Frames(A, b).with_time())
        for x, T, A, b in zip(data["x"], lengths, data["A"], data["b"], strict=True)
    ]


def test_projection_matches_the_authors(recorded):
    data = recorded("calinon_data02")
    for t, x, A, b, stored in zip(
        *map(data.get, ["t", "x", "A", "b", "x_local_stored"]), strict=True
    ):
        close(kf.Frames(A, b).with_time().to_local(np.column_stack([t, x])), stored)


@pytest.mark.parametrize("name", SETS)
def test_em_matches_the_equations(recorded, name):
    X = np.concatenate([frames.to_local(x) for x, frames in demonstrations(recorded(name))])
    start = kf.TPGMM.init(X, n_components=3, phase=X[:, 0, 0])
    model, history = equations.em((start.weights, start.means, start.covs), X, 5)
    result = kf.em(start, X, reg=0, tol=None, max_iter=5)
    close((result.model, result.history), (model, history))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", SETS)
@pytest.mark.slow
def test_frames_predict_a_held_out_demonstration(recorded, name, dtype):
    """Adapting to the frames must beat the average of the other demonstrations."""
    demos, errors = demonstrations(recorded(name)), []
    X = np.concatenate([frames.to_local(x) for x, frames in demos]).astype(dtype)
    owner = np.concatenate([np.full(len(x), i) for i, (x, _) in enumerate(demos)])
    t = np.linspace(0, 1, 100)
    paths = np.array([[np.interp(t, x[:, 0], c) for c in x.T[1:]] for x, _ in demos]).mT
    for i, (_, frames) in enumerate(demos):
        start = kf.TPGMM.init(X, n_components=5, phase=X[:, 0, 0], sample_weights=owner != i)
        model = kf.em(start, X, sample_weights=owner != i).model
        guesses = kf.gmr(model.adapt(frames), t[:, None]).mean, np.delete(paths, i, 0).mean(0)
        errors.append([np.sqrt(((g - paths[i]) ** 2).sum(-1).mean()) for g in guesses])
    adapted, averaged = np.mean(errors, axis=0)
    assert adapted < averaged
