"""The description of each parameter that several public calls share.

`@documented()` appends a "Parameters" section to a call's docstring, so that `help()` is complete
although each description is written only once. `docs/reference.py` builds the reference page from
the same texts. They are for users, and each must make sense without the others.
"""

import inspect
import textwrap
from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])

HEADING = "Parameters\n----------"
_INDENT = "    "
# With this indent and the one that `help()` adds, a line takes at most 100 columns.
_TEXT_WIDTH = 92

SHARED = {
    "X": (
        "The features, of shape (rows, n). Do not add a column of ones for the intercept. The "
        "workflows, such as `fit`, also take a data frame, a SciPy sparse matrix, a "
        "`numpy.memmap` or a `Stream`."
    ),
    "y": (
        "The target, of shape (rows,) or (rows, targets). The workflows, such as `fit`, also take "
        "class labels of any type, the name of a column of X, or a list of such names."
    ),
    "theta": (
        "The intercept, followed by one coefficient for each column of X. With several targets or "
        "classes, theta has one column for each of them."
    ),
    "lam": (
        "The strength of the penalty, 0 or more. The penalty is added to the sum of the rows' "
        "losses, not to their mean. In the pure functions, such as `solve`, lam may have one "
        "value for each target or, with a `Banded` penalty, one for each group of columns."
    ),
    "lams": (
        "The values of lam to fit, in any order. In the workflows, such as `fit_cv`, None gives "
        "100 decreasing values, starting from one that shrinks the coefficients to 0 or nearly 0."
    ),
    "family": (
        "The kind of model, which determines the loss: 'gaussian' (or 'linear'), 'binomial' (or "
        "'logistic'), 'multinomial', 'poisson', 'gamma', 'negative_binomial', 'cox', or a family "
        "object such as `Tweedie(1.5)`."
    ),
    "penalty": (
        "The penalty on the coefficients: 'l2' (or 'ridge'), 'l1' (or 'lasso'), 'elasticnet', "
        "'group', 'banded', 'mcp', 'scad', or a penalty object such as `ElasticNet(0.2)`."
    ),
    "weights": (
        "A weight of 0 or more for each row. A weight of 2 gives the same fit as repeating the "
        "row. If X is a data frame, this may be the name of a column."
    ),
    "offset": (
        "A known value that is added to each row's linear predictor, such as the log of an "
        "exposure. If X is a data frame, this may be the name of a column."
    ),
    "exposure": (
        "Each row's exposure, such as years at risk, given as values or as the name of a column. "
        "It multiplies the row's mean: the family must have a log link, and the log of the "
        "exposure is added to the offset. It must be above 0 in a fit, but may be 0 in a "
        "prediction."
    ),
    "strata": (
        "For a Cox model, each row's stratum, given as labels or as the name of a column. Each "
        "stratum has its own baseline hazard."
    ),
    "entry": (
        "For a Cox model, the time after which each row is at risk, given as values or as the "
        "name of a column. For start-stop data, this is the start time."
    ),
    "intercept": "Whether to fit an intercept. If False, the intercept theta_0 is held at 0.",
    "standardize": (
        "Whether to penalize the coefficients as if each column had a standard deviation of 1. "
        "They are still reported in the units of X. In the workflows, such as `fit`, None "
        "standardizes the numeric columns of a data frame, but not its indicator columns. For "
        "arrays, and with a `Quadratic` penalty or your own `Penalty`, None means False."
    ),
    "weight_kind": (
        "What the weights mean, which matters for standard errors, intervals and resampling. Pass "
        "'frequency' if a weight counts identical rows, 'sampling' if it is the number of "
        "population members that the row represents, or 'precision' if y is a mean of that many "
        "observations. With None, if the weights are not all integers, each row counts as one "
        "observation."
    ),
    "dtype": (
        "The precision of the matrix products with X. 'float32' is faster but less accurate. None "
        "means 'float64'."
    ),
    "device": (
        "Where the matrix products with X run: 'host' for NumPy on the CPU, or a `jax.Device`. "
        "None chooses by the size of the problem."
    ),
    "mesh": "A `jax.sharding.Mesh` with one axis. The rows are divided among its devices.",
    "tol": (
        "The tolerance. A fit has the status CONVERGED once the estimated relative error of its "
        "coefficients is within tol. None means 1e-6 in float64, and 1e-3 in float32."
    ),
    "max_steps": "The maximum number of Newton steps. None means 1,000.",
    "learning_rate": "The step size of gradient descent, which multiplies the gradient.",
    "cv": (
        "How to split the rows for cross-validation: a number of folds, 'loo' for leave-one-out, "
        "a scikit-learn splitter, or (train, test) pairs of row numbers. None means 5 folds."
    ),
    "groups": (
        "Each row's group, given as labels or as the name of a column. The rows of a group are "
        "kept in the same fold."
    ),
    "rule": (
        "How to choose lam. 'min' takes the lam with the best score. '1se' takes the largest lam "
        "whose score is within one standard error of the best, which gives a simpler model."
    ),
    "metric": (
        "How to score the predictions: 'deviance', 'mae', 'error_rate', 'auc', 'r2', "
        "'correlation', a loss function `metric(y, prediction)`, or a scikit-learn scorer or its "
        "name. A Cox model takes 'deviance' or 'concordance'."
    ),
    "per_target": (
        "Whether to choose a separate lam for each column of y. Given a list of penalties, each "
        "column then gets its own choice of penalty too."
    ),
    "relax": (
        "Whether to blend each penalized fit with an unpenalized fit to the features that it "
        "selected, as in the relaxed lasso. Cross-validation chooses the blend along with lam."
    ),
    "scale_lam": (
        "Whether to scale lam in each fold by the fold's share of the total weight, as glmnet "
        "does. If False, every fold is fitted at the same lam."
    ),
    "predictions": (
        "Whether to keep each row's held-out prediction at the chosen lam, as `cv.predictions`."
    ),
    "formula": (
        "The model as a formula, such as 'y ~ bs(a, df=4) + b * c'. X must be a data frame. The "
        "left side of the formula takes the place of the argument y."
    ),
    "covariance": (
        "The kind of standard errors to compute: 'model' for model-based ones, or 'sandwich' "
        "(HC3) or 'hc0' for robust ones. With `groups`, the robust ones are clustered by group."
    ),
    "level": "The probability that an interval is meant to cover, such as 0.95.",
    "seed": "The seed for the random choice of rows. The same seed gives the same choice.",
    "factor": (
        "The penalty factors, which multiply lam: one number for all the columns, or one for each "
        "column. A factor of 0 leaves a column unpenalized, and None means 1. The workflows, such "
        "as `fit`, also take a dict with the factors of some columns, and a factor of infinity, "
        "which holds a coefficient at 0."
    ),
    "lower": (
        "The lower bounds on the coefficients, in any of the forms that `factor` takes. None "
        "means no bound."
    ),
    "upper": (
        "The upper bounds on the coefficients, in any of the forms that `factor` takes. None "
        "means no bound."
    ),
    "ax": "The matplotlib axes to draw on. None makes a new figure.",
    "sample_weight": (
        "A weight of 0 or more for each row. This is scikit-learn's name for `weights`."
    ),
    "class_weight": (
        "A factor for each class, which multiplies the weights of its rows. Pass a dict from "
        "labels to factors, or 'balanced' to give every class the same total weight."
    ),
}


def _entry(name: str, description: str) -> str:
    """Return one entry of a "Parameters" section: the name, and the description indented below."""
    wrapped = textwrap.fill(description, _TEXT_WIDTH, break_on_hyphens=False)
    return f"{name}\n{textwrap.indent(wrapped, _INDENT)}"


def documented(**descriptions: str) -> Callable[[F], F]:
    """Return a decorator that appends a "Parameters" section to a function's or class's docstring.

    A parameter takes its text from `descriptions` if it is there, and otherwise from `SHARED`. A
    parameter that is in neither raises a KeyError on import, so that none goes undescribed.
    """

    def add_section(call: F) -> F:
        lines = [inspect.cleandoc(call.__doc__ or ""), "", HEADING]
        for name in inspect.signature(call).parameters:
            if name not in ("self", "cls"):
                lines.append(_entry(name, descriptions.get(name) or SHARED[name]))
        call.__doc__ = "\n".join(lines)
        return call

    return add_section
