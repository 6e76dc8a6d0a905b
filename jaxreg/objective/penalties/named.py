"""Penalties as users write them, before the number of columns is known."""

from collections.abc import Mapping
from types import ModuleType
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxreg.linalg.arrays import Array
from jaxreg.objective.penalties.elastic import BoundPenalty

PerColumn: TypeAlias = ArrayLike | Mapping[str, float] | None


class Penalty:
    """`factor`, `lower` and `upper` are each a number, or one number for each column of X."""

    def __init__(
        self, *, factor: PerColumn = None, lower: PerColumn = None, upper: PerColumn = None
    ) -> None:
        self.factor, self.lower, self.upper = factor, lower, upper

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[tuple[PerColumn, ...], tuple[str, ...]]:
        return tuple(vars(self).values()), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: tuple[PerColumn, ...]) -> Self:
        penalty = object.__new__(cls)
        vars(penalty).update(zip(names, values, strict=True))
        return penalty

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        """Each coefficient's L2 and L1 weight."""
        raise NotImplementedError

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> BoundPenalty:
        """The penalty on n slopes."""

        def column(name: str, default: float) -> Array:
            given = getattr(self, name)
            value = xp.asarray(default if given is None else given, dtype)
            if value.shape not in ((), (n,)):
                raise ValueError(
                    f"The penalty's {name} has shape {value.shape}, but X has {n} columns. "
                    "Give one number, or one for each column, and none for the intercept."
                )
            return xp.full(n, value)

        l2, l1 = self.split(column("factor", 1))
        if self.lower is None and self.upper is None:
            return BoundPenalty(l2=l2, l1=l1)
        bounds = column("lower", -np.inf), column("upper", np.inf)
        return BoundPenalty(l2=l2, l1=l1, bounds=bounds)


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
        self,
        l1_ratio: Array | float = 0.5,
        *,
        factor: PerColumn = None,
        lower: PerColumn = None,
        upper: PerColumn = None,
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
