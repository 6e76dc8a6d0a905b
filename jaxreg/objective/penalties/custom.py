"""`Penalty`: lam * value(b), for a JAX function `value` that the user writes.

b holds the slopes of one target or class. There are two cases:

- A smooth penalty needs only `value`. Its gradient and Hessian come from autodiff.
- A penalty with kinks also needs its proximal map `prox`. Solvers do not know where the kinks are.
  So they look for a fixed point of the proximal gradient step, by the semismooth Newton method,
  which differentiates `prox` in place of `value`.

`Penalty` is the user's class, and `CustomTerm` is its term.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array, namespace, ratio
from jaxreg.linalg.closures import ClosedFunction, OpenFunction, closure_converted
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import UserCode, kernel, on_the_host
from jaxreg.objective.penalties.base import BasePenalty
from jaxreg.objective.penalties.columns import Columns
from jaxreg.objective.penalties.elastic import Lam, PenaltyTerm
from jaxreg.objective.penalties.general import GeneralPenalty
from jaxreg.objective.penalties.traits import Curvature, Traits
from jaxreg.parameters import documented

# A function of the user's, wrapped as a pytree whose leaves are any traced values it closes over.
UserFunction = ClosedFunction | OpenFunction
# One of the five functions below, which take a `UserFunction` and then one or more vectors.
Rule = Callable[..., Array]

# Each batch size compiles a program. So NumPy's batches are padded to a power of 2, at least this.
_MIN_BATCH_SIZE = 8

# The fit calls try the user's functions at this many random points, to catch the usual mistakes.
# The exact values of the constants of these checks are tuning choices.
_PROBES = 8
# The checks forgive this relative error, which allows for a prox that is found by iteration.
_CHECK_TOLERANCE = 1e-4
# The mean curvature of a smooth function around 0 settles as the interval shrinks, but that of a
# kink grows without bound. Growth by more than this factor between these two radii means a kink.
_KINK_GROWTH = 10
_SMALL_RADIUS = 1e-12
_SMALLER_RADIUS = 1e-24
# The prox is tried at steps across this range. Each answer is compared with the answers for these
# multiples of its step, one far off and two near.
_PROX_STEP_RANGE = (1e-3, 10)
_RIVAL_STEP_MULTIPLES = (0.01, 0.7, 1.4)

# A message quotes at most this many characters of an error from the user's function.
_MAX_QUOTED_LENGTH = 200


# The rules. Each takes single vectors and returns a vector, so a number has shape (1,).


def _value(function: UserFunction, b: Array) -> Array:
    return jnp.asarray(function(b), b.dtype)[None]


def _gradient(function: UserFunction, b: Array) -> Array:
    gradient = jax.grad(function)(b)
    # A norm has no gradient at 0, and autodiff reports NaN there. 0 is a subgradient.
    return jnp.where(jnp.isnan(gradient) & (b == 0), 0, gradient)


def _hessian_times(function: UserFunction, b: Array, v: Array) -> Array:
    _, product = jax.jvp(partial(_gradient, function), (b,), (v,))
    return product


def _prox(function: UserFunction, b: Array, step: Array) -> Array:
    return jnp.asarray(function(b, step[0]), b.dtype)


def _prox_jacobian_times(function: UserFunction, b: Array, step: Array, v: Array) -> Array:
    _, product = jax.jvp(lambda b: _prox(function, b, step), (b,), (v,))
    return jnp.nan_to_num(product)


@kernel("rule")
def _by_row(rule: Rule, function: UserFunction, *matrices: Array) -> Array:
    return jax.vmap(partial(rule, function))(*matrices)


def _apply(rule: Rule, function: UserFunction, *arrays: Array) -> Array:
    """Apply a rule to each vector on the last axis of the arrays, whose other axes broadcast.

    The user's function always runs in JAX, but NumPy arrays give a NumPy result.
    """
    xp = namespace(*arrays)
    batch_shape = np.broadcast_shapes(*(array.shape[:-1] for array in arrays))

    def as_matrix(array: Array) -> Array:
        length = array.shape[-1]
        return xp.broadcast_to(array, (*batch_shape, length)).reshape(-1, length)

    matrices = [as_matrix(array) for array in arrays]
    if xp is jnp:
        results = _by_row(rule, function, *matrices)
    else:
        results = _by_row_from_numpy(rule, function, matrices)
    return results.reshape(*batch_shape, -1)


def _by_row_from_numpy(rule: Rule, function: UserFunction, matrices: list[Array]) -> Array:
    """Run `_by_row` on the CPU with float64 enabled, on a batch padded with repeated rows."""
    row_count = len(matrices[0])
    next_power_of_two = 1 << (row_count - 1).bit_length()
    padded_rows = np.arange(max(next_power_of_two, _MIN_BATCH_SIZE)) % row_count
    with on_the_host(), jax.enable_x64(True):
        results = _by_row(rule, function, *(matrix[padded_rows] for matrix in matrices))
        return np.array(results)[:row_count]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class CustomTerm(GeneralPenalty):
    """lam * value_function(b), summed over the classes."""

    value_function: UserFunction
    prox_function: UserFunction | None

    @property
    def traits(self) -> Traits:
        return Traits(
            "custom",
            known_by_prox=self.prox_function is not None,
            moves_constant_columns=True,
            even=False,
            advice="A Penalty must be convex, and twice differentiable unless it has a prox.",
        )

    @property
    def penalized(self) -> Array:
        """All the coefficients but the intercepts, since the function may depend on any of them."""
        return self.label % self.labels_per_class > 0

    def value(self, theta: Array, lam: Lam) -> Array:
        by_class = _apply(_value, self.value_function, self._to_slopes(theta))
        return (lam * by_class.sum(-2))[..., 0]

    def gradient(self, theta: Array, lam: Lam) -> Array:
        gradient_in_b = _apply(_gradient, self.value_function, self._to_slopes(theta))
        return lam * self.scale * self._from_slopes(gradient_in_b)

    def curvature(self, theta: Array, gradient: Array, lam: Lam) -> Curvature:
        """Return the Hessian by its products or, with a prox, the Jacobians of `violation`."""
        unknown_diagonal = 0 * theta
        if self.prox_function is not None:
            jacobians = partial(self._violation_jacobians, theta, gradient, lam)
            return Curvature.of_diagonal(unknown_diagonal)._replace(jacobians=jacobians)

        b = self._to_slopes(theta)

        def times(v: Array) -> Array:
            product = _apply(_hessian_times, self.value_function, b, self._to_slopes(v))
            return lam * self.scale * self._from_slopes(product)

        return Curvature.of_operator(unknown_diagonal, times)

    def prox_metric(self, diagonal: Array) -> Array:
        """Give all of b the largest of its curvatures, since the prox has one step length."""
        largest = ratio(diagonal, self.scale**2).max(-1, keepdims=True)
        return namespace(diagonal).where(self.scale > 0, largest * self.scale**2, diagonal)

    def prox(self, theta: Array, lam: Lam) -> Array:
        return self._apply_prox_rule(_prox, theta, lam)

    def _apply_prox_rule(self, rule: Rule, theta: Array, lam: Lam, v: Array | None = None) -> Array:
        """Run `_prox` at theta, or `_prox_jacobian_times` at theta on v, converting to b and back.

        The prox leaves a coefficient alone if it is not part of b, as the intercept is not.
        """
        assert self.prox_function is not None
        # Step lengths from `prox_metric` are equal for all of b, so the maximum is that one step.
        steps = lam * self.scale**2 + 0 * theta  # broadcast to theta's shape
        step = steps.max(-1, keepdims=True)[..., None]

        arguments = [self._to_slopes(theta), step]
        if v is not None:
            arguments.append(self._to_slopes(v))
        result_in_b = _apply(rule, self.prox_function, *arguments)

        result = ratio(self._from_slopes(result_in_b), self.scale)  # 0 outside b
        is_outside_b = self.scale == 0
        unchanged = theta if v is None else v
        return result + is_outside_b * unchanged

    def _step_lengths(self) -> Array:
        """Return the step lengths of the proximal gradient step in `violation`.

        Any lengths that `prox` can take give the same fixed points. These suit a loss with a
        curvature near 1, as on standardized columns.
        """
        return 1 / self.prox_metric(1 + self.l2)  # `l2` is all zeros, so this passes ones

    def violation(self, theta: Array, gradient: Array, lam: Lam) -> Array:
        """Return the gradient of J or, with a prox, the proximal gradient step over its length."""
        if self.prox_function is None:
            return gradient + self.gradient(theta, lam)
        lengths = self._step_lengths()
        after_step = self.prox(theta - lengths * gradient, lengths * lam)
        return (theta - after_step) / lengths

    def _violation_jacobians(
        self, theta: Array, gradient: Array, lam: Lam, hessians: Array
    ) -> Array:
        """Return the Jacobian of `violation` for each fit, with shape (fits, size, size).

        It is T^-1 (I - P + P T H), where P is the Jacobian of the prox, T is the diagonal matrix of
        step lengths, and H is the Hessian of the loss.
        """
        lengths = self._step_lengths()
        identity = namespace(theta).eye(self.size, dtype=theta.dtype)
        columns = self._apply_prox_rule(
            _prox_jacobian_times, theta - lengths * gradient, lengths * lam, identity[:, None]
        )
        prox_jacobians = columns.transpose(1, 2, 0)
        jacobians = identity - prox_jacobians + matmul(prox_jacobians * lengths, hessians)
        return jacobians / lengths[:, None]


@documented(
    value="A convex function, written in JAX, that takes b and returns one number.",
    prox="The proximal map of `value`, written in JAX. `prox(b, step)` must return the x that "
    "minimizes step * value(x) + norm2(x - b)^2 / 2. You need it unless `value` is twice "
    "differentiable.",
)
class Penalty(BasePenalty, UserCode):
    """Your own penalty, lam * value(b).

    b holds the coefficients without the intercept. With many targets or classes, `value` is applied
    to each in turn, and the results are added. A smooth penalty needs only `value`. One with kinks,
    such as the lasso, also needs `prox`. Both functions may close over traced values, so you can
    differentiate a fit with respect to parameters of your penalty.

    >>> lasso = Penalty(lambda b: abs(b).sum(), lambda b, step: b - b.clip(-step, step))
    """

    static = ("value", "prox")
    has_units = True

    def __init__(
        self, value: Callable[[Array], Array], prox: Callable[[Array, Array], Array] | None = None
    ) -> None:
        if not callable(value) or not (prox is None or callable(prox)):
            raise TypeError("Penalty takes functions: Penalty(value, prox), with prox(b, step).")
        self.value = value
        self.prox = prox
        self.claim_programs()

    def functions(self) -> tuple[Hashable, ...]:
        return (self.value,) if self.prox is None else (self.value, self.prox)

    def selects(self) -> bool:
        return self.prox is not None

    def for_columns(self, columns: Columns) -> Self:
        """Try the functions at a few random points, and return the penalty unchanged."""
        term = self.bind(len(columns.owners), np.float64, np)
        probes = np.random.default_rng(0).normal(size=(_PROBES, term.size))
        if self.prox is None:
            _check_convex_and_smooth(term, probes)
        else:
            _check_prox_matches_value(term, probes)
        return self

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        b = jax.ShapeDtypeStruct((n,), dtype)
        step = jax.ShapeDtypeStruct((), dtype)
        value_function = _as_user_function("value(b)", self.value, (), b)
        prox_function = None
        if self.prox is not None:
            prox_function = _as_user_function("prox(b, step)", self.prox, (n,), b, step)
        return CustomTerm.on_slopes(
            xp.ones(n, dtype), value_function=value_function, prox_function=prox_function
        )


def _as_user_function(
    call: str,
    function: Callable[..., Array],
    expected_shape: tuple[int, ...],
    *arguments: jax.ShapeDtypeStruct,
) -> UserFunction:
    """Check that JAX can trace a function and that its result has the right shape, and wrap it.

    `call` is how error messages refer to the function.
    """
    try:
        # JAX caches traces by function. A fresh lambda keeps it from reusing one whose closed-over
        # values have since changed.
        shape = jax.eval_shape(lambda *given: function(*given), *arguments).shape
    except (TypeError, ValueError, AttributeError) as error:
        cause = str(error)[:_MAX_QUOTED_LENGTH]
        raise ValueError(
            f"The penalty's {call} fails for b of shape {arguments[0].shape}: {cause} "
            "Write it with jax.numpy, for the slopes alone."
        ) from error
    if shape != expected_shape:
        raise ValueError(
            f"The penalty's {call} must return shape {expected_shape}; it returns {shape}."
        )
    return closure_converted(function, *arguments) or ClosedFunction(function)


def _check_convex_and_smooth(term: PenaltyTerm, probes: np.ndarray) -> None:
    """Raise a ValueError if, along some row of `probes`, the penalty is concave or kinked at 0."""

    def curvature(radius: float) -> Array:
        """Return twice the mean second derivative between -radius * probe and radius * probe."""
        rise = term.gradient(radius * probes, 1.0) - term.gradient(-radius * probes, 1.0)
        return (rise * probes).sum(1) / radius

    is_concave = curvature(1) < -_CHECK_TOLERANCE * np.abs(term.value(probes, 1.0))
    if is_concave.any():
        raise ValueError("The penalty's value is not convex. Correct it, or use MCP or SCAD.")

    near_zero = curvature(_SMALL_RADIUS)
    nearer_zero = curvature(_SMALLER_RADIUS)
    is_kinked = (nearer_zero > _KINK_GROWTH * near_zero) & (near_zero > 0)
    if is_kinked.any():
        raise ValueError(
            "The penalty's value has a kink or infinite curvature at b = 0, as abs(b) has. Give "
            "its proximal map too, as in Penalty(value, prox), or smooth it."
        )


def _check_prox_matches_value(term: PenaltyTerm, probes: np.ndarray) -> None:
    """Raise a ValueError if, at some row of `probes`, the prox does not minimize what it should.

    The prox itself supplies rival points, by being run with other steps. None may be better.
    """
    steps = np.geomspace(*_PROX_STEP_RANGE, len(probes))[:, None]

    def prox_objective(step_multiple: float) -> Array:
        x = term.prox(probes, step_multiple * steps)
        return term.value(x, steps) + ((x - probes) ** 2).sum(1) / 2

    claimed_minimum = prox_objective(1)
    best_rival = np.min([prox_objective(multiple) for multiple in _RIVAL_STEP_MULTIPLES], 0)
    margin = _CHECK_TOLERANCE * (1 + np.abs(claimed_minimum))
    is_beaten = np.isfinite(claimed_minimum) & (best_rival < claimed_minimum - margin)
    if is_beaten.any():
        raise ValueError(
            "The penalty's prox does not match its value. prox(b, step) must return the x that "
            "minimizes step * value(x) + norm2(x - b)^2 / 2."
        )
