"""The covariance that a fit call is asked for: whether it has a meaning, and its pass over X."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxreg.design.block import Block
from jaxreg.inference.covariance import Covariance
from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.paths.regression import Regression
from jaxreg.workflows import dispersion
from jaxreg.workflows.data import cluster, inputs, placement
from jaxreg.workflows.data.groups import Groups
from jaxreg.workflows.prepared import PreparedFit

KINDS = ("model", "sandwich")


class Errors(NamedTuple):
    """What was asked for."""

    kind: str
    groups: Groups | None

    def description(self, job: PreparedFit) -> str:
        if self.kind == "model":
            return "model-based"
        if self.groups is not None:
            return f"sandwich, clustered in {self.groups.size:,} groups"
        if any(_are_proportions(job, target) for target in range(job.targets)):
            return "sandwich (HC0), with each proportion as one observation, whatever its weight"
        return "sandwich (HC0)"

    def check(self, job: PreparedFit, penalized: bool) -> None:
        """Refuse what would mislead, before any time is spent on the fit."""
        penalty, size = job.penalty, job.plan.outline.coefficients
        if self.kind not in KINDS:
            raise ValueError(f"covariance must be 'model' or 'sandwich'; got {self.kind!r}.")
        selects = penalized and (penalty.selects or penalty.known_by_prox)
        if selects or penalty.bounded:
            cause = f"the {penalty.describe()} penalty, which selects" if selects else "bounds"
            raise ValueError(
                f"Standard errors mislead under {cause}: they ignore that other data would hold "
                "other coefficients fixed. Use jaxreg.resample, or fit with the L2 penalty."
            )
        if self.kind == "model" and self.groups is not None:
            raise ValueError("covariance='model' ignores groups. Use covariance='sandwich'.")
        if self.kind == "model" and not job.family.has_likelihood:
            raise ValueError(
                f"The {job.family.name} loss is no model of y. Use covariance='sandwich'."
            )
        if size > SQUARE_LIMIT:
            raise ValueError(
                f"A covariance serves up to {SQUARE_LIMIT:,} coefficients; this model has "
                f"{size:,}. Use jaxreg.resample."
            )
        inputs.check_room((job.targets, size, size), 8, way_out="Fit fewer targets at a time.")

    def matrices(
        self, job: PreparedFit, regression: Regression, theta: np.ndarray, lams: np.ndarray
    ) -> np.ndarray:
        """For each target, at a scale of 1."""
        if self.groups is not None:
            self.groups.warn_if_few()
        scaled = np.asarray(regression.scaling.to_scaled(theta)).reshape(job.targets, -1)
        free, found = dispersion.was_estimated(job) and not dispersion.is_at_limit(job), []
        for target, (own, lam) in enumerate(zip(scaled, lams, strict=True)):
            covariance = Covariance(regression, target, own, lam, with_dispersion=free)
            blocks = self._blocks(job, regression, covariance.size)
            if self.kind == "model":
                sums = covariance.model_sums(block for block, _ in blocks)
            else:
                groups = 0 if self.groups is None else self.groups.size
                sums = covariance.sandwich_sums(blocks, groups, not _are_proportions(job, target))
            found.append(covariance.matrix(cluster.total(job.mesh, sums)))
        return np.array(found)

    def _blocks(
        self, job: PreparedFit, regression: Regression, size: int
    ) -> Iterator[tuple[Block, np.ndarray | None]]:
        rows = placement.block_rows(3 * size * job.family.n_outputs, job.source)
        whole = job.family.couples_rows
        for batch in job.source.batches() if whole else placement.blocks(job.source, rows):
            block = placement.standardized_block(batch, job.family, regression.scaling)
            yield block, None if self.groups is None else self.groups.of(batch)


def _are_proportions(job: PreparedFit, target: int) -> bool:
    """Then a weight counts a row's trials, and the row is still one observation."""
    at = job.encoding.features + target
    mean, variance = job.moments.mean[at], job.moments.variance[at]
    return job.family.name == "binomial" and bool(variance < mean * (1 - mean) * (1 - job.eps**0.5))
