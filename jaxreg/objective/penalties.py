"""Penalties as users name them, and the per-coefficient terms that solvers work with."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.objective.numerics import Array


class Terms(NamedTuple):
    """sum_j l1_j |theta_j| + l2_j theta_j^2 / 2, within bounds. Coefficients lie on the last axis.

    An absent part is None, so that its absence is known when a program is compiled.
    """

    l2: Array
    l1: Array = None
    lower: Array = None
    upper: Array = None

    @property
    def smooth(self) -> bool:
        return self.l1 is None and self.lower is None

    def each(self, change: Callable[[Array], Array]) -> "Terms":
        return Terms(*(None if part is None else change(part) for part in self))

    def masked(self, intercept: bool) -> "Terms":
        """The terms for all n + 1 coefficients: theta_0 is free, or else held at 0."""
        first = (0, 0, -np.inf, np.inf) if intercept else (0, 0, 0, 0)
        return Terms(*(
            None if part is None else jnp.pad(part, (1, 0), constant_values=value)
            for part, value in zip(self, first, strict=True)
        ))  # fmt: skip

    def value(self, theta: Array) -> Array:
        total = self.l2 * theta * theta / 2
        if self.l1 is not None:
            # theta * sign(theta) has derivative 0 at 0, where abs has 1.
            total += self.l1 * theta * jnp.sign(theta)
        return total.sum(-1)

    def clip(self, theta: Array) -> Array:
        return theta if self.lower is None else jnp.clip(theta, self.lower, self.upper)

    def shrink(self, theta: Array, amount: Array) -> Array:
        """The proximal step for `amount` times the L1 part, and for the bounds."""
        if self.l1 is not None:
            theta = theta - jnp.clip(theta, -amount * self.l1, amount * self.l1)
        return self.clip(theta)

    def valid(self) -> Array:
        ok = (self.l2 >= 0) & (self.l2 < np.inf)
        if self.l1 is not None:
            ok &= (self.l1 >= 0) & (self.l1 < np.inf)
        if self.lower is not None:
            ok &= (self.lower <= self.upper) & (self.lower < np.inf) & (self.upper > -np.inf)
        return ok.all()


class Penalty:
    """`factor`, `lower` and `upper` are each a number, or one number for each column of X."""

    def __init__(self, *, factor: Any = None, lower: Any = None, upper: Any = None) -> None:
        self.factor, self.lower, self.upper = factor, lower, upper

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[str, ...]]:
        return tuple(vars(self).values()), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: tuple[Any, ...]) -> Self:
        penalty = object.__new__(cls)
        vars(penalty).update(zip(names, values, strict=True))
        return penalty

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        """Each coefficient's L2 and L1 weight."""
        raise NotImplementedError

    def terms(self, n: int, dtype: Any, xp: Any = jnp) -> Terms:
        def column(name: str, default: float) -> Array:
            given = getattr(self, name)
            value = xp.asarray(default if given is None else given, dtype)
            if value.shape not in ((), (n,)):
                raise ValueError(
                    f"The penalty's {name} has shape {value.shape}, but X has {n} columns. "
                    "Give one number, or one for each column, and none for the intercept."
                )
            return xp.broadcast_to(value, (n,))

        l2, l1 = self.split(column("factor", 1))
        if self.lower is None and self.upper is None:
            return Terms(l2, l1)
        return Terms(l2, l1, column("lower", -np.inf), column("upper", np.inf))


class L2(Penalty):
    """Ridge: sum_j factor_j theta_j^2 / 2, with lower <= theta_j <= upper.

    >>> L2(factor=[0, 0, 1, 1])  # penalize only the last two columns
    L2(factor=[0, 0, 1, 1])
    """

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        return factor, None


class L1(Penalty):
    """Lasso: sum_j factor_j |theta_j|, with lower <= theta_j <= upper."""

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        return 0 * factor, factor


class ElasticNet(Penalty):
    """sum_j factor_j (r |theta_j| + (1 - r) theta_j^2 / 2), where r is `l1_ratio`."""

    def __init__(
        self, l1_ratio: Any = 0.5, *, factor: Any = None, lower: Any = None, upper: Any = None
    ) -> None:
        self.l1_ratio = l1_ratio
        super().__init__(factor=factor, lower=lower, upper=upper)

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        if np.ndim(self.l1_ratio):
            raise ValueError("l1_ratio must be one number. Use jax.vmap or a loop to try several.")
        l1 = (self.l1_ratio * factor).astype(factor.dtype)
        return factor - l1, l1


def as_penalty(penalty: str | Penalty) -> Penalty:
    if isinstance(penalty, Penalty):
        return penalty
    if not isinstance(penalty, str) or penalty not in ("l2", "l1"):
        raise ValueError(
            f"Unknown penalty {penalty!r}. "
            "Use 'l2', 'l1', L2(...), L1(...) or ElasticNet(l1_ratio)."
        )
    return L2() if penalty == "l2" else L1()
