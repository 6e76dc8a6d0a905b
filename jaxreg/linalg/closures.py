"""Wrappers that let a user's JAX function be an argument of a compiled program.

A custom loss or penalty is a Python function, and `jit` takes only pytrees of arrays. There are two
cases.

* The function closes over nothing that is traced. `ClosedFunction` passes it as a static argument.
* It closes over a traced value, as when a user differentiates a fit with respect to a parameter of
  their loss. `closure_converted` then converts it to an `OpenFunction`, a pytree that has those
  values as leaves. This is known as closure conversion.

The custom families and penalties in `objective/` are the callers. `meshes.py` explains the kinds of
mesh axis that appear here.
"""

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
    """A function that closes over nothing traced. Equal wrappers share compiled programs."""

    function: Callable[..., Array]

    def functions(self) -> tuple[Hashable, ...]:
        return (self.function,)

    def __call__(self, *args: Array) -> Array:
        return self.function(*args)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class OpenFunction(UserCode):
    """A traced function whose closed-over values are leaves, so `grad` and `vmap` act on them."""

    values: list[Array]  # what the function closed over
    example_args: list[Array]  # what it was traced with. The jaxpr accepts only these types.
    jaxpr: Jaxpr = field(metadata={"static": True})
    explicit_axes: Axes = field(metadata={"static": True})  # of the mesh that it was traced on

    def functions(self) -> tuple[Hashable, ...]:
        return (self.jaxpr,)

    def _evaluate(self, values: list[Array], args: tuple[Array, ...]) -> Array:
        outputs = jaxpr_as_fun(ClosedJaxpr(self.jaxpr, values))(*args)
        return outputs[0]

    def __call__(self, *args: Array) -> Array:
        args = varying_like(args, self.example_args)

        # A `kernel` turns Explicit axes to Auto, but the jaxpr needs the axes it was traced with.
        auto_axes = jax.sharding.get_abstract_mesh().auto_axes
        axes_to_restore = tuple(axis for axis in self.explicit_axes if axis in auto_axes)
        if not axes_to_restore:
            return self._evaluate(self.values, args)
        evaluate = jax.sharding.explicit_axes(
            self._evaluate, axes=axes_to_restore, in_sharding=jax.P()
        )
        return evaluate(self.values, args)


def closure_converted(
    function: Callable[..., Array], *shapes: jax.ShapeDtypeStruct
) -> OpenFunction | None:
    """Return the function as an `OpenFunction`, or None if it closes over nothing traced.

    `shapes` gives the shape and dtype of each of the function's arguments.
    """
    example_args: list[Array] = [np.zeros(like.shape, like.dtype) for like in shapes]
    # Inside `shard_map`, the real arguments may vary along any axis.
    manual_axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    example_args = varying(example_args, manual_axes)

    # JAX caches a trace by the identity of the function. Without a new lambda each time, it would
    # return the values that the function closed over when it was last traced.
    traced = jax.make_jaxpr(lambda *args: function(*args))(*example_args)
    if not is_traced(traced.consts):
        return None
    return OpenFunction(
        values=list(traced.consts),
        example_args=example_args,
        jaxpr=traced.jaxpr,
        explicit_axes=mesh_of(traced.consts).explicit_axes,
    )
