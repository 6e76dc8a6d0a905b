"""What solvers ask of a family."""

from collections.abc import Callable
from copy import copy
from enum import Enum, auto
from typing import ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array, is_traced, namespace

# A family's number: a float, or a JAX scalar where it is traced.
Parameter: TypeAlias = float | jax.Array
_Structure: TypeAlias = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]

Weights = TypeVar("Weights", np.ndarray, jax.Array)

RELATIVITY = "relativity"

# The name of a family that has the same mean for each eta, or else the user's own function.
InverseLink: TypeAlias = str | Callable[[Array], Array]


def as_parameter(name: str, value: Parameter | Array) -> Parameter:
    if np.ndim(value):
        raise ValueError(f"{name} must be one number. Use jax.vmap or a loop to try several.")
    if value is None or isinstance(value, str):
        raise ValueError(f"{name} must be a number; got {value!r}.")
    return jnp.asarray(value) if is_traced(value) else float(value)


def capped_exponent(eta: Array) -> Array:
    """So that exp(eta), and the square of a loss that holds it, stay finite."""
    limit = 0.4 * float(np.log(np.finfo(eta.dtype).max))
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
    """A loss as a function of the linear predictor eta, for NumPy and JAX arrays alike.

    Methods act elementwise. Classes, where there are any, lie on the last axis. A family is a
    pytree, whose leaves are the attributes that `traceable` names.
    """

    quadratic: ClassVar[bool] = False  # the curvature is 1 everywhere
    shift_invariant: ClassVar[bool] = False  # the loss depends on eta - y alone
    needs_damping: ClassVar[bool] = False  # the curvature may be 0 where the gradient is not
    lipschitz: ClassVar[float | None] = None  # a bound on the curvature, if there is one
    couples_rows: ClassVar[bool] = False  # see `for_rows`
    has_likelihood: ClassVar[bool] = True
    ratio_name: ClassVar[str | None] = None  # what exp of a difference in eta is, if anything
    y_columns: ClassVar[tuple[str, ...]] = ()  # their names, if one target has several
    has_intercept: ClassVar[bool] = True  # False if adding a constant to eta changes nothing
    is_survival: ClassVar[bool] = False  # y is a time and an event, with any strata and entries
    prediction_name: ClassVar[str] = "mean"  # what `mean` returns, in words
    parameter_name: ClassVar[str | None] = None  # the attribute that the fit calls can estimate
    estimation: ClassVar[Estimation] = Estimation.NEVER

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def traceable(self) -> tuple[str, ...]:
        return ()

    def tree_flatten(self) -> tuple[list[object], _Structure]:
        names, values = self.traceable(), vars(self)
        fixed = tuple(sorted(item for item in values.items() if item[0] not in names))
        return [values[name] for name in names], (names, fixed)

    @classmethod
    def tree_unflatten(cls, structure: _Structure, leaves: list[object]) -> Self:
        family, (names, fixed) = object.__new__(cls), structure
        vars(family).update([*fixed, *zip(names, leaves, strict=True)])
        return family

    def as_argument(self, dtype: DTypeLike) -> Self:
        """Ready to be passed to a program that computes in `dtype`."""
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self)

    def for_rows(self, y: Array, weights: Array, copies: Array | None = None) -> "BaseFamily":
        """The family that solvers use on these rows.

        If it `couples_rows`, that has learned what it needs of y but its last column. It must get
        all the rows at once, and its values times the weights add up to the loss and derivatives.
        `copies` says how many observations each row is, if that is known.
        """
        return self

    def before_rounding(self, y: np.ndarray) -> np.ndarray:
        """A y with the same loss, in a form that float32 spoils least."""
        return y

    def fitted_part(self, y: Array) -> Array:
        """The columns of y that go with `for_rows`."""
        return y[:, -1:] if self.y_columns else y

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def domain(self) -> str:
        """The valid values of y, in words."""
        return "finite"

    @property
    def saturates(self) -> bool:
        """Whether a row's loss may vanish as eta runs off. That of eta - y does not."""
        return not self.shift_invariant

    @property
    def n_outputs(self) -> int:
        """How many linear predictors one row's loss couples."""
        return 1

    def allows(self, y: Array) -> Array:
        return namespace(y).isfinite(y)

    def loss(self, eta: Array, y: Array) -> Array:
        raise NotImplementedError

    def gradient(self, eta: Array, y: Array) -> Array:
        """d loss / d eta."""
        raise NotImplementedError

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """Both at once, for a family in which they share their costly part."""
        return self.loss(eta, y), self.gradient(eta, y)

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        """The diagonal of d^2 loss / d eta^2."""
        raise NotImplementedError

    def coupling(self, eta: Array) -> Array | None:
        """u such that a row's Hessian is -u u' off its diagonal, or None if that part is 0."""
        return None

    def hvp(self, eta: Array, y: Array, change: Array) -> Array:
        """The change in `gradient` for a small change in eta."""
        return self.hessian_diagonal(eta, y) * change

    def hessian_operator(self, eta: Array, y: Array) -> Callable[[Array], Array]:
        """`hvp` at one eta, for many changes."""
        return lambda change: self.hvp(eta, y, change)

    def damped_curvature(
        self, eta: Array, y: Array, damping: Array | float, y_spread: Array | float
    ) -> Array:
        """`hessian_diagonal`, plus a share of the curvature that keeps a step within reach.

        With `damping` 1, a flat stretch of the loss gets the weight of iteratively reweighted
        least squares.
        """
        curvature = self.hessian_diagonal(eta, y)
        if namespace(damping) is np and not np.any(damping):
            return curvature
        xp, reach = namespace(eta), self.reach(eta, y, y_spread)
        lent = abs(self.gradient(eta, y)) / xp.where(reach > 0, reach, 1)
        return xp.maximum(curvature, 0) + damping * (lent + self.barrier(eta))

    def barrier(self, eta: Array) -> Array | float:
        """A curvature for rows that are predicted so well that they have none, but may lose that.

        It is 1 / margin^2, as in an interior-point method, so a step keeps within the margins.
        """
        return 0.0

    def reach(self, eta: Array, y: Array, y_spread: Array | float) -> Array | float:
        """How far a row's eta may sensibly move in one step."""
        return namespace(eta).abs(eta - y) if self.shift_invariant else 1.0

    @property
    def inverse_link(self) -> InverseLink:
        """All that predicting needs, which none of the family's parameters changes."""
        if self.has_log_mean:
            return "poisson"
        return "gaussian" if self.shift_invariant else self.name

    def mean(self, eta: Array) -> Array:
        return eta

    def link(self, mean: Array) -> Array:
        """The eta that predicts `mean`."""
        return mean

    def null_intercept(self, mean: Array, offset: Array) -> Array:
        """Where solvers start the intercept, given the means of y and of the offset."""
        xp = namespace(mean)
        with np.errstate(all="ignore"):
            start = self.link(mean) - offset
            start = start - start.mean() if self.n_outputs > 1 else start
        return xp.where(xp.isfinite(start), start, 0)

    def capped(self, eta: Array) -> Array:
        """A held-out row's eta, kept from where its score would overflow."""
        return eta

    def held_out_deviance(self, eta: Array, y: Array) -> Array:
        """A row's score, by which models of the same y are compared."""
        return 2 * self.loss(self.capped(eta), y)

    def held_out_terms(self, train: Weights, test: Weights) -> list[tuple[int, Weights]]:
        """Return the held-out loss as signed losses, each on rows with the weights that it lists.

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

    def informative_share(self, y_mean: float) -> float:
        """Return the share of the rows that BIC counts as observations."""
        return 1.0

    def lack_of_fit(self, y_mean: np.ndarray) -> str:
        """Return why rows with this mean of y have nothing to fit, whatever the intercept does.

        The text is empty if there is no such reason.
        """
        return ""

    def unit(self, sd: Array) -> Array:
        """A change in eta that counts as large, given the sd of y."""
        return namespace(sd).ones_like(sd)

    def to_record(self) -> dict[str, object]:
        """Return the constructor's arguments for a model file. `from_record` reads them."""
        return dict(vars(self))

    # For estimating a parameter. `workflows/family_parameter.py` has the loops that call these.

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
        assert self.parameter_name is not None
        family = copy(self)
        vars(family)[self.parameter_name] = float(value)
        return family

    def estimate_parameter(self, rows: FittedRows) -> float:
        """Return the best parameter, given the linear predictors of a fit."""
        raise NotImplementedError

    def initial_parameter(self, rows: FittedRows) -> float:
        """Return a first value for a parameter that is estimated once. `rows.eta` is the offset."""
        raise NotImplementedError

    def parameter_unit(self, value: float, y_mean: float) -> float:
        """Return a change in the parameter that counts as large, near that value."""
        return value

    def parameter_is_at_limit(self, y_mean: float) -> bool:
        """Whether the estimate is at the edge of its range, where it has no standard error."""
        return False

    # For standard errors and information criteria. These take NumPy arrays alone.

    @property
    def has_scale(self) -> bool:
        """Whether the variance of y has a factor that must be estimated."""
        return False

    @property
    def has_log_mean(self) -> bool:
        """Whether an exposure multiplies the mean of y, which is then 0 or more."""
        return self.ratio_name == RELATIVITY

    def y_sd(self, mean: np.ndarray) -> np.ndarray:
        """The sd of y at that mean, but for a common factor."""
        return np.ones_like(mean)

    def deviance(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 2 * np.asarray(self.loss(eta, y))

    def saturated(self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Each row's weighted log-likelihood at a deviance of 0."""
        return np.zeros(y.shape)

    def saturated_mean(self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """The same where y is a mean of as many observations as its weight says."""
        return self.saturated(y, weights, scale)

    def expected_y(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        """A y at which the Hessian is Fisher's information. For a canonical link any is."""
        return y

    def row_scores(self, eta: np.ndarray, y: np.ndarray, change: np.ndarray) -> np.ndarray:
        """How the loss's slope along a change in eta grows with each row's weight."""
        return np.asarray(self.gradient(eta, y) * change).sum(-1)
