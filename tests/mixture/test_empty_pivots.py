"""`Triangular.whitening` gives zeros for an empty pivot, through both of its callers here."""

import jax.numpy as jnp
import numpy as np
from dense import close

import jaxkf as kf
from jaxkf.mixture.frames import product
from jaxkf.mixture.low_rank import whiten_rows


def test_a_row_that_adds_nothing_is_whitened_to_zero():
    rows = jnp.array([[[[2.0, 0, 0, 0], [-6, 0, 0, 0], [1, 3, 4, 0]]]])
    whitening, _ = whiten_rows(rows)
    assert (whitening[0, 0, 1] == 0).all()
    close((whitening @ rows)[0, 0], np.array([[1, 0, 0, 0], [0, 0, 0, 0], [0, 0.6, 0.8, 0]]))


def test_a_direction_that_no_frame_constrains_gets_no_variance_and_spoils_no_other():
    frames = kf.Frames(jnp.stack([jnp.eye(2)] * 2), jnp.array([[0.0, 0], [4, 0]]))
    only_the_first_axis = jnp.broadcast_to(jnp.diag(jnp.array([1.0, 0])), (1, 2, 2, 2))
    (mean, cov), _ = product(frames, jnp.zeros((1, 2, 2)), only_the_first_axis)
    close((mean[0], cov[0]), (np.array([2.0, 0]), np.diag([0.5, 0])))
