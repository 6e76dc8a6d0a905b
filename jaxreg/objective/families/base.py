"""`BaseFamily`: everything that the rest of the package may ask of a loss.

A family is the loss of one row as a function of its linear predictor eta. For a generalized linear
model that is half the unit deviance, or differs from it by a term in y alone. A family knows
nothing of X, theta or the penalty. The caller applies the row weights to the loss and its
derivatives.

eta and y have the shape (..., rows, targets or classes). Methods act elementwise, except that
`Multinomial` couples the classes of a row, and `Cox` couples the rows. They take NumPy and JAX
arrays alike, unless they are annotated with `np.ndarray`.

To add a family, subclass `BaseFamily` as a frozen dataclass, and list it in `CLASSES` in
`__init__.py`. `Gaussian` is the shortest example.

- Every family must write `loss`, `gradient` and `hessian_diagonal`.
- If the link is not the identity, write `mean` and `link`. Override `inverse_link` too, unless its
  default names a family with the same link.
- If some finite y are invalid, write `allows` and `domain`.
- If it has a numeric parameter, name that in `traceable`. To have it estimated, write the methods
  of section 4.
- For AIC and standard errors, go through section 5.

All else has a default. The class is in six sections, by who asks: (1) everyone, (2) the solvers,
(3) cross-validation, (4) estimating a parameter, (5) inference, and (6) files and printed output.
"""

from collections.abc import Callable
from copy import copy
from enum import Enum, auto
from typing import ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array, is_traced, namespace

# A family's parameter is a float, or a JAX scalar where it is traced.
Parameter: TypeAlias = float | jax.Array
# An inverse link is the name of a family that has that link, or else the user's own function.
InverseLink: TypeAlias = str | Callable[[Array], Array]
# The static part of a family as a pytree: the names of its leaves, and its other attributes.
_Structure: TypeAlias = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]

Weights = TypeVar("Weights", np.ndarray, jax.Array)

# The `ratio_name` of the families with a log link. It is the actuaries' word for a ratio of means.
RELATIVITY = "relativity"

# A held-out eta is capped at this share of log(largest float). The share must be below 1/2, because
# a standard error squares a loss that holds exp(eta).
_MAX_EXPONENT_SHARE = 0.4


def as_parameter(name: str, value: Parameter | Array) -> Parameter:
    """Check that the argument called `name` is one number, and return it as a `Parameter`."""
    if np.ndim(value):
        raise ValueError(f"{name} must be one number. Use jax.vmap or a loop to try several.")
    if value is None or isinstance(value, str):
        raise ValueError(f"{name} must be a number; got {value!r}.")
    return jnp.asarray(value) if is_traced(value) else float(value)


def capped_exponent(eta: Array) -> Array:
    """Clip eta so that exp(eta), and the square of a loss that holds it, stay finite."""
    limit = _MAX_EXPONENT_SHARE * float(np.log(np.finfo(eta.dtype).max))
    return eta.clip(-limit, limit)


class Estimation(Enum):
    """When the fit calls estimate a family's parameter, if the user gives none."""

    NEVER = auto()
    # The parameter is a scale of the errors. A pilot fit settles it before any lam is tried.
    ONCE = auto()
    # The parameter is part of the likelihood, which is maximized in turns with the coefficients.
    AT_EACH_LAM = auto()


class FittedRows(NamedTuple):
    """All the rows of one target, from which a family estimates its parameter. Each is (rows,)."""

    eta: np.ndarray
    y: np.ndarray
    weights: np.ndarray


class BaseFamily:
    """A loss as a function of the linear predictor eta. The module's docstring is the guide."""

    # 1. For everyone: the loss, its derivatives, the link, and the valid values of y.

    # The names of the columns of y, if one target takes several.
    y_columns: ClassVar[tuple[str, ...]] = ()
    # This is False if adding a constant to every eta leaves the loss unchanged.
    has_intercept: ClassVar[bool] = True
    # y is a time and an event, which may come with strata and entry times.
    is_survival: ClassVar[bool] = False

    def loss(self, eta: Array, y: Array) -> Array:
        """Return each row's loss, in the shape of eta. It must be convex in eta."""
        raise NotImplementedError

    def gradient(self, eta: Array, y: Array) -> Array:
        """Return d loss / d eta."""
        raise NotImplementedError

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        """Return the curvature, which is the diagonal of d^2 loss / d eta^2."""
        raise NotImplementedError

    def mean(self, eta: Array) -> Array:
        """Return the prediction at eta. This is the inverse of the link."""
        return eta

    def link(self, mean: Array) -> Array:
        """Return the eta that predicts `mean`."""
        return mean

    def allows(self, y: Array) -> Array:
        """Return whether each entry of y is valid.

        A traced parameter cannot raise an error, so an invalid one makes every entry False.
        """
        return namespace(y).isfinite(y)

    @property
    def domain(self) -> str:
        """The valid values of y, in words that complete "y must be ..."."""
        return "finite"

    @property
    def n_outputs(self) -> int:
        """The number of linear predictors that one row's loss depends on."""
        return 1

    # 2. For the solvers. First come the properties of the loss that allow shortcuts or need care.

    # The curvature is 1 everywhere, so one Newton step is exact.
    quadratic: ClassVar[bool] = False
    # The loss depends on eta - y alone, so y can be centred.
    shift_invariant: ClassVar[bool] = False
    # The curvature may be 0 where the gradient is not, so an undamped step may be infinite.
    needs_damping: ClassVar[bool] = False
    # An upper bound on the curvature in any direction of a row's eta, if there is such a bound.
    lipschitz: ClassVar[float | None] = None
    # A row's loss depends on the eta of other rows. See `for_rows`.
    couples_rows: ClassVar[bool] = False

    @property
    def saturates(self) -> bool:
        """Whether a row's loss may flatten out as eta goes to infinity, as the log-loss does."""
        return not self.shift_invariant

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """Return both at once. Override this if they share their costly part."""
        return self.loss(eta, y), self.gradient(eta, y)

    def coupling(self, eta: Array) -> Array | None:
        """Return u such that a row's Hessian is -u u' off its diagonal, or None if that is 0."""
        return None

    def hvp(self, eta: Array, y: Array, change: Array) -> Array:
        """Return the Hessian-vector product: the change in `gradient` for a change in eta."""
        return self.hessian_diagonal(eta, y) * change

    def hessian_operator(self, eta: Array, y: Array) -> Callable[[Array], Array]:
        """Return `hvp` as a function of the change alone. Override this to share work on eta."""
        return lambda change: self.hvp(eta, y, change)

    def damped_curvature(
        self, eta: Array, y: Array, damping: Array | float, y_spread: Array | float
    ) -> Array:
        """Return the curvature with Levenberg-Marquardt damping, which shortens Newton's step.

            curvature + damping * (|gradient| / step_bound + barrier)

        With `damping` 1, a row's own step, gradient / curvature, is at most its `step_bound`. On
        the linear part of Huber's loss, that gives the weight of iteratively reweighted least
        squares.
        """
        curvature = self.hessian_diagonal(eta, y)
        if namespace(damping) is np and not np.any(damping):
            return curvature

        xp = namespace(eta)
        bound = self.step_bound(eta, y, y_spread)
        bounding_curvature = abs(self.gradient(eta, y)) / xp.where(bound > 0, bound, 1)
        return xp.maximum(curvature, 0) + damping * (bounding_curvature + self.barrier(eta))

    def step_bound(self, eta: Array, y: Array, y_spread: Array | float) -> Array | float:
        """Return how far a row's eta may sensibly move in one damped step.

        `y_spread` is the sd of y, or its root mean square if the model has no intercept.
        """
        if self.shift_invariant:
            return namespace(eta).abs(eta - y)
        return 1.0

    def barrier(self, eta: Array) -> Array | float:
        """Return extra curvature for rows that are classified with a wide margin.

        Such rows have almost no gradient or curvature, so nothing else stops a step from
        misclassifying them. The barrier is about 1 / margin^2, as in an interior-point method.
        """
        return 0.0

    def null_intercept(self, mean: Array, offset: Array) -> Array:
        """Return where solvers start the intercept, given the means of y and of the offset."""
        xp = namespace(mean)
        with np.errstate(all="ignore"):
            start = self.link(mean) - offset
            if self.n_outputs > 1:
                # Only the differences between classes matter, so their sum is set to 0.
                start = start - start.mean()
        # The link is infinite if, say, every y is 0.
        return xp.where(xp.isfinite(start), start, 0)

    def unit(self, sd: Array) -> Array:
        """Return a change in eta that counts as large, given the sd of y. It scales tolerances."""
        return namespace(sd).ones_like(sd)

    def why_nothing_to_fit(self, y_mean: np.ndarray) -> str:
        """Return why rows with this mean of y have nothing to fit, whatever the intercept does.

        The text is empty if there is no such reason.
        """
        return ""

    # Only a family that `couples_rows` overrides the next three.

    def for_rows(self, y: Array, weights: Array, copies: Array | None = None) -> "BaseFamily":
        """Return the family that solvers use on these rows.

        If the family `couples_rows`, the result remembers how these rows are related. Its methods
        must then get the eta of all the rows at once, with `solver_y(y)` for y. Its values times
        the weights still add up to the loss and its derivatives.

        `copies` says how many observations each row stands for, if that is known.
        """
        return self

    def solver_y(self, y: Array) -> Array:
        """Return the columns of y that the result of `for_rows` takes."""
        return y[:, -1:] if self.y_columns else y

    def before_rounding(self, y: np.ndarray) -> np.ndarray:
        """Return a y with the same loss, in the form that rounding to float32 harms least."""
        return y

    # A family is a pytree, so that it can be an argument of a compiled program.

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def traceable(self) -> tuple[str, ...]:
        """Name the attributes that are leaves. Changing any other one compiles a new program."""
        return ()

    def tree_flatten(self) -> tuple[list[object], _Structure]:
        leaf_names = self.traceable()
        attributes = vars(self)
        leaves = [attributes[name] for name in leaf_names]
        static = [(name, value) for name, value in attributes.items() if name not in leaf_names]
        return leaves, (leaf_names, tuple(sorted(static)))

    @classmethod
    def tree_unflatten(cls, structure: _Structure, leaves: list[object]) -> Self:
        # JAX may pass placeholders as leaves, so the constructor's checks must not run.
        leaf_names, static = structure
        family = object.__new__(cls)
        vars(family).update(static)
        vars(family).update(zip(leaf_names, leaves, strict=True))
        return family

    def as_argument(self, dtype: DTypeLike) -> Self:
        """Return the family ready to be passed to a program that computes in `dtype`."""
        if self.lacks_parameter and self.estimation is Estimation.AT_EACH_LAM:
            name = self.parameter_name
            raise ValueError(
                f"Only the fit calls estimate a {name}. Pass {type(self).__name__}({name})."
            )
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self)

    # 3. For cross-validation and predictions.

    def capped(self, eta: Array) -> Array:
        """Return a held-out row's eta, clipped where its score would overflow."""
        return eta

    def held_out_deviance(self, eta: Array, y: Array) -> Array:
        """Return each row's default score, by which models of the same y are compared."""
        return 2 * self.loss(self.capped(eta), y)

    def held_out_terms(self, train: Weights, test: Weights) -> list[tuple[int, Weights]]:
        """Return pairs (sign, weights). The held-out loss is the sum of sign * weighted loss.

        `train` and `test` are a fold's weights on all the rows. A loss that is a sum over rows has
        one term, that of the held-out rows.
        """
        return [(1, test)]

    def centred(self, theta: np.ndarray, x_mean: np.ndarray) -> np.ndarray:
        """Return the theta, of shape (fits, n + 1), that predictions are made from.

        A family with no intercept predicts relative to a row at `x_mean`, the training means.
        """
        if self.has_intercept:
            return theta
        slopes = theta[:, 1:]
        return np.c_[-slopes @ x_mean, slopes]

    @property
    def inverse_link(self) -> InverseLink:
        """What a result of the pure functions keeps, in place of the family, in order to predict.

        A name stands for that family's `mean`, and so carries none of this family's parameters.
        """
        if self.has_log_mean:
            return "poisson"
        if self.shift_invariant:
            return "gaussian"
        return self.name

    # 4. For estimating a parameter. `workflows/family_parameter.py` has the loops that call these.
    #
    # The loss and its derivatives must also work while the parameter is None. If the parameter is
    # estimated AT_EACH_LAM, then these rules must hold too:
    # - The loss is the negative log-likelihood, but for terms that do not depend on eta.
    # - `saturated_log_likelihood` and `held_out_deviance` include the terms in the parameter.
    # - `has_scale` is False, since a scale in that sense is estimated only after the fit.

    # The attribute that the fit calls estimate if it is None, and when they do so.
    parameter_name: ClassVar[str | None] = None
    estimation: ClassVar[Estimation] = Estimation.NEVER

    @property
    def parameter(self) -> float | None:
        """The value of the attribute that `parameter_name` names, if there is one."""
        return None if self.parameter_name is None else getattr(self, self.parameter_name)

    @property
    def lacks_parameter(self) -> bool:
        """Whether the family has a parameter that has yet to be estimated."""
        return self.parameter_name is not None and self.parameter is None

    @property
    def likelihood_parameter(self) -> float | None:
        """The parameter, if it is part of the likelihood. A model shows it as `dispersion`."""
        return self.parameter if self.estimation is Estimation.AT_EACH_LAM else None

    def with_parameter(self, value: float) -> Self:
        """Return a copy of the family with its parameter set to `value`."""
        assert self.parameter_name is not None
        family = copy(self)
        vars(family)[self.parameter_name] = float(value)
        return family

    def estimate_parameter(self, rows: FittedRows) -> float:
        """Return the best parameter, given the linear predictors of a fit."""
        raise NotImplementedError

    def initial_parameter(self, read_rows: Callable[[], FittedRows]) -> float:
        """Return the value that the estimation starts from.

        A parameter that has the units of y must take its start from the rows, or else the answer
        could depend on those units. `read_rows` makes a pass over them, with the offset as eta.
        """
        return 1.0

    def parameter_derivatives(self, eta: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return d/dp, d^2/dp^2 and d^2/(dp d eta) of each row's negative log-likelihood.

        p is any smooth, monotone function of a parameter that is estimated at each lam.
        """
        raise NotImplementedError

    def parameter_unit(self, value: float, y_mean: float) -> float:
        """Return a change in the parameter that counts as large, near that value."""
        return value

    def parameter_is_at_limit(self, y_mean: float) -> bool:
        """Return whether the estimate is at the edge of its range, so has no standard error."""
        return False

    # 5. For inference: standard errors, intervals, AIC and BIC.

    # The loss is a negative log-likelihood, so AIC and model-based standard errors make sense.
    has_likelihood: ClassVar[bool] = True

    @property
    def has_scale(self) -> bool:
        """Whether the variance of y has a factor that must be estimated, like sigma^2."""
        return False

    @property
    def has_log_mean(self) -> bool:
        """Whether eta is the log of the mean of y, which an exposure then multiplies."""
        return self.ratio_name == RELATIVITY

    def y_sd(self, mean: np.ndarray) -> np.ndarray:
        """Return the sd of y at that mean, up to a factor that all the rows share."""
        return np.ones_like(mean)

    def deviance(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return each row's deviance: twice the excess of its loss over a perfect fit's."""
        return 2 * np.asarray(self.loss(eta, y))

    def saturated_log_likelihood(
        self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        """Return each row's weighted log-likelihood in the saturated model, where mean = y.

        `scale` is the factor of the variance that `has_scale` describes, or else 1. The likelihood
        of a `quadratic` family is computed without this, in `workflows/assessment/likelihood.py`.
        """
        return np.zeros(y.shape)

    def saturated_log_likelihood_of_means(
        self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        """Return the same for a y that is the mean of as many observations as its weight says."""
        return self.saturated_log_likelihood(y, weights, scale)

    def expected_y(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a y at which the Hessian equals Fisher's information.

        Under a canonical link the Hessian does not depend on y, so any y will do.
        """
        return y

    def row_scores(self, eta: np.ndarray, y: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Return each row's score along a change in eta, for the sandwich covariance.

        The score is the derivative, in the row's weight, of the total loss's slope along `change`.
        """
        return np.asarray(self.gradient(eta, y) * change).sum(-1)

    def informative_share(self, y_mean: float) -> float:
        """Return the share of the rows that BIC counts as observations."""
        return 1.0

    # 6. For model files and printed output.

    # What exp(coefficient) is called, if it has a meaning.
    ratio_name: ClassVar[str | None] = None
    # What `mean` returns, in words.
    prediction_name: ClassVar[str] = "mean"

    @property
    def name(self) -> str:
        """The name in messages and model files. `from_record` finds the class that it spells."""
        return type(self).__name__.lower()

    def to_record(self) -> dict[str, object]:
        """Return the constructor's arguments for a model file. `from_record` reads them."""
        return dict(vars(self))
