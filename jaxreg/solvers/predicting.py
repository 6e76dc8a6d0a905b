"""The methods that let a `Solution` or a `Descent` predict.

To predict, a result needs the inverse link of the family that was fitted. The link cannot be a
field, since every field must be an array. Nor can it be an attribute of the instance, since JAX and
other libraries rebuild a named tuple from its type and its fields alone.

So the link is stored in the type. `linked` makes a subclass for each link, such as
`Solution[binomial]`, and the link then survives `jit`, `vmap` and `jax.tree.map`. A link is either
the name of a built-in family or the user's own mean function.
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
from jaxreg.objective.arguments import as_array, check_offset_has_effect
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.families.base import InverseLink
from jaxreg.objective.families.custom import elementwise
from jaxreg.parameters import documented

# The subclass for each (result type, link). The references are weak, so that a subclass lives only
# as long as its results do, and a `Family` that the user has discarded is not kept alive.
_subclasses: WeakValueDictionary[tuple[type, InverseLink], type] = WeakValueDictionary()


class Predicting:
    """A mixin for a named tuple that has the fields `theta` and `status`.

    `sweep` and `vmap` add leading axes to both. The status of a single fit is a scalar, so its
    number of dimensions says how many axes of theta come before that of the coefficients.
    """

    __slots__ = ()
    _inverse_link: ClassVar[InverseLink | None] = None

    if TYPE_CHECKING:

        @property
        def theta(self) -> jax.Array: ...

        @property
        def status(self) -> jax.Array: ...

    @property
    @in_standard_modes
    def intercept(self) -> jax.Array:
        """The intercept, theta_0, of each fit."""
        return self._part_of_theta(0)

    @property
    @in_standard_modes
    def coef(self) -> jax.Array:
        """The coefficients of the columns of X, which are theta without its intercept."""
        return self._part_of_theta(slice(1, None))

    @documented(X="One row of n features, or many rows along any leading axes.")
    @in_standard_modes
    def linear_predictor(self, X: ArrayLike, offset: ArrayLike | None = None) -> jax.Array:
        """Return eta = intercept + X @ coef + offset, before the inverse link is applied.

        The result's axes are those of the lams after `sweep`, then the leading axes of X, and then
        any axis of targets or classes.
        """
        check_aligned(X=X, offset=offset)
        family = self._built_in_family()
        X = as_array("X", X)
        offset = None if offset is None else as_array("offset", offset)
        check_offset_has_effect(family, offset, row_axes=X.ndim - 1)

        eta_from_theta: Callable[[jax.Array], jax.Array]
        eta_from_theta = partial(cost.linear_predictor, X=X, family=family, offset=offset)
        for _ in range(jnp.ndim(self.status)):
            eta_from_theta = jax.vmap(eta_from_theta)
        return eta_from_theta(as_array("theta", self.theta))

    @documented(X="One row of n features, or many rows along any leading axes.")
    @in_standard_modes
    def predict(self, X: ArrayLike, offset: ArrayLike | None = None) -> jax.Array:
        """Return the predicted mean of y for each row, under the family that was fitted.

        For a classifier that is a probability. The axes are those of `linear_predictor`.
        """
        link = self._inverse_link
        if link is None:
            raise ValueError(
                "This result does not know its family. It was made by hand, or pickled by an "
                "earlier release, or its mean function could not be pickled. Call "
                "jaxreg.predict(result.theta, X, family=...)."
            )

        eta = self.linear_predictor(X, offset)
        if isinstance(link, str):
            return jnp.asarray(self._built_in_family().mean(eta))
        # The derivative of order 0 is the function itself.
        return jnp.asarray(elementwise(link, 0, eta))

    def _with_link_of(self, family: BaseFamily) -> Self:
        """Return the same result, with the family's inverse link attached."""
        return cast(Self, linked(type(self), family.inverse_link, self._field_values()))

    def _field_values(self) -> tuple[object, ...]:
        return tuple(cast(tuple[object, ...], self))

    def _part_of_theta(self, part: int | slice) -> jax.Array:
        """Index theta along its axis of coefficients."""
        leading_axes = (slice(None),) * jnp.ndim(self.status)
        return self.theta[(*leading_axes, part)]

    def _built_in_family(self) -> BaseFamily:
        """Return the family that the link names, or else the gaussian, which serves to find eta."""
        link = self._inverse_link
        name = link if isinstance(link, str) else "gaussian"
        return as_family(name, self.theta.shape[-1])

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as a call to `linked`, since the subclass cannot be imported by its name."""
        link = self._inverse_link
        if not _can_be_pickled(link):
            link = None
        return linked, (_public_type(type(self)), link, self._field_values())

    # By default a copy goes through `__reduce__`, which would drop a link that cannot be pickled.

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return type(self)(*deepcopy(self._field_values(), memo))


def linked(kind: type[Predicting], link: InverseLink | None, fields: tuple[object, ...]) -> object:
    """Return a result of the type `kind` that holds these fields and predicts through this link.

    Pickles name this function, so it must keep its name, its module and its arguments.
    """
    kind = _public_type(kind)
    if link is None:
        return kind(*fields)

    subclass = _subclasses.get((kind, link))
    if subclass is None:
        subclass = _subclasses.setdefault((kind, link), _new_subclass(kind, link))
    return subclass(*fields)


def _new_subclass(kind: type[Predicting], link: InverseLink) -> type:
    """Return a subclass that looks like `kind` to the user, and holds the link."""
    link_name = getattr(link, "__name__", link)
    members = {
        "__slots__": (),
        "__module__": kind.__module__,
        "__qualname__": f"{kind.__name__}[{link_name}]",
        "__doc__": kind.__doc__,
        # A bare function would become a method, and be passed the result as its first argument.
        "_inverse_link": link if isinstance(link, str) else staticmethod(link),
    }
    return type(kind.__name__, (kind,), members)


def _public_type(kind: type[Predicting]) -> type[Predicting]:
    """Return `Solution` or `Descent`, given that class or a subclass that `linked` has made."""
    return kind if kind._inverse_link is None else kind.__bases__[0]


def _can_be_pickled(link: InverseLink | None) -> bool:
    try:
        pickle.dumps(link)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True
