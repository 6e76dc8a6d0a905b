"""The results of the fit calls: `Model`, `Path` and `CrossValidation`, and `load` to read a model.

The classes hold the numbers and the user's documentation. Most of the work is done by the other
modules of this folder, which `__init__.py` describes, and by `plots/`. Pickles hold the names of
these classes' fields.
"""

import os
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.model import effects, intervals, new_rows, scoring, storage, summary
from jaxreg.model.archive import Header
from jaxreg.model.assessment import Assessment, Table
from jaxreg.model.bands import Bands
from jaxreg.model.coefficients import Coefficients
from jaxreg.model.context import Context
from jaxreg.model.effects import Effect
from jaxreg.model.intervals import Interval
from jaxreg.model.survival_curves import survival_curves
from jaxreg.objective.families import BaseFamily, Family
from jaxreg.objective.status import Status
from jaxreg.parameters import documented
from jaxreg.plots import fits as plots
from jaxreg.scoring.metrics import MetricRule
from jaxreg.tables.frames import name_as_text
from jaxreg.tables.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_UNASSESSED = Assessment()


@dataclass(eq=False, repr=False)
class Model:
    """A model fitted at one lam, as `fit` and `fit_cv` return it.

    Attributes
    ----------
    theta
        The intercept, then `coef`, in the units of X. Its shape is (n + 1,) for n features, or
        (n + 1, k) for k targets or for the k classes of a multinomial model.
    lam
        The strength of the penalty. It is an array if each target or group has its own.
    status
        Whether the fit converged, and if not, why.
    residual
        The solver's estimate of the relative error in the coefficients. It is not y - prediction.
    cv
        The held-out scores if the model came from `fit_cv`, and otherwise None.
    """

    theta: np.ndarray
    lam: float | np.ndarray
    status: Status
    residual: float
    _context: Context
    cv: "CrossValidation | None" = None
    _assessment: Assessment = _UNASSESSED

    @property
    def intercept(self) -> np.ndarray:
        """The intercept, with one value for each target or class if there are several."""
        return self.theta[0]

    @property
    def coef(self) -> np.ndarray:
        """The coefficients in the units of X, with a row for each of `feature_names`."""
        return self.theta[1:]

    @property
    def feature_names(self) -> list[str]:
        """The name of each feature. A categorical column becomes several, such as 'town=Oak'."""
        return self._context.names

    @property
    def classes(self) -> np.ndarray | None:
        """The class labels of a binomial or multinomial model, and otherwise None."""
        return self._context.classes

    @property
    def family(self) -> BaseFamily:
        """The family object, with any parameter that the fit estimated."""
        return self._context.family

    @property
    def dispersion(self) -> float | None:
        """The negative binomial's dispersion, as given or as estimated, and otherwise None."""
        return self.family.likelihood_parameter

    @property
    def df(self) -> np.ndarray | None:
        """The effective degrees of freedom, counting the intercept, or None if not computed."""
        return self._assessment.df

    @property
    def deviance(self) -> np.ndarray | None:
        """The deviance of the training rows, summed with their weights, or None if not computed."""
        return self._assessment.deviance

    @property
    def aic(self) -> np.ndarray | None:
        """Akaike's information criterion, from `df`, or None if not computed. Lower is better."""
        return self._assessment.aic

    @property
    def bic(self) -> np.ndarray | None:
        """The Bayesian information criterion, from `df`, or None if not computed."""
        return self._assessment.bic

    @property
    def covariance(self) -> np.ndarray | None:
        """The covariance matrix of the unpenalized estimate, if the fit was given `covariance=`.

        The intercept comes first, as in `table`. With several targets, each has its own matrix
        along a first axis.
        """
        return self._assessment.covariance

    @property
    def _bands(self) -> Bands | None:
        """Each group's lam and degrees of freedom, if the penalty was `Banded`."""
        names = self._context.notes.band_names
        if names is None:
            return None
        group_df = self._assessment.group_df
        return Bands(
            names=names,
            lams=np.atleast_2d(np.transpose(self.lam)),
            df=None if group_df is None else np.atleast_2d(group_df),
        )

    @documented()
    def table(self, level: float = 0.95) -> Table:
        """Return the coefficients as a dict of columns, ready for `pandas.DataFrame`.

        The columns are `name` and `coef`, and the intercept is the first row. If the fit was given
        `covariance=`, there are also `se`, `z`, `p`, and the confidence limits `lower` and `upper`.
        The row of a category's level then holds its difference from the level in the column
        `base`, in `coef` too.

        A penalty biases `coef`. So under a penalty the tests and limits describe the same model
        fitted without it, whose estimates are in the column `unpenalized`.
        """
        return Coefficients(self._context, self.theta, self._assessment).table(level)

    def _predictor(self, X: Features, offset: PerRow, exposure: PerRow = None) -> Array:
        """Return the linear predictor of new rows, in the shape of the prediction."""
        eta = new_rows.linear_predictors(self._context, self.theta[None], X, offset, exposure)
        return eta[0, ...]

    @documented()
    def predict(self, X: Features, *, offset: PerRow = None, exposure: PerRow = None) -> Array:
        """Return the predicted mean of y for each row.

        With two classes this is the probability of `classes[1]`, and with more there is a column
        of probabilities for each class. A Cox model predicts the relative risk.

        A frame's columns are matched by name. If the fit named a column as its offset or exposure,
        that column is read from the frame too. An array may be a single row or have any leading
        axes. If the model was fitted to an array, X may be traced by `jit`, `vmap` or `grad`.
        """
        return self._context.inverse_link(self._predictor(X, offset, exposure))

    @documented()
    def classify(self, X: Features, *, offset: PerRow = None) -> Array:
        """Return the most probable class label for each row."""
        if self.classes is None:
            raise ValueError(f"A {self.family.name} model has no classes. Use predict.")
        eta = self._predictor(X, offset)
        if isinstance(eta, jax.Array) and not _jax_can_hold(self.classes):
            raise TypeError(
                "JAX cannot hold these class labels. Under jit, vmap or grad, use predict, and "
                "look its result up in model.classes afterwards."
            )

        # With two classes, eta is the log-odds of the second.
        is_multinomial = self.family.n_outputs > 1
        class_index = eta.argmax(-1) if is_multinomial else 1 * (eta > 0)
        return namespace(eta).asarray(self.classes)[class_index]

    @documented(
        y="The observed outcomes, or the names of their columns in X. None reads the columns that "
        "the fit used.",
        weights="A weight for each row, or a column's name. None takes the column that the fit "
        "named, if X has it.",
    )
    def score(
        self,
        X: Features,
        y: Targets = None,
        metric: MetricRule = "deviance",
        weights: PerRow = None,
        offset: PerRow = None,
        *,
        exposure: PerRow = None,
        strata: PerRow = None,
        entry: PerRow = None,
    ) -> float:
        """Return how well the model predicts these rows, by any metric that `fit_cv` takes.

        The default is the mean deviance, for which lower is better. For least squares that is the
        mean squared error. A Huber model that estimated its own delta gives the mean absolute
        error in its place. With several targets, their scores are averaged.
        """
        given = scoring.Given(
            y=y, weights=weights, offset=offset, exposure=exposure, strata=strata, entry=entry
        )
        return scoring.score(self, scoring.outcomes(self, X, given), metric)

    @documented(
        of="'observation' for a prediction interval, which covers a new y, or 'mean' for a "
        "confidence interval of what `predict` estimates.",
        weights="The new rows' precisions, if the fit had `weight_kind='precision'`. None takes "
        "them from the column that the fit named.",
    )
    def interval(
        self,
        X: Features,
        *,
        level: float = 0.95,
        of: str = "observation",
        offset: PerRow = None,
        exposure: PerRow = None,
        weights: PerRow = None,
    ) -> Interval:
        """Return the `lower` and `upper` limits for each row, in the shape of the prediction.

        An interval for a new y comes from the held-out residuals of `fit_cv`, as in conformal
        prediction. Unweighted least squares with `covariance='model'` has one too, which assumes
        normal errors. An interval for the mean needs a fit that was given `covariance=`.

        A row's limits are NaN if a missing value, or a level not seen in training, would make
        them unreliable.
        """
        return intervals.interval(
            self, X, level, of, offset=offset, exposure=exposure, weights=weights
        )

    @documented(name="The column's name, or its number if the model was fitted to an array.")
    def effect(self, name: str | int, *, level: float = 0.95) -> Effect:
        """Return how the prediction changes across one column, with the others at typical values.

        Print the result, or call its `table` or `plot`. It has confidence limits if the fit was
        given `covariance=`, and ratios if the link is a log or a logit.
        """
        schema = effects.schema_with_ranges(self._context)
        is_column_number = self._context.schema is None and isinstance(name, Integral)
        column_name = f"x{name}" if is_column_number else name_as_text(name)
        return effects.effect(self, schema, column_name, level)

    @documented(times="The times at which to evaluate each curve, in the units of the fit.")
    def survival(
        self, X: Features, times: ArrayLike, *, strata: PerRow = None, offset: PerRow = None
    ) -> np.ndarray:
        """Return each row's probability of surviving past each time, under a Cox model.

        The shape is (rows, times). The probability is NaN at a time after the last one that was
        observed in the row's stratum.
        """
        return survival_curves(self, X, times, strata, offset)

    @documented(top="How many of the largest effects to list. None lists them all.")
    def summary(self, top: int | None = 30) -> str:
        """Return a text to print: how the model was fitted, its scores and its largest effects."""
        return summary.describe(self, top)

    @documented(path="Where to write the model file.")
    def save(self, path: str | os.PathLike) -> None:
        """Write the model to one file, which `jaxreg.load` reads.

        An existing file is replaced only once the new one has been written in full.
        """
        storage.write_file(self, path)

    def _pickled_parts(self) -> tuple[tuple[object, ...], dict[str, object]]:
        """Return the arguments of `_unpickled`, and any attributes that the user has added."""
        declared = {field.name for field in fields(self)}
        added = {name: value for name, value in vars(self).items() if name not in declared}
        return storage.pickle_arguments(self), added

    def __repr__(self) -> str:
        return f"<Model: {summary.headline(self)}>"


@dataclass(eq=False, repr=False)
class Path:
    """Fits at many lams, as `fit_path` returns them. `path[i]` is the `Model` at `lams[i]`.

    `theta`, `intercept`, `coef`, `status`, `residual` and `dispersion` mean what they do in a
    `Model`, and have a first axis in the order of `lams`.
    """

    theta: np.ndarray
    lams: np.ndarray
    status: np.ndarray
    residual: np.ndarray
    _context: Context
    _chosen: float | np.ndarray | None = None  # The lam that cross-validation chose, for `plot`.
    dispersion: np.ndarray | None = None

    @property
    def intercept(self) -> np.ndarray:
        """The intercept at each lam."""
        return self.theta[:, 0]

    @property
    def coef(self) -> np.ndarray:
        """The coefficients, of shape (lams, n), or (lams, n, k) for k targets or classes."""
        return self.theta[:, 1:]

    @property
    def feature_names(self) -> list[str]:
        """The name of each feature, as in `Model.feature_names`."""
        return self._context.names

    @property
    def nonzero(self) -> np.ndarray:
        """How many features have a nonzero coefficient at each lam, for any target or class."""
        output_count = self.theta[0, 0].size
        coef = self.coef.reshape(*self.coef.shape[:2], output_count)
        return coef.any(axis=2).sum(axis=1)

    @documented()
    def predict(self, X: Features, *, offset: PerRow = None, exposure: PerRow = None) -> Array:
        """Return what `Model.predict` gives at each lam, along a first axis."""
        eta = new_rows.linear_predictors(self._context, self.theta, X, offset, exposure)
        return self._context.inverse_link(eta)

    def __len__(self) -> int:
        return len(self.lams)

    def __getitem__(self, i: int) -> Model:
        if isinstance(i, slice) or np.ndim(i):
            raise TypeError("path[i] takes one index. For several, index path.coef or path.theta.")

        context = self._context
        if self.dispersion is not None:
            context = replace(context, family=context.family.with_parameter(self.dispersion[i]))
        return Model(
            theta=self.theta[i].copy(),
            lam=float(self.lams[i]),
            status=Status(self.status[i]),
            residual=float(self.residual[i]),
            _context=context,
        )

    @documented()
    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each coefficient, times its feature's sd, against lam, and return the axes.

        The largest effects are labelled, and the top edge counts the features in use. If the path
        came from cross-validation, a line marks the lam that was chosen.
        """
        coef = self.theta.reshape(*self.theta.shape[:2], -1)[:, 1:]
        scaled = coef * self._context.sd[:, None]
        return plots.coefficient_paths(self.lams, scaled, self.feature_names, self._chosen, ax)

    def __repr__(self) -> str:
        return printable(
            f"<Path: {self._context.family.name}, {self._context.penalty}, {len(self)} lams from "
            f"{self.lams[0]:.4g} to {self.lams[-1]:.4g}, {self.coef.shape[1]} features>"
        )


@dataclass(eq=False, repr=False)
class CrossValidation:
    """The held-out scores from which `fit_cv` chose its lam, as `model.cv` holds them.

    With `per_target=True`, the scores and the choices have a last axis of targets.

    Attributes
    ----------
    lams
        The lams that were tried.
    mean, se
        The mean held-out score at each lam, and its standard error.
    lam_min, lam_1se
        The lam with the best score, and the largest lam within one standard error of that score.
    metric, method
        What was scored and how the rows were held out, such as 'deviance' and '5-fold'.
    path
        The fits to all the rows at each lam, or None if they were not kept.
    penalty, by_penalty
        For a list of penalties, the index of the chosen one, and the best mean score of each.
    blend
        With `relax=True`, the share of the penalized fit in the model. The rest is the unpenalized
        fit to the selected features.
    scores
        Each fold's score at each lam, with a first axis of folds.
    predictions
        With `predictions=True`, each row's prediction from the fold that held it out.
    """

    lams: np.ndarray
    mean: np.ndarray
    se: np.ndarray
    lam_min: float | np.ndarray
    lam_1se: float | np.ndarray
    metric: str
    method: str
    path: Path | None
    penalty: int | np.ndarray = 0
    by_penalty: np.ndarray | None = None
    blend: float = 1.0
    scores: np.ndarray | None = None
    predictions: np.ndarray | None = None
    _bands: Bands | None = None

    @property
    def nonzero(self) -> np.ndarray | None:
        """How many features the fit to all the rows uses at each lam, or None without `path`."""
        return None if self.path is None else self.path.nonzero

    @documented()
    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the held-out score and its standard error against lam, and return the axes.

        `lam_min` and `lam_1se` are marked. Under `Banded`, the plot shows each group's lam and
        degrees of freedom instead.
        """
        if self._bands is not None:
            shown = self._bands.most_important(plots.MAX_GROUPS)
            return plots.group_lams(*self._bands, shown, ax)
        label = f"held-out {self.metric}"
        return plots.error_curve(
            self.lams, self.mean, self.se, self.lam_min, self.lam_1se, label, ax
        )

    def __repr__(self) -> str:
        lam_min = summary.value_or_range(self.lam_min)
        lam_1se = summary.value_or_range(self.lam_1se)
        return printable(
            f"<CrossValidation: {self.method}, {self.metric}, lam_min {lam_min}, lam_1se {lam_1se}>"
        )


@documented(
    path="The model file.",
    family="The `Family` that the model was fitted with, if you defined it yourself.",
)
def load(path: str | os.PathLike, *, family: Family | None = None) -> Model:
    """Return the model in a file that `Model.save` wrote.

    A model file holds no code. So if the model uses a family of your own, pass that family again.
    """
    return _assembled(storage.read_file(path, family))


def _unpickled(
    file: bytes, classes: np.ndarray | None, family: Family | None, formula: Header | None = None
) -> Model:
    """Return a pickled model. Pickles of format 2 name this function, so it must keep its name."""
    return _assembled(storage.read_pickle(file, classes, family, formula))


def _assembled(parts: storage.Parts) -> Model:
    """Return the model, with its cross-validation and path, that was stored as these parts."""
    model = Model(
        theta=parts.theta,
        lam=parts.lam,
        status=parts.status,
        residual=parts.residual,
        _context=parts.context,
        _assessment=parts.assessment,
    )
    path = None
    if parts.path_fields is not None:
        path = Path(**parts.path_fields, _context=parts.context, _chosen=parts.lam)
    if parts.cv_fields is not None:
        model.cv = CrossValidation(**parts.cv_fields, path=path, _bands=model._bands)
    return model


def _jax_can_hold(labels: np.ndarray) -> bool:
    """Return whether JAX keeps these labels exactly. It has no text, and by default has 32 bits."""
    if labels.dtype.kind not in "biuf":
        return False
    jax_dtype = jax.dtypes.canonicalize_dtype(labels.dtype)
    return np.array_equal(labels.astype(jax_dtype), labels)
