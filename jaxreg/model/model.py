"""Fitted models, paths of them, and cross-validation results."""

import io
import os
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import TYPE_CHECKING, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.model import (
    archive,
    curves,
    effects,
    file_schema,
    intervals,
    older_formats,
    scoring,
    summary,
)
from jaxreg.model.archive import Contents, Header
from jaxreg.model.assessment import Assessment, Table
from jaxreg.model.bands import Bands
from jaxreg.model.coefficients import Coefficients
from jaxreg.model.context import Context
from jaxreg.model.effects import Effect
from jaxreg.model.intervals import Interval
from jaxreg.objective.families import BaseFamily, Family
from jaxreg.objective.status import Status
from jaxreg.parameters import documented
from jaxreg.plots import fits as plots
from jaxreg.scoring.metrics import MetricRule
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.frames import spelled
from jaxreg.tables.text import printable, replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_UNASSESSED = Assessment()
_CV_ARRAYS = (
    "lams", "mean", "se", "lam_min", "lam_1se", "penalty", "by_penalty", "blend", "scores",
    "predictions",
)  # fmt: skip
_PATH_ARRAYS = ("theta", "lams", "status", "residual", "dispersion")


@dataclass(eq=False, repr=False)
class Model:
    """A fit at one lam. `theta` is the intercept, then `coef`, in the units of X."""

    theta: np.ndarray
    lam: float | np.ndarray
    status: Status
    residual: float
    _context: Context
    cv: "CrossValidation | None" = None
    _assessment: Assessment = _UNASSESSED

    @property
    def intercept(self) -> np.ndarray:
        return self.theta[0]

    @property
    def coef(self) -> np.ndarray:
        return self.theta[1:]

    @property
    def feature_names(self) -> list[str]:
        return self._context.names

    @property
    def classes(self) -> np.ndarray | None:
        return self._context.classes

    @property
    def family(self) -> BaseFamily:
        return self._context.family

    @property
    def dispersion(self) -> float | None:
        """That of a negative binomial, as given or as estimated."""
        return self.family.likelihood_parameter

    @property
    def df(self) -> np.ndarray | None:
        """The effective degrees of freedom, with the intercept."""
        return self._assessment.df

    @property
    def deviance(self) -> np.ndarray | None:
        """That of the training rows, summed with their weights."""
        return self._assessment.deviance

    @property
    def aic(self) -> np.ndarray | None:
        return self._assessment.aic

    @property
    def bic(self) -> np.ndarray | None:
        return self._assessment.bic

    @property
    def covariance(self) -> np.ndarray | None:
        """That of the unpenalized estimate, in the order of `table`. Each target has its own."""
        return self._assessment.covariance

    @property
    def _bands(self) -> Bands | None:
        if (names := self._context.notes.band_names) is None:
            return None
        df, lams = self._assessment.group_df, np.atleast_2d(np.transpose(self.lam))
        return Bands(names, lams, None if df is None else np.atleast_2d(df))

    @documented()
    def table(self, level: float = 0.95) -> Table:
        """Columns for `pandas.DataFrame`: name and coef, with the intercept first.

        With a covariance there are also se, z, p, and the interval from lower to upper. Under
        a penalty they are those of the column unpenalized, so that they hold for the true value.
        A category's rows are then contrasts with the level in the column base, in coef too.
        """
        return Coefficients(self._context, self.theta, self._assessment).table(level)

    def _predictor(self, X: Features, offset: PerRow, exposure: PerRow = None) -> Array:
        return self._context.predictors(self.theta[None], X, offset, exposure)[0, ...]

    @documented()
    def predict(self, X: Features, *, offset: PerRow = None, exposure: PerRow = None) -> Array:
        """The mean of y: with two classes the chance of `classes[1]`, with more a column each.

        A frame's columns are matched by name, and give any offset or exposure that the fit named.
        An array may be one row or have any leading axes, and may be traced.
        """
        return self._context.means(self._predictor(X, offset, exposure))

    @documented()
    def classify(self, X: Features, *, offset: PerRow = None) -> Array:
        """The most probable label for each row."""
        if self.classes is None:
            raise ValueError(f"A {self._context.family.name} model has no classes. Use predict.")
        eta = self._predictor(X, offset)
        if isinstance(eta, jax.Array) and not _jax_can_hold(self.classes):
            raise TypeError(
                "JAX cannot hold these class labels. Under jit, vmap or grad, use predict, and "
                "look its result up in model.classes afterwards."
            )
        place = eta.argmax(-1) if self.family.n_outputs > 1 else 1 * (eta > 0)
        return namespace(eta).asarray(self.classes)[place]

    @documented(
        y="The outcomes, or their names. None takes them from X, as the fit did.",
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
        """A metric of `fit_cv` on these rows, averaged over any targets."""
        given = scoring.Given(
            y=y, weights=weights, offset=offset, exposure=exposure, strata=strata, entry=entry
        )
        return scoring.score(self, scoring.outcomes(self, X, given), metric)

    @documented(
        of="'observation' to cover a new y, or 'mean' for what `predict` estimates.",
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
        """The `lower` and `upper` limits for each row.

        A new y's are conformal after `fit_cv`. The mean's need a covariance. They are NaN for a
        row whose gap or unseen label would make them miss.
        """
        return intervals.interval(
            self, X, level, of, offset=offset, exposure=exposure, weights=weights
        )

    @documented(name="A column of the frame, or of an array its number.")
    def effect(self, name: str | int, *, level: float = 0.95) -> Effect:
        """The prediction across that column, with the others at typical values."""
        numbered = self._context.schema is None and isinstance(name, Integral)
        columns = effects.columns_of(self._context)
        return effects.effect(self, columns, f"x{name}" if numbered else spelled(name), level)

    @documented(times="Those at which to give each curve, in the units of the fit.")
    def survival(
        self, X: Features, times: ArrayLike, *, strata: PerRow = None, offset: PerRow = None
    ) -> np.ndarray:
        """Under Cox's model, each row's chance to outlast each time, of shape (rows, times).

        It is NaN at a time past the end of follow-up in the row's stratum.
        """
        return curves.survival_curves(self, X, times, strata, offset)

    @documented(top="How many of the largest effects to list. None lists them all.")
    def summary(self, top: int | None = 30) -> str:
        """The fit in words, with its largest effects."""
        return summary.describe(self, top)

    @documented(path="Where to write the model file.")
    def save(self, path: str | os.PathLike) -> None:
        """Write one file that `jaxreg.load` reads. An existing file is replaced only on success."""
        if self.classes is not None and self.classes.dtype == object:
            raise ValueError(
                "These class labels cannot be saved. Fit with text or numbers as labels."
            )
        if isinstance(schema := self._context.schema, FormulaSchema):
            schema.formula.check_listed()
        with replacing(path) as temporary, open(temporary, "wb") as stream:
            archive.write(stream, self._contents())

    def _contents(self) -> Contents:
        (header, arrays), cv = self._context.contents(), self.cv
        header["status"] = self.status.name
        header["cv"] = cv and {"metric": cv.metric, "method": cv.method}
        arrays |= {name: getattr(self, name) for name in ("theta", "lam", "residual")}
        header["errors"] = self._assessment.errors
        arrays |= {f"fit.{name}": a for name, a in self._assessment.arrays().items()}
        if cv is not None:
            arrays |= {f"cv.{name}": getattr(cv, name) for name in _CV_ARRAYS}
        if cv is not None and cv.path is not None:
            arrays |= {f"path.{name}": getattr(cv.path, name) for name in _PATH_ARRAYS}
        return Contents(header=header, arrays={k: a for k, a in arrays.items() if a is not None})

    @classmethod
    def _from_contents(
        cls, contents: Contents, family: Family | None, formula: Header | None = None
    ) -> Self:
        header, arrays = contents = older_formats.upgraded(contents)
        file_schema.check_document(header)
        context = Context.from_contents(contents, family, formula)
        file_schema.check_model(contents, context)
        cv = path = None
        if "path.theta" in arrays:
            fits = _members(arrays, "path")
            path = Path(**fits, _context=context, _chosen=arrays["lam"])
        if header["cv"] is not None:
            scores = _members(arrays, "cv")
            metric, method = header["cv"]["metric"], header["cv"]["method"]
            cv = CrossValidation(**scores, metric=metric, method=method, path=path)
        model = cls(
            theta=arrays["theta"],
            lam=arrays["lam"],
            status=Status[header["status"]],
            residual=float(arrays["residual"]),
            _context=context,
            cv=cv,
            _assessment=Assessment(**_members(arrays, "fit"), errors=header.get("errors")),
        )
        if cv is not None:
            cv._bands = model._bands
        return model

    def _pickled_parts(self) -> tuple[tuple[object, ...], dict[str, object]]:
        """A pickle holds the model file, and beside it only what such a file cannot hold."""
        family, contents, stream = self._context.family, self._contents(), io.BytesIO()
        classes, schema = contents.arrays.pop("classes", None), self._context.schema
        beside: tuple[Header, ...] = ()
        if isinstance(schema, FormulaSchema) and schema.formula.unlisted():
            beside = (contents.header.pop("formula") | {"scope": schema.formula.scope},)
        archive.write(stream, contents)
        own = family if isinstance(family, Family) else None
        known = {field.name for field in fields(self)}
        added = {name: value for name, value in vars(self).items() if name not in known}
        return (stream.getvalue(), classes, own, *beside), added

    def __repr__(self) -> str:
        return f"<Model: {summary.headline(self)}>"


@dataclass(eq=False, repr=False)
class Path:
    """Fits at many lams, along the first axis. `path[i]` is a `Model`."""

    theta: np.ndarray
    lams: np.ndarray
    status: np.ndarray
    residual: np.ndarray
    _context: Context
    _chosen: float | np.ndarray | None = None  # by cross-validation
    dispersion: np.ndarray | None = None  # a negative binomial's, at each lam

    @property
    def intercept(self) -> np.ndarray:
        return self.theta[:, 0]

    @property
    def coef(self) -> np.ndarray:
        return self.theta[:, 1:]

    @property
    def feature_names(self) -> list[str]:
        return self._context.names

    @property
    def nonzero(self) -> np.ndarray:
        """How many features are in use at each lam."""
        return self.coef.reshape(*self.coef.shape[:2], self.theta[0, 0].size).any(2).sum(1)

    @documented()
    def predict(self, X: Features, *, offset: PerRow = None, exposure: PerRow = None) -> Array:
        """`Model.predict` at each lam, along the first axis."""
        return self._context.means(self._context.predictors(self.theta, X, offset, exposure))

    def __len__(self) -> int:
        return len(self.lams)

    def __getitem__(self, i: int) -> Model:
        if isinstance(i, slice) or np.ndim(i):
            raise TypeError("path[i] takes one index. For several, index path.coef or path.theta.")
        lam, status, residual = float(self.lams[i]), Status(self.status[i]), float(self.residual[i])
        context = self._context
        if self.dispersion is not None:
            context = replace(context, family=context.family.with_parameter(self.dispersion[i]))
        return Model(self.theta[i].copy(), lam, status, residual, context)

    @documented()
    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each standardized effect, coef x sd, against lam, and return the axes.

        The largest are named, the top edge counts the features in use, and a line marks the lam
        that cross-validation chose.
        """
        coef = self.theta.reshape(*self.theta.shape[:2], -1)[:, 1:]
        effects = coef * self._context.sd[:, None]
        return plots.coefficient_paths(self.lams, effects, self.feature_names, self._chosen, ax)

    def __repr__(self) -> str:
        return printable(
            f"<Path: {self._context.family.name}, {self._context.penalty}, {len(self)} lams from "
            f"{self.lams[0]:.4g} to {self.lams[-1]:.4g}, {self.coef.shape[1]} features>"
        )


@dataclass(eq=False, repr=False)
class CrossValidation:
    """Held-out scores in the order of `lams`. `per_target` adds a last axis of targets."""

    lams: np.ndarray
    mean: np.ndarray
    se: np.ndarray
    lam_min: float | np.ndarray
    lam_1se: float | np.ndarray
    metric: str
    method: str
    path: Path | None
    penalty: int | np.ndarray = 0  # the place of the chosen one in a list of penalties
    by_penalty: np.ndarray | None = None  # the best mean of each
    blend: float = 1.0  # the penalized fit's share in a relaxed one
    scores: np.ndarray | None = None  # `mean` for each fold, along a first axis
    predictions: np.ndarray | None = None  # of each row, from the fold that held it out
    _bands: Bands | None = None

    @property
    def nonzero(self) -> np.ndarray | None:
        """How many features the fit to all the rows uses at each lam."""
        return None if self.path is None else self.path.nonzero

    @documented()
    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the score with its band and both choices on matplotlib axes, and return them.

        Under `Banded` it draws each group's lam and degrees of freedom.
        """
        if self._bands is not None:
            shown = self._bands.largest(plots.MOST_GROUPS)
            return plots.group_lams(*self._bands, shown, ax)
        label = f"held-out {self.metric}"
        return plots.error_curve(
            self.lams, self.mean, self.se, self.lam_min, self.lam_1se, label, ax
        )

    def __repr__(self) -> str:
        choices = f"lam_min {summary.span(self.lam_min)}, lam_1se {summary.span(self.lam_1se)}"
        return printable(f"<CrossValidation: {self.method}, {self.metric}, {choices}>")


@documented(path="The model file.", family="The model's `Family`, if it has one of your own.")
def load(path: str | os.PathLike, *, family: Family | None = None) -> Model:
    """Read a file written by `Model.save`. A family of your own must be passed again."""
    with open(path, "rb") as stream, archive.reading(stream, repr(os.fspath(path))) as contents:
        return Model._from_contents(contents, family)


def _jax_can_hold(labels: np.ndarray) -> bool:
    """It has no text, and by default only 32 bits for a number."""
    if labels.dtype.kind not in "biuf":
        return False
    return np.array_equal(labels.astype(jax.dtypes.canonicalize_dtype(labels.dtype)), labels)


def _members(arrays: dict[str, np.ndarray], owner: str) -> Header:
    """Those named owner.member. An older file lacks the members that have defaults."""
    return {name.partition(".")[2]: a for name, a in arrays.items() if name.startswith(f"{owner}.")}


def _unpickled(
    file: bytes, classes: np.ndarray | None, family: Family | None, formula: Header | None = None
) -> Model:
    """Pickles of format 2 name this function, so its name and arguments must stay."""
    with archive.reading(io.BytesIO(file), "This pickle") as contents:
        contents.arrays.update({} if classes is None else {"classes": classes})
        return Model._from_contents(contents, family, formula)
