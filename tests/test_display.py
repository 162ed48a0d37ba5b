"""Pictures must hold the numbers that they are of, and models must print theirs."""

import jax
import numpy as np
import pytest
from dense import close
from matplotlib.figure import Figure
from storage.examples import EXAMPLES, NILE

import jaxkf as kf


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_band_is_the_interval_and_skips_diffuse_steps(ax):
    found = kf.Gaussian(np.array([[9.0], [1], [2]]), np.array([np.inf, 4, 4]).reshape(3, 1, 1))
    assert kf.plot.states(found, times=[5, 6, 7], ax=ax) is ax
    close(ax.lines[0].get_xydata(), np.array([[5, np.nan], [6, 1], [7, 2]]))
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    close((heights.min(), heights.max()), (1 - 3.919928, 2 + 3.919928), 1e-6)


def test_a_forecast_follows_its_series(ax):
    ahead = EXAMPLES["fit"]().forecast(5)
    kf.plot.forecast(ahead, NILE, ax=ax)
    assert str(ax.lines[1].get_xdata()[0]).startswith("1971")
    kf.plot.forecast(ahead, NILE.to_numpy(), ax=(plain := Figure().subplots()))
    close(plain.lines[1].get_xydata(), np.column_stack([100 + np.arange(5), ahead.mean]))


def test_panels(ax):
    result = EXAMPLES["fit"]()
    assert kf.plot.diagnostics(result, ax=ax) is ax
    e = result.residuals[1:, 0] - result.residuals[1:, 0].mean()
    close(ax.child_axes[3].patches[0].get_height(), e[1:] @ e[:-1] / (e @ e))
    level = kf.plot.components(result, ax=Figure().subplots())
    close(level.lines[0].get_ydata()[0], 1111.67, 1e-5)
    with pytest.raises(ValueError, match="one Axes or 4"):
        kf.plot.diagnostics(result, ax=[ax, ax])


def test_an_ellipse_is_the_95_percent_region(ax):
    result = EXAMPLES["em"]()
    kf.plot.mixture(result.model, columns=(2, 0), frame=1, ax=ax)
    d = ax.patches[0].get_xy() - result.model.means[0, 1, [2, 0]]
    precision = np.linalg.inv(result.model.covs[0, 1][np.ix_([2, 0], [2, 0])])
    close(np.vecdot(d @ precision, d), np.full(len(d), 5.991465), 1e-6)
    close(kf.plot.convergence(result, ax=ax).lines[0].get_ydata(), result.history)


def test_demonstrations_in_the_plane_and_in_space(ax):
    demos, frames = kf.datasets.simulated_reaches(count=2)
    path = EXAMPLES["skill"]().reproduce(frames[1])
    kf.plot.demonstrations(demos, frames[1], path, ax=ax)
    close(ax.lines[2].get_xydata(), path.mean)
    close(ax.lines[-1].get_xydata()[0], frames[1].b[1])
    assert len(kf.plot.relevance(path, ax=Figure().subplots()).collections) == 2
    space, helix = Figure().add_subplot(projection="3d"), np.column_stack([demos[0], path.times])
    kf.plot.demonstrations([helix], frames[0].with_time(), ax=space)
    close(np.transpose(space.lines[0].get_data_3d()), helix)


def test_printing():
    model = kf.StateSpaceModel(A=1, H=1, Q=0.5, R=np.ones((30, 1, 1)), P0=2)
    assert repr(model) == "StateSpaceModel(A=1., Q=0.5, H=1., R=float64[30, 1, 1], P0=2.)"
    assert "'noise.variance': 15098.5" in repr(EXAMPLES["fit"]())
    assert "n_components=24" in repr(EXAMPLES["skill"]())
    assert "Q is not positive" in repr(
        kf.kalman_filter(model.replace(Q=-1), np.ones(30), throw=False)
    )
    printed = []
    jax.eval_shape(lambda model: printed.append(repr(model)), model)
    assert "Q=float64[]" in printed[0]
