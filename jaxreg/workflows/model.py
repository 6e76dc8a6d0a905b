"""Fitted models, paths of them, and cross-validation results."""

import os
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxreg import plots
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.matrix import host_predictor
from jaxreg.objective.problem import as_offset
from jaxreg.solvers.results import Status
from jaxreg.tables.frames import is_frame
from jaxreg.tables.schema import Schema, positional
from jaxreg.workflows import inputs, summary
from jaxreg.workflows.outcomes import warn


@dataclass(frozen=True, eq=False)
class Context:
    """What all the fits to one data set share."""

    family: BaseFamily
    penalty: str
    standardize: bool
    offset: bool
    rows: int
    sd: np.ndarray  # of each feature
    classes: np.ndarray | None
    schema: Schema | None
    notes: dict[str, Any] = field(default_factory=dict)  # how the command line read its table

    @property
    def names(self) -> list[str]:
        return [f"x{j}" for j in range(len(self.sd))] if self.schema is None else self.schema.names

    def matrix(self, X: Any) -> Any:
        """New rows as the numbers that the coefficients apply to."""
        schema = self.schema
        if is_frame(X):
            schema = schema or positional(X)
            X = schema.encode(X, unseen=lambda message: warn(message, UserWarning))[0]
        elif schema is not None and not schema.numeric:
            raise ValueError("This model was fitted to a frame with text or dates. Pass a frame.")
        X = inputs.as_matrix(X)
        if X.shape[1] != len(self.sd):
            raise ValueError(
                f"X has {X.shape[1]} columns, but the model was fitted to {len(self.sd)}."
            )
        inputs.check_finite(X)
        return X


@dataclass(eq=False, repr=False)
class Model:
    """A fit at one lam. `theta` is the intercept, then `coef`, in the units of X."""

    theta: np.ndarray
    lam: Any
    status: Status
    residual: float
    _context: Context
    cv: "CrossValidation | None" = None

    @property
    def intercept(self) -> Any:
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

    def _predictor(self, X: Any, offset: Any) -> np.ndarray:
        if self._context.offset and offset is None:
            raise ValueError(
                "This model was fitted with an offset. Pass offset= for these rows too."
            )
        eta = host_predictor(self._context.matrix(X), self.theta)
        if offset is None:
            return eta
        offset = as_offset(inputs.numbers("offset", offset), len(eta), self.theta.shape[1:])
        inputs.complain("offset", offset, ~np.isfinite(offset), "Offsets must be finite.")
        return eta + (offset if eta.ndim == 2 else offset[:, 0])

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The mean of y: with two classes the chance of `classes[1]`, with more a column each."""
        with jax.enable_x64(True):
            return np.array(self._context.family.mean(self._predictor(X, offset)))

    def classify(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The most probable label for each row."""
        if self.classes is None:
            raise ValueError(f"A {self._context.family.name} model has no classes. Use predict.")
        eta = self._predictor(X, offset)
        return self.classes[eta.argmax(1) if self._context.family.width > 1 else 1 * (eta > 0)]

    def summary(self, top: int | None = 30) -> str:
        """The fit in words, with its `top` largest effects; None lists them all."""
        return summary.describe(self, top)

    def save(self, path: str | os.PathLike) -> None:
        """Write one file that `jaxreg.load` reads. An existing file is replaced only on success."""
        from jaxreg.workflows.storage import save

        save(self, path)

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

    @property
    def intercept(self) -> np.ndarray:
        return self.theta[:, 0]

    @property
    def coef(self) -> np.ndarray:
        return self.theta[:, 1:]

    @property
    def feature_names(self) -> list[str]:
        return self._context.names

    def __len__(self) -> int:
        return len(self.lams)

    def __getitem__(self, i: int) -> Model:
        if isinstance(i, slice) or np.ndim(i):
            raise TypeError("path[i] takes one index. For several, index path.coef or path.theta.")
        lam, status, residual = float(self.lams[i]), Status(self.status[i]), float(self.residual[i])
        return Model(self.theta[i].copy(), lam, status, residual, self._context)

    def plot(self, ax: Any = None) -> Any:
        """Draw each coefficient against lam on matplotlib axes, and return them."""
        return plots.coefficient_paths(self.lams, self.coef, self.feature_names, ax)

    def __repr__(self) -> str:
        return (
            f"<Path: {self._context.family.name}, {self._context.penalty}, {len(self)} lams from "
            f"{self.lams[0]:.4g} to {self.lams[-1]:.4g}, {self.coef.shape[1]} features>"
        )


@dataclass(eq=False, repr=False)
class CrossValidation:
    """Held-out scores in the order of `lams`. `per_target` adds a last axis of targets."""

    lams: np.ndarray
    mean: np.ndarray
    se: np.ndarray
    lam_min: Any
    lam_1se: Any
    metric: str
    method: str
    path: Path | None

    def plot(self, ax: Any = None) -> Any:
        """Draw the score with its band and both choices on matplotlib axes, and return them."""
        label = f"held-out {self.metric}"
        return plots.error_curve(
            self.lams, self.mean, self.se, self.lam_min, self.lam_1se, label, ax
        )

    def __repr__(self) -> str:
        choices = f"lam_min {summary.span(self.lam_min)}, lam_1se {summary.span(self.lam_1se)}"
        return f"<CrossValidation: {self.method}, {self.metric}, {choices}>"
