"""What lets a result predict: its theta, and the inverse link of the family that was fitted.

The link is kept in the result's type, as a subclass for each link. So the result is still a plain
named tuple of arrays. JAX, and any library that rebuilds such a tuple from its fields, keeps the
link without knowing of it.
"""

import pickle
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self, cast
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.linalg.modes import in_standard_modes
from jaxreg.objective import cost
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.families.base import InverseLink
from jaxreg.objective.families.custom import elementwise
from jaxreg.objective.problem import as_array, check_offset_counts
from jaxreg.parameters import documented

# A subclass lives only as long as its results do, so a discarded `Family` is not kept.
_subclasses: WeakValueDictionary[tuple[type, InverseLink], type] = WeakValueDictionary()


class Predicting:
    """For a named tuple with a `theta` and a `status`.

    The status has one entry for each fit. So its axes, from `sweep` or `vmap`, are the ones that
    come before the intercept's in theta.
    """

    __slots__ = ()
    _inverse_link: ClassVar[InverseLink | None] = None
    if TYPE_CHECKING:

        @property
        def theta(self) -> jax.Array: ...

        @property
        def status(self) -> jax.Array: ...

    def _of_family(self, family: BaseFamily) -> Self:
        """The same result, which now predicts as that family does."""
        return cast(Self, linked(type(self), family.inverse_link, tuple(self)))  # type: ignore[arg-type]

    def _part_of_theta(self, part: int | slice) -> jax.Array:
        return self.theta[(slice(None),) * jnp.ndim(self.status) + (part,)]

    @property
    @in_standard_modes
    def intercept(self) -> jax.Array:
        return self._part_of_theta(0)

    @property
    @in_standard_modes
    def coef(self) -> jax.Array:
        return self._part_of_theta(slice(1, None))

    def _named_family(self) -> BaseFamily:
        """One with this link. A link of the user's own is applied to the gaussian's eta."""
        link = self._inverse_link
        return as_family(link if isinstance(link, str) else "gaussian", self.theta.shape[-1])

    @documented(X="One row of n features, or many along any leading axes.")
    @in_standard_modes
    def linear_predictor(self, X: ArrayLike, offset: ArrayLike | None = None) -> jax.Array:
        """eta, with the axes of any lams, then X's leading axes, then any targets or classes."""
        check_aligned(X=X, offset=offset)
        family = self._named_family()
        X = as_array("X", X)
        offset = None if offset is None else as_array("offset", offset)
        check_offset_counts(family, offset, row_axes=X.ndim - 1)
        of_theta: Callable[[jax.Array], jax.Array]
        of_theta = partial(cost.linear_predictor, X=X, family=family, offset=offset)
        for _ in range(jnp.ndim(self.status)):
            of_theta = jax.vmap(of_theta)
        return of_theta(as_array("theta", self.theta))

    @documented(X="One row of n features, or many along any leading axes.")
    @in_standard_modes
    def predict(self, X: ArrayLike, offset: ArrayLike | None = None) -> jax.Array:
        """The mean of y under the family that was fitted, with the axes of `linear_predictor`."""
        link = self._inverse_link
        if link is None:
            raise ValueError(
                "This result does not know its family. It was made by hand, pickled by an earlier "
                "release, or pickled with a mean function that cannot be. Call "
                "jaxreg.predict(result.theta, X, family=...)."
            )
        eta = self.linear_predictor(X, offset)
        mean = (
            self._named_family().mean(eta) if isinstance(link, str) else elementwise(link, 0, eta)
        )
        return jnp.asarray(mean)

    def __reduce__(self) -> tuple[object, ...]:
        link = self._inverse_link
        return linked, (_public_type(type(self)), link if _can_be_pickled(link) else None, (*self,))  # type: ignore[misc]

    def __copy__(self) -> Self:
        """By default a copy goes through `__reduce__`, which could lose the link."""
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return type(self)(*deepcopy((*self,), memo))  # type: ignore[misc]


def _public_type(kind: type[Predicting]) -> type[Predicting]:
    return kind if kind._inverse_link is None else kind.__bases__[0]


def _can_be_pickled(link: InverseLink | None) -> bool:
    try:
        pickle.dumps(link)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def linked(kind: type[Predicting], link: InverseLink | None, fields: tuple[object, ...]) -> object:
    """A result of that kind with that link. Pickles name this function, so it must stay."""
    kind = _public_type(kind)
    if link is None:
        return kind(*fields)
    subclass = _subclasses.get((kind, link))
    if subclass is None:
        members = {
            "__slots__": (),
            "__module__": kind.__module__,
            "__qualname__": f"{kind.__name__}[{getattr(link, '__name__', link)}]",
            "__doc__": kind.__doc__,
            "_inverse_link": link if isinstance(link, str) else staticmethod(link),
        }
        subclass = _subclasses.setdefault((kind, link), type(kind.__name__, (kind,), members))
    return subclass(*fields)
