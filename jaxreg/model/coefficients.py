"""`Coefficients`: a model's theta as a table of contrasts, with their Wald tests.

`base_levels.py` says what the contrasts are, and `estimate.py` gives their variances. This serves
`Model.table`, the tables of a summary, and the table that `resample` gives.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import diags_array

from jaxreg.model.assessment import Assessment, Table, check_level, theta_table, wald_tests
from jaxreg.model.base_levels import Coding, against_base_levels
from jaxreg.model.context import Context
from jaxreg.model.estimate import Estimate
from jaxreg.model.features import layout_of


@dataclass(frozen=True, eq=False)
class Coefficients:
    """The three parts of a model, and the contrasts that follow from them."""

    context: Context
    theta: np.ndarray
    assessment: Assessment

    @cached_property
    def estimate(self) -> Estimate | None:
        """The unpenalized estimate, or None if the model has no covariance."""
        if self.assessment.covariance is None:
            return None
        return Estimate.of(self.theta, self.assessment, self.context.family.n_outputs)

    @property
    def has_intercept(self) -> bool:
        """Whether an intercept was fitted. If none was, theta_0 is 0 and has no variance."""
        has_variance = self.estimate is not None and self.estimate.covariance[:, 0, 0].any()
        return bool(has_variance or self.theta[0].any())

    @cached_property
    def coding(self) -> Coding:
        """The matrix that turns theta into contrasts with base levels, and its rows' labels."""
        layout = layout_of(self.context)
        # The family says whether there can be an intercept, and `self` whether one was fitted.
        if self.context.family.has_intercept:
            return against_base_levels(layout, self.has_intercept, self.estimate)

        # Cox's baseline hazard absorbs what an intercept would, so the intercept's row is zeroed.
        coding = against_base_levels(layout, has_constant=True, estimate=self.estimate)
        is_slope = np.arange(len(self.theta)) > 0
        keep_slopes = diags_array(is_slope.astype(float), format="csr")
        return coding._replace(contrasts=keep_slopes @ coding.contrasts)

    @cached_property
    def contrast_values(self) -> np.ndarray:
        """The contrasts of theta itself, which may be penalized, of shape (n + 1, outputs)."""
        values = self.coding.contrasts @ self.theta.reshape(len(self.theta), -1)
        if self.context.family.n_outputs > 1:
            # Adding a constant to every class changes no probability. The unpenalized estimate
            # adds up to 0 over the classes, but a lasso's need not, so it is centred to match.
            values = values - values.mean(axis=1, keepdims=True)
        return np.asarray(values)

    def table(self, level: float) -> Table:
        """Return `Model.table`: the contrasts and their tests, or with no covariance, theta."""
        check_level(level)
        table = theta_table(self.context, self.theta)
        if self.estimate is None:
            return table

        rows = self.coding.rows
        output_count = self.theta[0].size
        names = [row.feature.name for row in rows]
        table["name"] = np.array(names * output_count, object)
        table["coef"] = self.contrast_values.T.flatten()
        table |= self._test_columns(self.estimate, level)
        if any(row.base for row in rows):
            bases = [", ".join(row.base.values()) for row in rows]
            table["base"] = np.array(bases * output_count, object)
        return table

    def _test_columns(self, estimate: Estimate, level: float) -> Table:
        values, variances = estimate.values_and_variances(self.coding.contrasts)
        columns = wald_tests(values, variances, estimate.dof[:, None], level)
        if self.assessment.unpenalized is not None:
            columns = {"unpenalized": values} | columns
        # Each has the shape (contrasts, targets, classes), but a table runs through the contrasts
        # of one output before those of the next.
        return {name: np.moveaxis(column, 0, -1).flatten() for name, column in columns.items()}
