"""`check_gradient`: compare a gradient derived by hand with autodiff, and name the mistake.

The true gradient is the sum of a loss term and a penalty term. Each of the common mistakes adds a
multiple of one known vector to it:

    hand - true = a * (loss term) + b * (penalty term) + c * (penalty's gradient on theta_0)

A forgotten 1/m, for example, gives a = m - 1. So the check has three steps:

1. Evaluate the hand gradient and those three vectors at several values of theta.
2. Estimate the rounding error of each entry. The gradient passes if it is that close everywhere.
3. Otherwise find, by least squares, the fewest of a, b and c that explain the difference.

theta has the user's shape here: (n + 1,), or (n + 1, targets or classes).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg.data import inputs
from jaxreg.objective import cost as objective
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty, as_penalty
from jaxreg.objective.problem import Problem, make_problem
from jaxreg.parameters import documented

HandGradient: TypeAlias = Callable[..., ArrayLike]

# The mistakes that a, b and c stand for, in that order, and what the report says of each.
_FINDINGS = {
    "loss_scale": "the loss term is {} times what it should be. It is a mean over the rows.",
    "penalty_scale": "the penalty term is {} times what it should be. "
    "For L2 it is lam / m * theta_j.",
    "intercept_penalized": "theta_0 is penalized. Leave it out of the penalty term.",
}

# The "near" test points are 0, and random points at which eta is of about these sizes.
_NEAR_SIZES = (0.3, 1, 1, 2)
_N_NEAR_POINTS = 1 + len(_NEAR_SIZES)
# At the "far" points, the coefficients are of size 1 or more, however large the columns are.
_N_FAR_POINTS = 2
# Random entries are at least this share of their scale, so that no penalty term is near 0.
_MIN_ENTRY = 0.3

# The relative tolerances, which are tried in turn. The first is for code in float64, and the second
# for code that holds its data in float32. The multiples of eps are tuning choices, which trade
# false alarms from rounding against missing a small mistake.
_TOLERANCES = (np.finfo(float).eps * 1e4, np.finfo(np.float32).eps * 8)
# A floor on the size of an entry, so that entries of 0 can be divided by their size.
_MIN_SIZE = np.finfo(float).tiny ** 0.5

# A wrong factor is called "m" or the like if it is within this share of that number.
_NAMING_TOLERANCE = 1e-4
# A printed report lists at most this many coordinates.
_MAX_LISTED = 12


@dataclass(frozen=True)
class GradientReport:
    """The result of `check_gradient`. It is true if the gradient is right, and prints why if not.

    `causes` names the mistakes that were found, and `findings` explains each in a sentence.
    `coordinates` lists the rows of theta in which the gradient is wrong. `error` is the largest
    difference from autodiff, relative to the size of the terms in its coordinate.
    """

    causes: list[str]
    coordinates: list[int] = field(default_factory=list)
    error: float = np.nan
    findings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the gradient matches autodiff."""
        return not self.causes

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"The gradient matches autodiff (largest relative error {self.error:.1g})."

        listed = ", ".join(map(str, self.coordinates[:_MAX_LISTED]))
        if len(self.coordinates) > _MAX_LISTED:
            listed += ", ..."
        where = f" in coordinates {listed}" if listed else ""

        lines = [f"The gradient is wrong{where}."]
        for cause, finding in zip(self.causes, self.findings, strict=True):
            lines.append(f"  {cause}: {finding}")
        return "\n".join(lines)


class _Gradients(NamedTuple):
    """The vectors to compare. Each has the shape of theta, or (points, ...) once stacked."""

    hand: np.ndarray
    loss: np.ndarray  # The loss term of the true gradient.
    penalty: np.ndarray  # Its penalty term.
    intercept_penalty: np.ndarray  # What penalizing theta_0 would add.


@documented(
    hand="Your gradient, as a function of theta. It may be written in NumPy or in JAX.",
    cost="Your own cost J, as a JAX function of theta. With None, jaxreg's cost is the reference.",
)
def check_gradient(
    hand: HandGradient,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    cost: Callable[[jax.Array], ArrayLike] | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> GradientReport:
    """Check a gradient that you derived by hand against autodiff, and name any mistake in it.

    `hand(theta)` is compared with the gradient of jaxreg's cost, or of your own `cost(theta)`. The
    comparison is in float64, at theta = 0 and at several other points.

    The report is true if the two match. Print it for an explanation. Its `.causes` lists the
    mistakes that were found:

    - "intercept_penalized": the penalty term includes theta_0.
    - "penalty_scale": the penalty term is off by a constant factor.
    - "loss_scale": the loss term is off by a constant factor.
    - "shape": the gradient does not have the shape of theta.
    - "unknown": none of these explains the difference.

    >>> X, y = np.array([[0.0], [1.0], [3.0]]), np.array([1.0, 0.0, 2.0])
    >>> X1 = np.c_[np.ones(3), X]
    >>> check_gradient(lambda t: (X1.T @ (X1 @ t - y) + 2 * t) / 3, X, y, 2).causes
    ['intercept_penalized']
    """
    inputs.refuse_tracers(X, y, lam, weights, offset)
    check_aligned(X=X, y=y, weights=weights, offset=offset)
    is_banded = as_penalty(penalty).has_lam_per_group
    matrix = inputs.as_matrix(X)
    lam = inputs.as_lams("lam", lam, None if is_banded else 0)
    X = np.asarray(matrix.toarray() if inputs.is_sparse(matrix) else matrix)
    w = inputs.as_weights(weights, len(X))
    y = inputs.numbers("y", y)
    inputs.check_finite(X[w > 0], np.flatnonzero(w))

    with jax.enable_x64(True):
        problem, _ = make_problem(X, y, family, penalty, w, offset, intercept)
        _check_valid(problem)
        problem, single_lam = problem.at(problem.as_lam(lam))
        lam_over_m = single_lam.item() / w.sum()
        l2, l1 = _l2_and_l1_shares(problem, as_penalty(penalty))
        true_gradient = partial(
            objective.gradient, family=family, weights=w, offset=offset, intercept=intercept
        )

        shape = (X.shape[1] + 1, *problem.output_shape)
        column_sizes = np.sqrt((X[w > 0] ** 2).mean(0))
        # Far points are safe only if the loss is known to grow slowly.
        with_far_points = problem.family.lipschitz is not None and cost is None

        samples: list[_Gradients] = []
        for theta in _test_points(column_sizes, shape, with_far_points):
            theta[0] *= problem.intercept
            penalty_term = np.asarray(problem.masked_penalty.gradient(theta.T, lam_over_m)).T
            intercept_penalty = lam_over_m * _penalty_on_intercept(theta, l2, l1)
            loss_term = np.asarray(true_gradient(theta, X, y, 0.0))

            with _hinting_at_ones(X, shape):
                if cost is not None:
                    loss_term = np.asarray(jax.grad(cost)(jnp.asarray(theta))) - penalty_term
                given = np.asarray(_call_hand(hand, theta))
            if given.shape != shape:
                return _wrong_shape(given.shape, shape, X)
            given = np.array(given, float)
            given[0] *= intercept

            # Far out, a naive sigmoid or log may overflow without the derivation being wrong.
            is_excused = len(samples) >= _N_NEAR_POINTS and not np.isfinite(given).all()
            if np.isfinite(loss_term).all() and not is_excused:
                samples.append(_Gradients(given, loss_term, penalty_term, intercept_penalty))

    if not samples:
        raise ValueError(
            "The cost has no finite gradient at any point tried. Check the cost and y."
        )
    stacked = _Gradients._make(np.array(vectors) for vectors in zip(*samples, strict=True))
    return _compare(stacked, column_sizes, m=len(X), total_weight=w.sum())


# Step 1: evaluate the gradients.


def _check_valid(problem: Problem) -> None:
    if not problem.valid():
        raise ValueError(
            f"y must be {problem.family.domain}, offsets finite, some weight positive, and "
            "penalty factors 0 or more."
        )


def _test_points(
    column_sizes: np.ndarray, shape: tuple[int, ...], with_far_points: bool
) -> list[np.ndarray]:
    """Return the values of theta to test at, given the root mean square of each column of X."""
    generator = np.random.default_rng(0)

    def random_point(size: float, scale: np.ndarray) -> np.ndarray:
        signs = generator.choice([-1, 1], shape)
        entries = signs * generator.uniform(_MIN_ENTRY, 1, shape)
        return (size * entries.T * scale).T

    # Slopes of this scale give an eta of about 1, so that no column saturates the loss.
    nonzero_sizes = np.where(column_sizes > 0, column_sizes, 1)
    scale = np.append(1, 1 / nonzero_sizes / np.sqrt(len(column_sizes)))
    near_points = [random_point(size, scale) for size in _NEAR_SIZES]
    points = [0 * near_points[0], *near_points]

    if with_far_points:
        # Beside a huge column, a mistake in the penalty term only shows once theta is large too.
        points += [random_point(1, np.maximum(scale, 1)) for _ in range(_N_FAR_POINTS)]
    return points


def _l2_and_l1_shares(problem: Problem, penalty: BasePenalty) -> tuple[ArrayLike, ArrayLike]:
    """Return the weights of an elastic net's two terms. Other penalties are taken for a ridge."""
    if not problem.penalty.traits.elastic or penalty.has_lam_per_group:
        return 1, 0
    l2, l1 = jax.tree.map(np.asarray, penalty).split(np.ones(()))
    return l2, l1 or 0


def _penalty_on_intercept(theta: np.ndarray, l2: ArrayLike, l1: ArrayLike) -> np.ndarray:
    """Return the gradient that a penalty on theta_0 alone would have, at a lam / m of 1."""
    gradient = np.zeros_like(theta)
    gradient[0] = l2 * theta[0] + l1 * np.sign(theta[0])
    return gradient


def _call_hand(hand: HandGradient, theta: np.ndarray) -> ArrayLike:
    """Call the user's gradient on a JAX array, or on a NumPy array if that fails.

    JAX code may need `theta.at`. NumPy code may write into theta, which a JAX array refuses.
    """
    try:
        return hand(jnp.asarray(theta))
    except (TypeError, ValueError):
        return hand(theta.copy())


def _hint_about_ones(X: np.ndarray, shape: tuple[int, ...]) -> str:
    """Return a hint if X holds a column of ones, as a textbook's does. Otherwise return ""."""
    has_column_of_ones = (X == 1).all(0).any()
    if not has_column_of_ones:
        return ""
    return (
        f" theta has shape {shape}: the intercept, then one row for each of X's {X.shape[1]} "
        "columns. X must not hold a column of ones."
    )


@contextmanager
def _hinting_at_ones(X: np.ndarray, shape: tuple[int, ...]) -> Iterator[None]:
    """If the user's code fails, and a column of ones is the likely cause, say so in the error."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as failure:
        hint = _hint_about_ones(X, shape)
        if not hint:
            raise
        raise ValueError(f"Your function failed on theta.{hint}") from failure


def _wrong_shape(given: tuple[int, ...], shape: tuple[int, ...], X: np.ndarray) -> GradientReport:
    finding = f"it has shape {given}, but theta has {shape}, with the intercept first."
    return GradientReport(["shape"], findings=[finding + _hint_about_ones(X, shape)])


# Steps 2 and 3: compare them, and explain the difference.


def _compare(
    gradients: _Gradients, column_sizes: np.ndarray, m: int, total_weight: float
) -> GradientReport:
    """Return the report on the gradients at all the points."""
    difference = gradients.hand - gradients.loss - gradients.penalty
    size = _size_of_terms(gradients, column_sizes)
    error = float((abs(difference) / size).max())

    for tolerance in _TOLERANCES:
        noise = tolerance * (size + np.nan_to_num(abs(gradients.hand)))
        # Written this way, a NaN counts as wrong.
        is_wrong = ~(abs(difference) <= noise)
        if not is_wrong.any():
            return GradientReport([], error=error)

        by_output = is_wrong.reshape(*is_wrong.shape[:2], -1)
        coordinates = np.flatnonzero(by_output.any((0, 2))).tolist()
        amounts = _explain(difference, gradients, noise)
        if amounts is not None:
            findings = [
                _FINDINGS[cause].format(_factor_in_words(1 + amount, m, total_weight))
                for cause, amount in amounts.items()
            ]
            return GradientReport(list(amounts), coordinates, error, findings)

    text = f"the relative error reaches {error:.2g}. No rescaling of loss or penalty explains it."
    return GradientReport(["unknown"], coordinates, error, [text])


def _size_of_terms(gradients: _Gradients, column_sizes: np.ndarray) -> np.ndarray:
    """Return the size of the terms that were added up to make each entry of the gradient.

    Rounding error follows the terms, which may be far larger than their sum. The terms of entry j
    are residual_i * x_ij, so their size is that of a residual times that of column j.
    """
    output_axes = (1,) * (gradients.loss.ndim - 2)
    x_size = np.append(1, column_sizes).reshape(-1, *output_axes)

    # The coordinate that cancels least tells the size of the residuals at each point. They may all
    # cancel at one point, so the mean over the near points is a floor.
    by_coordinate = abs(gradients.loss) / np.where(x_size > 0, x_size, np.inf)
    residual_size = by_coordinate.max(1, keepdims=True)
    residual_size = np.maximum(residual_size, residual_size[:_N_NEAR_POINTS].mean(0))
    return residual_size * x_size + abs(gradients.penalty) + abs(gradients.loss) + _MIN_SIZE


def _explain(
    difference: np.ndarray, gradients: _Gradients, noise: np.ndarray
) -> dict[str, float] | None:
    """Return the fewest mistakes that explain the difference, each with its multiple a, b or c.

    Return None if no combination of them explains it to within the noise.
    """
    if not np.isfinite(difference).all():
        return None

    # In units of the noise, a fit is good enough if no residual exceeds 1.
    target = (difference / noise).ravel()
    vectors = (gradients.loss, gradients.penalty, gradients.intercept_penalty)
    columns = {
        cause: (vector / noise).ravel() for cause, vector in zip(_FINDINGS, vectors, strict=True)
    }

    for count in range(1, len(columns) + 1):
        for causes in combinations(columns, count):
            design = np.array([columns[cause] for cause in causes]).T
            norms = np.linalg.norm(design, axis=0)
            if not norms.all():
                continue
            amounts = np.linalg.lstsq(design / norms, target)[0] / norms
            if abs(design @ amounts - target).max() <= 1:
                return dict(zip(causes, amounts, strict=True))
    return None


def _factor_in_words(factor: float, m: int, total_weight: float) -> str:
    """Return a wrong factor as text, with its likely origin if it has one, as in "50 (m)"."""
    # Rounding removes the noise around 0, and adding 0 turns -0 into 0.
    text = f"{round(factor, 9) + 0:.5g}"
    if m <= 2:
        # With one or two rows, m cannot be told from a stray factor of 2.
        return text

    # Without weights the total weight equals m, and the later name replaces the earlier.
    names = {total_weight: "W, the total weight", 1 / total_weight: "1/W"}
    names |= {m: "m", 1 / m: "1/m", 2 * m: "2m", m / 2: "m/2"}
    for number, name in names.items():
        if abs(factor - number) < _NAMING_TOLERANCE * number:
            return f"{text} ({name})"
    return text
