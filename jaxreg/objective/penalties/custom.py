"""A penalty from the user's own function, with derivatives by autodiff."""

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
from jaxreg.linalg.closures import ClosedFunction, OpenFunction, opened
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import UserCode, kernel, on_the_host
from jaxreg.objective.penalties.elastic import Lam, PenaltyTerm
from jaxreg.objective.penalties.general import GeneralPenalty
from jaxreg.objective.penalties.named import BasePenalty, Columns
from jaxreg.objective.penalties.traits import Curvature, Traits
from jaxreg.parameters import documented

Function = ClosedFunction | OpenFunction  # a pytree

_PROBES, _SLACK = 8, 1e-4  # the slack allows for a prox that is found by iteration


def _value(function: Function, b: Array) -> Array:
    return jnp.asarray(function(b), b.dtype)[None]


def _gradient(function: Function, b: Array) -> Array:
    """A norm has no gradient at 0, which autodiff reports as NaN."""
    gradient = jax.grad(function)(b)
    return jnp.where(jnp.isnan(gradient) & (b == 0), 0, gradient)


def _hvp(function: Function, b: Array, v: Array) -> Array:
    return jax.jvp(partial(_gradient, function), (b,), (v,))[1]


def _prox(function: Function, b: Array, step: Array) -> Array:
    return jnp.asarray(function(b, step[0]), b.dtype)


def _prox_jvp(function: Function, b: Array, step: Array, v: Array) -> Array:
    return jnp.nan_to_num(jax.jvp(lambda b: _prox(function, b, step), (b,), (v,))[1])


@kernel("rule")
def _by_row(rule: Callable[..., Array], function: Function, *rows: Array) -> Array:
    return jax.vmap(partial(rule, function))(*rows)


def _mapped(rule: Callable[..., Array], function: Function, *arrays: Array) -> Array:
    """`rule(function, ...)` for each vector along the last axis."""
    xp, shape = namespace(*arrays), np.broadcast_shapes(*(a.shape[:-1] for a in arrays))
    rows = [xp.broadcast_to(a, (*shape, a.shape[-1])).reshape(-1, a.shape[-1]) for a in arrays]
    if xp is jnp:
        return _by_row(rule, function, *rows).reshape(*shape, -1)
    count = len(rows[0])
    padded = np.arange(max(1 << (count - 1).bit_length(), 8)) % count  # few shapes, few programs
    with on_the_host(), jax.enable_x64(True):
        return np.array(_by_row(rule, function, *(a[padded] for a in rows)))[:count].reshape(
            *shape, -1
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class OwnFunction(GeneralPenalty):
    function: Function
    proximal: Function | None

    @property
    def traits(self) -> Traits:
        return Traits(
            "custom",
            known_by_prox=self.proximal is not None,
            moves_constant_columns=True,
            even=False,
            advice="A Penalty must be convex, and twice differentiable unless it has a prox.",
        )

    @property
    def penalized(self) -> Array:
        return self.label % self.span > 0

    def value(self, theta: Array, lam: Lam) -> Array:
        return (lam * _mapped(_value, self.function, self._slopes(theta)).sum(-2))[..., 0]

    def gradient(self, theta: Array, lam: Lam) -> Array:
        return (
            lam * self.scale * self._picked(_mapped(_gradient, self.function, self._slopes(theta)))
        )

    def curvature(self, theta: Array, gradient: Array, lam: Lam) -> Curvature:
        if self.proximal is not None:
            jacobians = partial(self._jacobians, theta, gradient, lam)
            return Curvature.of_diagonal(0 * theta)._replace(jacobians=jacobians)
        at = partial(_mapped, _hvp, self.function, self._slopes(theta))
        return Curvature.of_operator(
            0 * theta, lambda v: lam * self.scale * self._picked(at(self._slopes(v)))
        )

    def prox_metric(self, diagonal: Array) -> Array:
        """The user's prox takes one step length for all of b."""
        steepest = ratio(diagonal, self.scale**2).max(-1, keepdims=True)
        return namespace(diagonal).where(self.scale > 0, steepest * self.scale**2, diagonal)

    def _through(self, rule: Callable[..., Array], theta: Array, lam: Lam, *v: Array) -> Array:
        """The prox or its derivative, either of which leaves the intercept alone."""
        assert self.proximal is not None
        step = (lam * self.scale**2 + 0 * theta).max(-1, keepdims=True)[..., None]
        found = _mapped(rule, self.proximal, self._slopes(theta), step, *map(self._slopes, v))
        return ratio(self._picked(found), self.scale) + (self.scale == 0) * (v[0] if v else theta)

    def prox(self, theta: Array, lam: Lam) -> Array:
        return self._through(_prox, theta, lam)

    def _rate(self) -> Array:
        """Any would do. This one suits a loss on standardized columns."""
        return 1 / self.prox_metric(1 + self.l2)

    def violation(self, theta: Array, gradient: Array, lam: Lam) -> Array:
        """With a prox, an optimum is a fixed point of the proximal gradient step."""
        if self.proximal is None:
            return gradient + self.gradient(theta, lam)
        rate = self._rate()
        return (theta - self.prox(theta - rate * gradient, rate * lam)) / rate

    def _jacobians(self, theta: Array, gradient: Array, lam: Lam, hessians: Array) -> Array:
        rate, eye = self._rate(), namespace(theta).eye(self.size, dtype=theta.dtype)
        passed = self._through(_prox_jvp, theta - rate * gradient, rate * lam, eye[:, None])
        passed = passed.transpose(1, 2, 0)
        return (eye - passed + matmul(passed * rate, hessians)) / rate[:, None]


@documented(
    value="A convex JAX function from b, the slopes of one target or class, to a number.",
    prox="`prox(b, step)`, the x that minimizes step * value(x) + norm2(x - b)^2 / 2, in JAX. It "
    "is needed unless `value` is twice differentiable.",
)
class Penalty(BasePenalty, UserCode):
    """Your own penalty, lam * value(b). Both functions may close over traced values.

    >>> lasso = Penalty(lambda b: abs(b).sum(), lambda b, step: b - b.clip(-step, step))
    """

    static = ("value", "prox")
    has_units = True

    def __init__(
        self, value: Callable[[Array], Array], prox: Callable[[Array, Array], Array] | None = None
    ) -> None:
        if not callable(value) or not (prox is None or callable(prox)):
            raise TypeError("Penalty takes functions: Penalty(value, prox), with prox(b, step).")
        self.value, self.prox = value, prox
        self.claim_programs()

    def functions(self) -> tuple[Hashable, ...]:
        return (self.value,) if self.prox is None else (self.value, self.prox)

    def selects(self) -> bool:
        return self.prox is not None

    def for_columns(self, columns: Columns) -> Self:
        """Unchanged, once a few probes have found none of the usual mistakes."""
        own = self.bind(len(columns.owners), np.float64, np)
        probes = np.random.default_rng(0).normal(size=(_PROBES, own.size))
        (_check_smooth if self.prox is None else _check_prox)(own, probes)
        return self

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        b, step = jax.ShapeDtypeStruct((n,), dtype), jax.ShapeDtypeStruct((), dtype)
        return OwnFunction.on(
            xp.ones(n, dtype),
            function=_checked("value(b)", self.value, (), b),
            proximal=self.prox and _checked("prox(b, step)", self.prox, (n,), b, step),
        )


def _check_smooth(penalty: PenaltyTerm, probes: np.ndarray) -> None:
    def curvature(size: float) -> Array:
        """The mean of it between -size * probe and size * probe."""
        rise = penalty.gradient(size * probes, 1.0) - penalty.gradient(-size * probes, 1.0)
        return (rise * probes).sum(1) / size

    if (curvature(1) < -_SLACK * np.abs(penalty.value(probes, 1.0))).any():
        raise ValueError("The penalty's value is not convex. Correct it, or use MCP or SCAD.")
    near, nearer = curvature(1e-12), curvature(1e-24)
    if ((nearer > 10 * near) & (near > 0)).any():
        raise ValueError(
            "The penalty's value has a kink or infinite curvature at b = 0, as abs(b) has. Give "
            "its proximal map too, as in Penalty(value, prox), or smooth it."
        )


def _check_prox(penalty: PenaltyTerm, probes: np.ndarray) -> None:
    """With another step the prox gives another point, which must be no better."""
    step = np.geomspace(1e-3, 10, len(probes))[:, None]
    points = [penalty.prox(probes, share * step) for share in (1, 0.01, 0.7, 1.4)]
    own, *others = (penalty.value(x, step) + ((x - probes) ** 2).sum(1) / 2 for x in points)
    if (np.isfinite(own) & (np.min(others, 0) < own - _SLACK * (1 + np.abs(own)))).any():
        raise ValueError(
            "The penalty's prox does not match its value. prox(b, step) must return the x that "
            "minimizes step * value(x) + norm2(x - b)^2 / 2."
        )


def _checked(
    call: str, function: Callable[..., Array], shape: tuple[int, ...], *args: jax.ShapeDtypeStruct
) -> Function:
    try:
        found = jax.eval_shape(lambda *given: function(*given), *args).shape
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"The penalty's {call} fails for b of shape {args[0].shape}: {str(error)[:200]} "
            "Write it with jax.numpy, for the slopes alone."
        ) from error
    if found != shape:
        raise ValueError(f"The penalty's {call} must return shape {shape}; it returns {found}.")
    return opened(function, *args) or ClosedFunction(function)
