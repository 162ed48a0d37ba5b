"""Default settings on recorded demonstrations, each left out in turn."""

import numpy as np
import pytest

from bench import movements
from bench.recorded import unpack

pytestmark = pytest.mark.slow

# The textbook TP-GMM's error, with its best K and regularizer in hindsight.
BASELINES = {"calinon_data02": 0.268, "reach_target": 5.79, "dlr_sara": 0.0762}


def test_error_and_coverage(recorded):
    found = np.array([movements.accuracy(*unpack(recorded(name))) for name in BASELINES])
    ratios, inside = found[:, 0] / list(BASELINES.values()), found[:, 2]
    assert ratios.max() <= 1 and np.exp(np.log(ratios).mean()) <= 0.85
    assert inside.min() >= 0.8 and inside.mean() <= 0.99


def test_orientation_beats_four_numbers(recorded):
    data = recorded("dlr_sara")
    quats = [movements.resampled(q) for q in data["quat"]]
    # Frames that leave four numbers as they are can only average them.
    averaged = movements.degrees(
        (np.mean(quats[:i] + quats[i + 1 :], 0), quats[i]) for i in range(4)
    )
    assert movements.angle(data) < averaged
