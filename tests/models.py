"""Small models that several test files use."""

import numpy as np

import jaxkf as kf

UNIT = kf.StateSpaceModel(A=1, H=1, Q=1, R=1, P0=1)
CV = kf.StateSpaceModel(A=[[1, 1], [0, 1]], H=[[1, 0]], Q=np.eye(2), R=1, P0=np.eye(2))
CV_Z = np.array([1.0, 3.0, 4.0])
NILE = kf.StateSpaceModel(A=1, H=1, Q=1469.1, R=15099, P0="diffuse")
