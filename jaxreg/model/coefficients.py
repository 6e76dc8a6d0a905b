"""A model's coefficients as a table, in which each row is about one contrast."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import diags_array

from jaxreg.model.assessment import Assessment, Table, named_rows, tail, wald_tests
from jaxreg.model.base_levels import Coding, against_bases
from jaxreg.model.context import Context
from jaxreg.model.estimate import Estimate
from jaxreg.model.features import features_of


@dataclass(frozen=True, eq=False)
class Coefficients:
    """Those of a model with that theta."""

    context: Context
    theta: np.ndarray
    found: Assessment

    @cached_property
    def estimate(self) -> Estimate | None:
        if self.found.covariance is None:
            return None
        return Estimate.of(self.theta, self.found, self.context.family.n_outputs)

    @property
    def has_intercept(self) -> bool:
        """Without one, theta_0 is exactly 0 and has no variance."""
        varies = self.estimate is not None and self.estimate.covariance[:, 0, 0].any()
        return bool(varies or self.theta[0].any())

    @cached_property
    def coding(self) -> Coding:
        features = features_of(self.context)
        if self.context.family.has_intercept:
            return against_bases(features, self.has_intercept, self.estimate)
        # Cox's baseline hazard takes up what an intercept would, and theta_0 stays 0.
        coding = against_bases(features, has_constant=True, estimate=self.estimate)
        slopes_only = diags_array(np.sign(np.arange(len(self.theta))), dtype=float, format="csr")
        return coding._replace(contrasts=slopes_only @ coding.contrasts)

    @cached_property
    def contrasts(self) -> np.ndarray:
        """The model's own, with a column for each target or class."""
        values = self.coding.contrasts @ self.theta.reshape(len(self.theta), -1)
        if self.context.family.n_outputs > 1:
            # Without a penalty the classes add up to 0. Under a lasso they need not.
            values = values - values.mean(1, keepdims=True)
        return np.asarray(values)

    def table(self, level: float) -> Table:
        """Without a covariance it holds theta itself."""
        tail(level)
        table = named_rows(self.context, self.theta)
        if self.estimate is None:
            return table
        rows = self.coding.rows
        outputs = self.theta[0].size
        table["name"] = np.array([row.feature.name for row in rows] * outputs, object)
        table["coef"] = self.contrasts.T.flatten()
        table |= self._tests(self.estimate, level)
        if any(row.base for row in rows):
            bases = [", ".join(row.base.values()) for row in rows]
            table["base"] = np.array(bases * outputs, object)
        return table

    def _tests(self, estimate: Estimate, level: float) -> Table:
        values, variances = estimate.of_contrasts(self.coding.contrasts)
        columns = wald_tests(values, variances, estimate.dof[:, None], level)
        if self.found.unpenalized is not None:
            columns = {"unpenalized": values} | columns
        return {name: np.moveaxis(column, 0, -1).flatten() for name, column in columns.items()}
