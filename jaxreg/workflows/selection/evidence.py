"""How many independent rows of equal weight would say as much as the rows of a fit."""

import numpy as np

from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import ratio
from jaxreg.workflows.data import cluster
from jaxreg.workflows.data.groups import Groups
from jaxreg.workflows.data.weighting import Weighting
from jaxreg.workflows.prepared import PreparedFit

_DIRECTIONS = 16  # random ones stand for all the columns, and are good to about a tenth


def _design_effect(job: PreparedFit, groups: Groups) -> float:
    """How many times the groups raise the variance of X'y (Rao and Scott, 1981)."""
    mean, n = np.asarray(job.moments.mean, float), job.encoding.features
    directions = np.random.default_rng(0).normal(size=(_DIRECTIONS, len(mean)))
    directions *= ratio(1.0, np.sqrt(job.moments.variance))
    along_x = np.c_[-directions[:, :n] @ mean[:n], directions[:, :n]]
    sums, weights = np.zeros((groups.size, _DIRECTIONS)), np.zeros(groups.size)
    by_rows = np.zeros((3, _DIRECTIONS))  # of w^2, times each power of the products
    for batch in job.source.batches():
        y, w = np.asarray(job.family.fitted_part(batch.y)), batch.weights.astype(float)
        products = np.asarray(predictor(batch.X, along_x)) * ((y - mean[n:]) @ directions[:, n:].T)
        np.add.at(sums, groups.of(batch), w[:, None] * products)
        np.add.at(weights, groups.of(batch), w)
        by_rows += [w**2 @ products**power for power in range(3)]
    centre = sums.sum(0) / weights.sum()
    apart = (by_rows[2] - 2 * centre * by_rows[1] + centre**2 * by_rows[0]).sum()
    return max(float(ratio(((sums - weights[:, None] * centre) ** 2).sum(), apart)), 1.0)


def effective_rows(job: PreparedFit) -> float:
    """Kish's (1965) effective size, less what rows of one group have in common."""
    size = Weighting("sampling", job.weight_sums).effective_size
    groups = None if cluster.spans_processes(job.mesh) else job.groups
    return size / (1 if groups is None else _design_effect(job, groups))
