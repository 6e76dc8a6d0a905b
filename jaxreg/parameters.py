"""What each parameter means, said once for all the calls that take it."""

import inspect
import textwrap
from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])

HEADING = "Parameters\n----------"
SHARED = {
    "X": "The features, of shape (rows, n), with no column of ones. The fit calls also take a "
    "data frame, a SciPy sparse matrix, a `numpy.memmap` or a `Stream`.",
    "y": "The target, of shape (rows,) or (rows, targets). The fit calls also take class labels "
    "of any type, or the name of a column of X, or a list of names.",
    "theta": "The intercept, then a coefficient for each column of X; with many targets or "
    "classes, a column for each.",
    "lam": "The strength of the penalty, 0 or more, against the sum of the rows' losses. In the "
    "pure functions it may have one value for each target, or under `Banded` for each group.",
    "lams": "Values of lam, in any order. In the fit calls, None gives 100 that fall from the "
    "null model.",
    "family": "The loss: 'gaussian' (or 'linear'), 'binomial' (or 'logistic'), 'multinomial', "
    "'poisson', 'gamma', 'negative_binomial', 'cox', or a family object.",
    "penalty": "'l2' (or 'ridge'), 'l1' (or 'lasso'), 'elasticnet', 'group', 'banded', 'mcp', "
    "'scad', or a penalty object.",
    "weights": "A weight of 0 or more for each row, where 2 is a repeated row. With a frame, the "
    "fit calls also take a column's name.",
    "offset": "A known term of each row's linear predictor, such as the log of an exposure. With "
    "a frame, the fit calls also take a column's name.",
    "exposure": "For a family with a log link, what multiplies each row's mean, such as years at "
    "risk: values, or a column's name. Its log is added to the offset. Only a row that is "
    "predicted may have 0.",
    "strata": "For Cox, a label for each row, or a column's name. Each stratum has its own "
    "baseline hazard.",
    "entry": "For Cox, the time after which each row is at risk, or a column's name. For "
    "start-stop rows it is the start.",
    "intercept": "If False, theta_0 is held at 0.",
    "standardize": "Penalize the coefficients of columns scaled to unit sd. They are still "
    "reported in the units of X. In the fit calls, None scales a frame's numbers and leaves its "
    "indicators alone; for arrays, and under `Quadratic` or `Penalty`, it is False.",
    "weight_kind": "What the weights stand for, in errors, intervals and resampling: 'frequency', "
    "'sampling' or 'precision'. None counts each row once if they are fractional.",
    "dtype": "'float32' for quicker and rougher products with X. None is float64.",
    "device": "Where the products with X run: 'host' for NumPy, or a `jax.Device`. None lets the "
    "size of the work decide.",
    "mesh": "A `jax.sharding.Mesh` with one axis, over whose devices the rows are spread.",
    "tol": "The relative error in the coefficients that earns CONVERGED. None is 1e-6 in float64 "
    "and 1e-3 in float32.",
    "max_steps": "The most Newton steps. None is 1,000.",
    "learning_rate": "The length of a step, as a multiple of the gradient.",
    "cv": "A number of folds (None is 5), 'loo', a scikit-learn splitter, or (train, test) pairs "
    "of row numbers.",
    "groups": "A label for each row, or a column's name. Rows that share one stay in one fold.",
    "rule": "'min' for the best lam, or '1se' for the largest within one standard error of it.",
    "metric": "'deviance', 'mae', 'error_rate', 'auc', 'r2', 'correlation', a loss "
    "`metric(y, prediction)`, or a scikit-learn scorer or its name. For Cox, 'deviance' or "
    "'concordance'.",
    "per_target": "Choose a lam, and one of a list of penalties, for each column of y.",
    "relax": "Blend each fit with the unpenalized fit on its support, and choose the blend too.",
    "scale_lam": "Give each fold the same lam over its total weight, as glmnet does, and not the "
    "same lam.",
    "predictions": "Keep each row's held-out prediction at the chosen lam, as `cv.predictions`.",
    "formula": "The model as text, such as 'y ~ bs(a, df=4) + b * c', for X a frame. Its left side "
    "takes the place of y.",
    "covariance": "'model', 'sandwich' (HC3) or 'hc0' gives standard errors. `groups` clusters "
    "the last two.",
    "level": "The share that an interval is to cover.",
    "seed": "Fixes the random choice of rows.",
    "factor": "What multiplies lam for each column, where 0 leaves it unpenalized: one number, "
    "or one for each column. The fit calls also take a dict that names some, and infinity, which "
    "holds a coefficient at 0. None is 1.",
    "lower": "The least value of each coefficient, given as `factor` is. None is no bound.",
    "upper": "The greatest value of each coefficient, given as `factor` is. None is no bound.",
    "ax": "The matplotlib axes to draw on. None makes a new figure.",
    "sample_weight": "An estimator's name for `weights`.",
    "class_weight": "A dict from labels to what multiplies their rows' weights, or 'balanced' to "
    "give all classes the same total weight.",
}


def _filled(text: str) -> str:
    return textwrap.fill(text, 92, break_on_hyphens=False)


def documented(**own: str) -> Callable[[F], F]:
    """Add every parameter's meaning to a docstring. `own` has those that are not shared."""

    def extend(call: F) -> F:
        names = [name for name in inspect.signature(call).parameters if name not in ("self", "cls")]
        entries = (
            f"{name}\n{textwrap.indent(_filled(own.get(name) or SHARED[name]), '    ')}"
            for name in names
        )
        call.__doc__ = "\n".join([inspect.cleandoc(call.__doc__ or ""), "", HEADING, *entries])
        return call

    return extend
