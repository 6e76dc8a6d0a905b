"""Where to start a lam: on a polynomial through the answers at its neighbours."""

import numpy as np

from jaxreg.linalg.products import matmul

# Weights that add up to more than this in size would magnify the errors of the answers too much.
# Repeated, zero or wildly uneven lams give such weights.
_MOST_MAGNIFIED = 100


def interpolate(known: np.ndarray, theta: np.ndarray, wanted: np.ndarray, order: int) -> np.ndarray:
    """Lagrange's polynomial through the `order` nearest of `known`, at each of `wanted`.

    `known` are rising positions along the path, with a row of theta for each. Past the last of
    them, only a straight line is trusted.
    """
    above = np.searchsorted(known, wanted)
    order = min(order if above[-1] < len(known) else 2, len(known))
    nodes = np.clip(above - order // 2, 0, len(known) - order)[:, None] + np.arange(order)
    at, own = known[nodes], np.eye(order, dtype=bool)
    factors = (wanted[:, None] - at)[:, None] / (at[..., None] - at[:, None])
    lagrange = np.where(own, 1, factors).prod(-1)
    wild = ~(abs(lagrange).sum(1) <= _MOST_MAGNIFIED)
    lagrange[wild] = nodes[wild] == np.maximum(above[wild] - 1, 0)[:, None]
    weights = np.zeros((len(wanted), len(known)))
    np.put_along_axis(weights, nodes, lagrange, axis=1)
    return matmul(weights, theta)
