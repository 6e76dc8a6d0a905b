"""Penalties as users write them, before the number of columns is known."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxreg.linalg.arrays import Array
from jaxreg.objective.penalties.elastic import PenaltyTerm
from jaxreg.parameters import documented

T = TypeVar("T")
PerColumn: TypeAlias = ArrayLike | Mapping[str, float] | None
DEFAULTS = {"factor": 1.0, "lower": -np.inf, "upper": np.inf}


class Columns(Protocol):
    """How a table's columns became features."""

    @property
    def names(self) -> list[str]:
        """Those of the features."""

    @property
    def owners(self) -> list[str]:
        """The name of each feature's column."""

    def widened(self, values: T) -> T | np.ndarray:
        """One value for each column becomes one for each feature. Anything else stays."""

    def named(self, values: object) -> dict[str, object]:
        """A mapping whose keys must be columns."""

    def per_feature(self, values: PerColumn, default: float) -> PerColumn:
        """As `widened`, for numbers that may also be given by name."""


@dataclass(frozen=True, eq=False)
class _Fixed:
    """Arguments that are no arrays, and are compared by identity, as a pytree's structure."""

    values: dict[str, object]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[tuple[str, int], ...]:
        return tuple((name, id(value)) for name, value in self.values.items())


class BasePenalty:
    """Its attributes are its arguments. It is a pytree of those that are not `static`."""

    static: ClassVar[tuple[str, ...]] = ()
    has_units: ClassVar[bool] = False  # the user has written it for coefficients in X's units

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[list[object], tuple[tuple[str, ...], _Fixed]]:
        leaves = {name: value for name, value in vars(self).items() if name not in self.static}
        fixed = _Fixed({name: getattr(self, name) for name in self.static})
        return list(leaves.values()), (tuple(leaves), fixed)

    @classmethod
    def tree_unflatten(
        cls, structure: tuple[tuple[str, ...], _Fixed], leaves: list[object]
    ) -> Self:
        penalty, (names, fixed) = object.__new__(cls), structure
        vars(penalty).update(zip(names, leaves, strict=True), **fixed.values)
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
        """A penalty that selects equals "l1", so that SelectFromModel keeps all its non-zeros."""
        return other == "l1" and self.selects() if isinstance(other, str) else self is other

    __hash__ = object.__hash__

    def selects(self) -> bool:
        """Whether it sets coefficients to exactly 0."""
        return True

    def for_columns(self, columns: Columns) -> Self:
        """With its arguments by feature, where they were given by column or by name."""
        return self

    def without_infinite_factors(self, n: int) -> tuple[Self, np.ndarray]:
        """With 1 in their place, and which of the n features they hold at 0."""
        factor = getattr(self, "factor", None)
        infinite = np.asarray(1 if factor is None else factor, float) == np.inf
        if not infinite.any():
            return self, np.zeros(n, bool)
        finite = copy(self).set_params(factor=np.where(infinite, 1, np.asarray(factor, float)))
        marked = copy(self).set_params(factor=1.0 * infinite)
        return finite, np.asarray(marked.bind(n, np.float64, np).penalized)

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        """The penalty on n slopes."""
        raise NotImplementedError


class _Elastic(BasePenalty):
    def __init__(
        self, *, factor: PerColumn = None, lower: PerColumn = None, upper: PerColumn = None
    ) -> None:
        self.factor, self.lower, self.upper = factor, lower, upper

    def selects(self) -> bool:
        return bool(self.split(np.ones(()))[1])

    def for_columns(self, columns: Columns) -> Self:
        given = {
            name: columns.per_feature(getattr(self, name), DEFAULTS[name]) for name in DEFAULTS
        }
        return copy(self).set_params(**given)

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        """Each coefficient's L2 and L1 weight."""
        raise NotImplementedError

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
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
            return PenaltyTerm(l2=l2, l1=l1)
        bounds = column("lower"), column("upper")
        return PenaltyTerm(l2=l2, l1=l1, bounds=bounds)


@documented()
class L2(_Elastic):
    """Ridge: sum_j factor_j theta_j^2 / 2, with lower <= theta_j <= upper.

    >>> L2(factor=[0, 0, 1, 1])  # penalize only the last two columns
    L2(factor=[0, 0, 1, 1])
    """

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        return factor, None


@documented()
class L1(_Elastic):
    """Lasso: sum_j factor_j |theta_j|, with lower <= theta_j <= upper."""

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        return 0 * factor, factor


@documented(l1_ratio="The share of the L1 term, from 0 to 1.")
class ElasticNet(_Elastic):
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
