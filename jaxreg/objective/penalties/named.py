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
from jaxreg.parameters import documented

PerColumn: TypeAlias = ArrayLike | Mapping[str, float] | None
DEFAULTS = {"factor": 1.0, "lower": -np.inf, "upper": np.inf}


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

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """With `set_params`, this lets scikit-learn search over `penalty__l1_ratio`."""
        return dict(vars(self))

    def set_params(self, **values: object) -> Self:
        if unknown := values.keys() - vars(self).keys():
            raise ValueError(
                f"{type(self).__name__} has no {', '.join(sorted(unknown))}. It takes "
                f"{', '.join(vars(self))}; l1_ratio is ElasticNet's."
            )
        vars(self).update(values)
        return self

    def __eq__(self, other: object) -> bool:
        """A lasso equals "l1", which is how SelectFromModel knows to keep all its non-zeros."""
        if not isinstance(other, str):
            return self is other
        l2, l1 = self.split(np.ones(()))
        return other == ("l2" if l1 is None or not l1 else "elasticnet" if l2 else "l1")

    __hash__ = object.__hash__

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        """Each coefficient's L2 and L1 weight."""
        raise NotImplementedError

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> BoundPenalty:
        """The penalty on n slopes."""

        def column(name: str) -> Array:
            given, default = getattr(self, name), DEFAULTS[name]
            if isinstance(given, Mapping):
                raise TypeError(
                    f"The penalty's {name} names columns, which only the fit calls understand. "
                    "Give one number for each column of X."
                )
            value = xp.asarray(default if given is None else given, dtype)
            if value.shape not in ((), (n,)):
                raise ValueError(
                    f"The penalty's {name} has shape {value.shape}, but X has {n} columns. "
                    "Give one number, or one for each column, and none for the intercept."
                )
            return xp.full(n, value)

        l2, l1 = self.split(column("factor"))
        if self.lower is None and self.upper is None:
            return BoundPenalty(l2=l2, l1=l1)
        bounds = column("lower"), column("upper")
        return BoundPenalty(l2=l2, l1=l1, bounds=bounds)


@documented()
class L2(Penalty):
    """Ridge: sum_j factor_j theta_j^2 / 2, with lower <= theta_j <= upper.

    >>> L2(factor=[0, 0, 1, 1])  # penalize only the last two columns
    L2(factor=[0, 0, 1, 1])
    """

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        return factor, None


@documented()
class L1(Penalty):
    """Lasso: sum_j factor_j |theta_j|, with lower <= theta_j <= upper."""

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        return 0 * factor, factor


@documented(l1_ratio="The share of the L1 term, from 0 to 1.")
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


_NAMED: dict[str, type[Penalty]] = {"l2": L2, "l1": L1, "elasticnet": ElasticNet}
_ALSO_CALLED = {"ridge": "l2", "lasso": "l1"}


def penalty_name(name: str) -> str:
    """In its usual spelling."""
    name = name.lower().replace("_", "").replace("-", "").replace(" ", "")
    return _ALSO_CALLED.get(name, name)


def as_penalty(penalty: str | Penalty) -> Penalty:
    if isinstance(penalty, Penalty):
        return penalty
    if not isinstance(penalty, str) or penalty_name(penalty) not in _NAMED:
        raise ValueError(
            f"Unknown penalty {penalty!r}. Use 'l2' (or 'ridge'), 'l1' (or 'lasso'), "
            "'elasticnet', or an object such as L1(factor=...) or ElasticNet(l1_ratio)."
        )
    return _NAMED[penalty_name(penalty)]()
