"""The textbook filter and Rauch-Tung-Striebel smoother in 150 digits, for huge priors."""

import mpmath
import numpy as np

DIFFUSE = mpmath.mpf(10) ** 40


@mpmath.workdps(150)
def smooth(model, z, mean, cov, diffuse=()):
    """The log-likelihood and the filtered and smoothed moments, from the first predicted state.

    The model has constant A, H, Q and R. The states in `diffuse` get a variance of 1e40, and
    the log-likelihood the term that keeps it finite as that grows.
    """
    matrix = lambda a: mpmath.matrix(np.atleast_2d(a).tolist())  # noqa: E731
    A, Q, x, P = matrix(model.A), matrix(model.Q), matrix(mean).T, matrix(cov)
    for i in diffuse:
        P[i, i] += DIFFUSE
    value, filtered = len(diffuse) * mpmath.log(2 * mpmath.pi * DIFFUSE) / 2, []
    for row in z.reshape(len(z), -1):
        if (seen := np.isfinite(row)).any():
            H = matrix(np.atleast_2d(model.H)[seen])
            C, v = (
                H * P * H.T + matrix(np.atleast_2d(model.R)[seen][:, seen]),
                matrix(row[seen]).T - H * x,
            )
            value -= (mpmath.log(mpmath.det(2 * mpmath.pi * C)) + (v.T * C**-1 * v)[0]) / 2
            K = P * H.T * C**-1
            x, P = x + K * v, P - K * C * K.T
        filtered.append((x, P))
        x, P = A * x, A * P * A.T + Q
    smoothed, cross = [filtered[-1]], []
    for x, P in filtered[-2::-1]:
        (later, spread), predicted = smoothed[0], A * P * A.T + Q
        G = P * A.T * predicted**-1
        smoothed.insert(0, (x + G * (later - A * x), P + G * (spread - predicted) * G.T))
        cross.insert(0, spread * G.T)
    stack = lambda matrices: np.array([a.tolist() for a in matrices], float)  # noqa: E731
    moments = lambda pairs: (stack(x for x, _ in pairs)[..., 0], stack(P for _, P in pairs))  # noqa: E731
    return float(value), moments(filtered), (*moments(smoothed), stack(cross))
