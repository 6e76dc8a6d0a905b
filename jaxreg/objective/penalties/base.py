"""Penalties as users write them: `BasePenalty`, and its subclasses `L2`, `L1` and `ElasticNet`.

Such an object only stores its arguments. Once X is known, the fit calls use `for_columns` to
resolve any arguments that name the columns of a table. Then `bind` turns the penalty into the
`PenaltyTerm` (`elastic.py`) that the solvers use.
"""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array
from jaxreg.objective.penalties.columns import Columns, PerColumn
from jaxreg.objective.penalties.elastic import PenaltyTerm
from jaxreg.objective.penalties.grouping import Grouping
from jaxreg.parameters import documented

_PER_COLUMN_DEFAULTS = {"factor": 1.0, "lower": -np.inf, "upper": np.inf}


@dataclass(frozen=True, eq=False)
class _StaticArguments:
    """The arguments of a penalty that are not arrays, as part of its pytree structure.

    JAX must hash and compare a structure. These values may be lists or dicts, which have no hash,
    so they are compared by identity.
    """

    values: dict[str, object]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticArguments) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[tuple[str, int], ...]:
        return tuple((name, id(value)) for name, value in self.values.items())


# The pytree structure of a penalty: the names of its leaves, and its other arguments.
_Structure: TypeAlias = tuple[tuple[str, ...], _StaticArguments]


class BasePenalty:
    """The base class of the penalties that users write.

    A penalty's instance attributes are exactly the arguments of its constructor, and pickles hold
    them by name. Every subclass is a pytree, so a penalty can be an argument of a function under
    `jit`, `vmap` or `grad`. A subclass must define `bind`.
    """

    # The arguments that are not numbers, and so are not leaves of the pytree.
    static: ClassVar[tuple[str, ...]] = ()
    # Whether the user wrote the penalty for coefficients in the units of X. The fit calls then do
    # not standardize by default.
    has_units: ClassVar[bool] = False
    # Whether each group of columns has its own lam. `lam_groups` then returns the groups.
    has_lam_per_group: ClassVar[bool] = False

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        """Check the arguments, and return the term on n slopes. `xp` is `numpy` or `jax.numpy`."""
        raise NotImplementedError

    def selects(self) -> bool:
        """Return whether the penalty sets some coefficients to exactly 0."""
        return True

    def for_columns(self, columns: Columns) -> Self:
        """Return the penalty with a value for each feature, where the user gave them by column."""
        return self

    def lam_groups(self, columns: Columns | int) -> Grouping | None:
        """Return the groups of features that share a lam, or None if one lam serves them all.

        `columns` describes a table, or is the number of columns of a plain array.
        """
        return None

    def without_infinite_factors(self, n: int) -> tuple[Self, np.ndarray]:
        """Return the penalty with infinite factors set to 1, and a mask of their features.

        An infinite factor holds a coefficient at 0. The caller does so by excluding the features.
        """
        factor = getattr(self, "factor", None)
        factors = np.asarray(1 if factor is None else factor, float)
        is_infinite = factors == np.inf
        if not is_infinite.any():
            return self, np.zeros(n, bool)
        finite = copy(self).set_params(factor=np.where(is_infinite, 1, factors))

        # A factor may belong to a group, or to all the features. To find the features, bind a
        # penalty that has a factor of 0 wherever this one's is finite.
        marker = copy(self).set_params(factor=1.0 * is_infinite)
        excluded = marker.bind(n, np.float64, np).penalized
        return finite, np.asarray(excluded)

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"

    # What JAX needs of a pytree.

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[list[object], _Structure]:
        leaves = {name: value for name, value in vars(self).items() if name not in self.static}
        static = _StaticArguments({name: getattr(self, name) for name in self.static})
        return list(leaves.values()), (tuple(leaves), static)

    @classmethod
    def tree_unflatten(cls, structure: _Structure, leaves: list[object]) -> Self:
        leaf_names, static = structure
        # JAX may pass placeholders as leaves, so `__init__` and its checks are skipped.
        penalty = object.__new__(cls)
        vars(penalty).update(zip(leaf_names, leaves, strict=True))
        vars(penalty).update(static.values)
        return penalty

    # What scikit-learn needs of an estimator's parameter.

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """Return the arguments by name, so that a search can vary `penalty__l1_ratio`, say."""
        return dict(vars(self))

    def set_params(self, **values: object) -> Self:
        """Change some of the arguments in place, and return the penalty."""
        unknown = values.keys() - vars(self).keys()
        if unknown:
            raise ValueError(
                f"{type(self).__name__} has no {', '.join(sorted(unknown))}. It takes "
                f"{', '.join(vars(self))}; l1_ratio is ElasticNet's."
            )
        vars(self).update(values)
        return self

    def __eq__(self, other: object) -> bool:
        """Compare by identity, except that a penalty that selects is equal to the string "l1".

        `SelectFromModel` keeps all the nonzero coefficients if `estimator.penalty == "l1"`, and
        otherwise only those of above average size.
        """
        if isinstance(other, str):
            return other == "l1" and self.selects()
        return self is other

    __hash__ = object.__hash__


class _Elastic(BasePenalty):
    """What `L2`, `L1` and `ElasticNet` share: a factor and two bounds for each column."""

    def __init__(
        self, *, factor: PerColumn = None, lower: PerColumn = None, upper: PerColumn = None
    ) -> None:
        self.factor = factor
        self.lower = lower
        self.upper = upper

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        """Return the parts of each factor that go to the L2 term and to the L1 term, if any."""
        raise NotImplementedError

    def selects(self) -> bool:
        _, l1 = self.split(np.ones(()))
        return bool(l1)

    def for_columns(self, columns: Columns) -> Self:
        by_feature = {
            name: columns.per_feature(getattr(self, name), default)
            for name, default in _PER_COLUMN_DEFAULTS.items()
        }
        return copy(self).set_params(**by_feature)

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        l2, l1 = self.split(self._as_vector("factor", n, dtype, xp))
        if self.lower is None and self.upper is None:
            return PenaltyTerm(l2=l2, l1=l1)

        lower = self._as_vector("lower", n, dtype, xp)
        upper = self._as_vector("upper", n, dtype, xp)
        return PenaltyTerm(l2=l2, l1=l1, bounds=(lower, upper))

    def _as_vector(self, name: str, n: int, dtype: DTypeLike, xp: ModuleType) -> Array:
        """Check the argument of this name, and return it with shape (n,)."""
        given = getattr(self, name)
        if isinstance(given, Mapping):
            raise TypeError(
                f"The penalty's {name} names columns, which only the fit calls understand. "
                "Give one number for each column of X."
            )

        value = xp.asarray(_PER_COLUMN_DEFAULTS[name] if given is None else given, dtype)
        if value.shape not in ((), (n,)):
            raise ValueError(
                f"The penalty's {name} has shape {value.shape}, but X has {n} columns. "
                "Give one number, or one for each column, and none for the intercept."
            )
        return xp.full(n, value)


@documented()
class L2(_Elastic):
    """The ridge penalty, which shrinks all the coefficients towards 0.

        lam sum_j factor_j theta_j^2 / 2

    The sum leaves out the intercept. `penalty="l2"` is the same as `L2()`. Use the class to give
    columns different factors, or to keep each coefficient between `lower` and `upper`.

    >>> L2(factor=[0, 0, 1, 1])  # penalize only the last two columns
    L2(factor=[0, 0, 1, 1])
    """

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        return factor, None


@documented()
class L1(_Elastic):
    """The lasso penalty, which shrinks the coefficients and sets some of them to exactly 0.

        lam sum_j factor_j |theta_j|

    The sum leaves out the intercept. `penalty="l1"` is the same as `L1()`. Use the class to give
    columns different factors, or to keep each coefficient between `lower` and `upper`.

    >>> L1(lower=0)  # the non-negative lasso
    L1(lower=0)
    """

    def split(self, factor: Array) -> tuple[Array, Array | None]:
        return 0 * factor, factor


@documented(l1_ratio="The share r of the L1 term, from 0 (ridge) to 1 (lasso).")
class ElasticNet(_Elastic):
    """The elastic net, a mix of the lasso and ridge penalties.

        lam sum_j factor_j (r |theta_j| + (1 - r) theta_j^2 / 2)

    r is `l1_ratio`, and the sum leaves out the intercept. Like the lasso, it sets some coefficients
    to exactly 0. Unlike the lasso, it tends to keep or drop correlated columns together.
    """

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
