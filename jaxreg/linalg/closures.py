"""Users' JAX functions as arguments of a program, with any traced values that they close over."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jaxreg.linalg.arrays import Array, is_traced
from jaxreg.linalg.meshes import Axes, mesh_of, varying, varying_like
from jaxreg.linalg.programs import UserCode


@jax.tree_util.register_static
@dataclass(frozen=True)
class ClosedFunction(UserCode):
    """A function that closes over nothing traced. Equal ones share their programs."""

    function: Callable[..., Array]

    def functions(self) -> tuple[Hashable, ...]:
        return (self.function,)

    def __call__(self, *args: Array) -> Array:
        return self.function(*args)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class OpenFunction(UserCode):
    """A function whose closed-over values are leaves, so that transformations reach them."""

    values: list[Array]
    examples: list[Array]  # of its arguments. The formula takes no other types.
    formula: Jaxpr = field(metadata={"static": True})
    explicit_axes: Axes = field(metadata={"static": True})  # of the mesh that it was traced on

    def functions(self) -> tuple[Hashable, ...]:
        return (self.formula,)

    def _evaluate(self, values: list[Array], args: tuple[Array, ...]) -> Array:
        return jaxpr_as_fun(ClosedJaxpr(self.formula, values))(*args)[0]

    def __call__(self, *args: Array) -> Array:
        args = varying_like(args, self.examples)
        auto_axes = jax.sharding.get_abstract_mesh().auto_axes
        turned = tuple(axis for axis in self.explicit_axes if axis in auto_axes)
        if not turned:
            return self._evaluate(self.values, args)
        as_traced = jax.sharding.explicit_axes(self._evaluate, axes=turned, in_sharding=jax.P())
        return as_traced(self.values, args)


def opened(function: Callable[..., Array], *shapes: jax.ShapeDtypeStruct) -> OpenFunction | None:
    """None if it closes over nothing that is traced."""
    # Inside `shard_map`, its arguments may vary along any axis.
    manual_axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    examples: list[Array] = [np.zeros(like.shape, like.dtype) for like in shapes]
    examples = varying(examples, manual_axes)
    # A new function each time, or JAX would return the values that it found last time.
    traced = jax.make_jaxpr(lambda *args: function(*args))(*examples)
    if not is_traced(traced.consts):
        return None
    return OpenFunction(
        values=list(traced.consts),
        examples=examples,
        formula=traced.jaxpr,
        explicit_axes=mesh_of(traced.consts).explicit_axes,
    )
