"""How many independent rows of equal weight would say as much as the rows of a dataset."""

import numpy as np

from jaxreg.data import cluster
from jaxreg.data.dataset import Dataset
from jaxreg.data.groups import Groups
from jaxreg.data.weighting import Weighting
from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import ratio

# This many random directions stand for all the columns of X and y. They give the design effect to
# within about a tenth.
_DIRECTIONS = 16


def effective_rows(data: Dataset) -> float:
    """Return Kish's (1965) effective size, divided by the design effect of any groups."""
    size = Weighting("sampling", data.weight_sums).effective_size
    if cluster.spans_processes(data.mesh) or data.groups is None:
        return size
    return size / _design_effect(data, data.groups)


def _design_effect(data: Dataset, groups: Groups) -> float:
    """Return the factor by which groups of rows raise the variance of X'y (Rao and Scott, 1981).

    That is the variance of the sums over groups, against the variance if each row stood alone. It
    is measured on the products of random directions in the centred X and y.
    """
    n = data.features
    mean = np.asarray(data.moments.mean, float)
    directions = np.random.default_rng(0).normal(size=(_DIRECTIONS, len(mean)))
    directions *= ratio(1.0, np.sqrt(data.moments.variance))
    # These act as thetas, whose intercepts centre X.
    along_x = np.c_[-directions[:, :n] @ mean[:n], directions[:, :n]]

    group_sums = np.zeros((groups.size, _DIRECTIONS))
    group_weights = np.zeros(groups.size)
    power_sums = np.zeros((3, _DIRECTIONS))  # Of weight^2 times the products^0, ^1 and ^2.
    for batch in data.batches():
        y = np.asarray(data.family.solver_y(batch.y))
        weights = batch.weights.astype(float)
        along_y = (y - mean[n:]) @ directions[:, n:].T
        products = np.asarray(predictor(batch.X, along_x)) * along_y
        np.add.at(group_sums, groups.of(batch), weights[:, None] * products)
        np.add.at(group_weights, groups.of(batch), weights)
        power_sums += [weights**2 @ products**power for power in range(3)]

    centre = group_sums.sum(0) / group_weights.sum()
    by_groups = ((group_sums - group_weights[:, None] * centre) ** 2).sum()
    by_rows = (power_sums[2] - 2 * centre * power_sums[1] + centre**2 * power_sums[0]).sum()
    return max(float(ratio(by_groups, by_rows)), 1.0)
