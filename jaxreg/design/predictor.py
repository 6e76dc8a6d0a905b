"""eta for rows as the user gave them, computed where they are."""

import jax
import numpy as np

from jaxreg.design.host_matrix import Stored
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul


def predictor(X: Stored | jax.Array, theta: np.ndarray) -> Array:
    """theta_0 + X theta_1..n, for theta of shape (..., n + 1). Rows come first in the result."""
    slopes = theta[..., 1:].reshape(theta[..., 0].size, X.shape[1])
    eta = matmul(slopes, X.T) if isinstance(X, Array) else (X @ slopes.T).T
    eta += theta[..., 0].reshape(-1, 1)
    return namespace(eta).moveaxis(eta.reshape(*theta.shape[:-1], X.shape[0]), -1, 0)
