"""Compare a gradient derived by hand with autodiff, and name the bug."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg.data import inputs
from jaxreg.objective import cost as objective
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty, as_penalty
from jaxreg.objective.problem import make_problem
from jaxreg.parameters import documented

HandGradient: TypeAlias = Callable[..., ArrayLike]

_CAUSES = ("loss_scale", "penalty_scale", "intercept_penalized")


@dataclass(frozen=True)
class GradientReport:
    """`causes` lists the bugs found, and `coordinates` the rows of theta that differ."""

    causes: list[str]
    coordinates: list[int] = field(default_factory=list)
    error: float = np.nan  # the largest, relative to the size of the terms in its coordinate
    findings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.causes

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"The gradient matches autodiff (largest relative error {self.error:.1g})."
        shown = ", ".join(map(str, self.coordinates[:12])) + ", ..." * (len(self.coordinates) > 12)
        head = "The gradient is wrong" + (f" in coordinates {shown}." if shown else ".")
        lines = (
            f"  {cause}: {text}" for cause, text in zip(self.causes, self.findings, strict=True)
        )
        return "\n".join([head, *lines])


def _points(X: np.ndarray, shape: tuple[int, ...], far: bool) -> list[np.ndarray]:
    """Zero, and random points at which no column saturates the loss, whatever its scale."""
    rng, size = np.random.default_rng(0), np.sqrt((X**2).mean(0))
    scale = np.append(1, 1 / np.where(size > 0, size, 1) / np.sqrt(len(size)))
    draws = [rng.choice([-1, 1], shape) * rng.uniform(0.3, 1, shape) for _ in range(6)]
    points = [
        0 * draws[0],
        *((reach * d.T * scale).T for reach, d in zip((0.3, 1, 1, 2), draws, strict=False)),
    ]
    if far:
        # A loss of bounded slope lets theta grow until the penalty shows beside huge columns.
        points += [(d.T * np.maximum(scale, 1)).T for d in draws[4:]]
    return points


def _factor(value: float, m: int, weight: float) -> str:
    names = {m: "m", 1 / m: "1/m", 2 * m: "2m", m / 2: "m/2"}
    names = {weight: "W, the total weight", 1 / weight: "1/W"} | names
    known = [name for number, name in names.items() if abs(value - number) < 1e-4 * number]
    return f"{round(value, 9) + 0:.5g}" + (f" ({known[0]})" if known and m > 2 else "")


def _explain(gap: np.ndarray, parts: np.ndarray, noise: np.ndarray) -> dict[str, float] | None:
    """The fewest causes whose multiples add up to the gap, to within rounding."""
    for count in range(1, len(parts) + 1):
        for chosen in map(list, combinations(range(len(parts)), count)):
            columns, wanted = (parts[chosen] / noise).reshape(count, -1).T, (gap / noise).ravel()
            sizes = np.linalg.norm(columns, axis=0)
            if sizes.all():
                amounts = np.linalg.lstsq(columns / sizes, wanted)[0] / sizes
                if abs(columns @ amounts - wanted).max() <= 1:
                    return {_CAUSES[i]: amount for i, amount in zip(chosen, amounts, strict=True)}
    return None


def _findings(found: dict[str, float], m: int, weight: float) -> list[str]:
    texts = {
        "loss_scale": "the loss term is {} times what it should be. It is a mean over the rows.",
        "penalty_scale": "the penalty term is {} times what it should be. "
        "For L2 it is lam / m * theta_j.",
        "intercept_penalized": "theta_0 is penalized. Leave it out of the penalty term.",
    }
    return [texts[cause].format(_factor(1 + amount, m, weight)) for cause, amount in found.items()]


def _called(hand: HandGradient, theta: np.ndarray) -> ArrayLike:
    """JAX code may use `theta.at`, and NumPy code may write into a copy of theta."""
    try:
        return hand(jnp.asarray(theta))
    except (TypeError, ValueError):  # JAX arrays are immutable, and NumPy's view of one is too
        return hand(theta.copy())


def _column_of_ones(X: np.ndarray, shape: tuple[int, ...]) -> str:
    """Why code that expects the textbook's design matrix would fail, or nothing."""
    if not (X == 1).all(0).any():
        return ""
    return (
        f" theta has shape {shape}: the intercept, then one row for each of X's {X.shape[1]} "
        "columns. X must not hold a column of ones."
    )


@documented(
    hand="Your gradient, as a function of theta, in NumPy or JAX.",
    cost="Your own J as a JAX function of theta. None is jaxreg's.",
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
    """Check `hand(theta)` against autodiff in float64, at zero and at several other points.

    The reference is jaxreg's cost, or your own `cost(theta)`, written in JAX. The report's
    `.causes` lists those found of "intercept_penalized", "penalty_scale", "loss_scale", "shape"
    and "unknown".

    >>> X, y = np.array([[0.0], [1.0], [3.0]]), np.array([1.0, 0.0, 2.0])
    >>> X1 = np.c_[np.ones(3), X]
    >>> check_gradient(lambda t: (X1.T @ (X1 @ t - y) + 2 * t) / 3, X, y, 2).causes
    ['intercept_penalized']
    """
    inputs.refuse_tracers(X, y, lam, weights, offset)
    check_aligned(X=X, y=y, weights=weights, offset=offset)
    is_banded = as_penalty(penalty).has_lam_per_group
    matrix, lam = inputs.as_matrix(X), inputs.as_lams("lam", lam, None if is_banded else 0)
    X = np.asarray(matrix.toarray() if inputs.is_sparse(matrix) else matrix)
    w, y = inputs.as_weights(weights, len(X)), inputs.numbers("y", y)
    inputs.check_finite(X[w > 0], np.flatnonzero(w))
    with jax.enable_x64(True):
        problem, _ = make_problem(X, y, family, penalty, w, offset, intercept)
        if not problem.valid():
            raise ValueError(
                f"y must be {problem.family.domain}, offsets finite, some weight positive, and "
                "penalty factors 0 or more."
            )
        problem, scale = problem.at(problem.as_lam(lam))
        columns, share = problem.output_shape, scale.item() / w.sum()
        shape = (X.shape[1] + 1, *columns)
        # What theta_0 would be charged, were it a slope like the others.
        elastic = problem.penalty.traits.elastic and not is_banded
        unit = (
            jax.tree.map(np.asarray, as_penalty(penalty)).split(np.ones(())) if elastic else (1, 0)
        )
        reference = partial(
            objective.gradient, family=family, weights=w, offset=offset, intercept=intercept
        )
        samples: list[tuple[np.ndarray, ...]] = []
        far = problem.family.lipschitz is not None and cost is None
        for theta in _points(X[w > 0], shape, far):
            theta[0] *= problem.intercept
            rows, first = theta.T, np.arange(shape[0]) == 0
            pull = np.asarray(problem.masked_penalty.gradient(rows, share)).T
            stray = share * (first * (unit[0] * rows + (unit[1] or 0) * np.sign(rows))).T
            loss = np.asarray(reference(theta, X, y, 0.0))
            try:
                if cost is not None:
                    loss = np.asarray(jax.grad(cost)(jnp.asarray(theta))) - pull
                given = np.asarray(_called(hand, theta))
            except (TypeError, ValueError, IndexError) as failure:
                if not (cause := _column_of_ones(X, shape)):
                    raise
                raise ValueError(f"Your function failed on theta.{cause}") from failure
            if given.shape != shape:
                text = (
                    f"it has shape {given.shape}, but theta has {shape}, with the intercept first."
                )
                return GradientReport(["shape"], findings=[text + _column_of_ones(X, shape)])
            given = np.array(given, float)
            given[0] *= intercept
            # Far out, a naive sigmoid or log may overflow without the derivation being wrong.
            if np.isfinite(loss).all() and (len(samples) < 5 or np.isfinite(given).all()):
                samples.append((given, loss, pull, stray))
    if not samples:
        raise ValueError(
            "The cost has no finite gradient at any point tried. Check the cost and y."
        )
    given, loss, pull, stray = map(np.array, zip(*samples, strict=True))
    gap = given - loss - pull
    # Rounding follows the terms of each sum, which may be far larger than the sum itself.
    spread = np.append(1, np.sqrt((X[w > 0] ** 2).mean(0))).reshape(-1, *(1,) * len(columns))
    level = (abs(loss) / np.where(spread > 0, spread, np.inf)).max(1, keepdims=True)
    size = (
        np.maximum(level, level[:5].mean(0)) * spread
        + abs(pull)
        + abs(loss)
        + np.finfo(float).tiny ** 0.5
    )
    # The second tolerance is for a hand gradient that holds its data in float32.
    for eps in (np.finfo(float).eps * 1e4, np.finfo(np.float32).eps * 8):
        noise = eps * (size + np.nan_to_num(abs(given)))
        wrong = ~(abs(gap) <= noise)
        error = float((abs(gap) / size).max())
        if not wrong.any():
            return GradientReport([], error=error)
        coordinates = np.flatnonzero(wrong.reshape(*wrong.shape[:2], -1).any((0, 2))).tolist()
        found = (
            _explain(gap, np.array([loss, pull, stray]), noise) if np.isfinite(gap).all() else None
        )
        if found is not None:
            return GradientReport(
                list(found), coordinates, error, _findings(found, len(X), w.sum())
            )
    text = f"the relative error reaches {error:.2g}. No rescaling of loss or penalty explains it."
    return GradientReport(["unknown"], coordinates, error, [text])
