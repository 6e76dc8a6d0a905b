"""Users' JAX functions that close over traced values."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jaxreg.linalg.arrays import Array, is_traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class OpenFunction:
    """A function whose closed-over values are leaves, so that transformations reach them."""

    values: list[Array]
    formula: Jaxpr = field(metadata={"static": True})

    def __call__(self, *args: Array) -> Array:
        return jaxpr_as_fun(ClosedJaxpr(self.formula, self.values))(*args)[0]


def opened(function: Callable[..., Array], *shapes: jax.ShapeDtypeStruct) -> OpenFunction | None:
    """None if it closes over nothing that is traced."""
    # A new function each time, or JAX would return the values that it found last time.
    traced = jax.make_jaxpr(lambda *args: function(*args))(*shapes)
    if not is_traced(traced.consts):
        return None
    return OpenFunction(values=list(traced.consts), formula=traced.jaxpr)
