"""`vmap` in bounded memory."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.custom_batching import custom_vmap
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.modes import in_standard_modes

A = TypeVar("A")
T = TypeVar("T")


def _for_the_only(function: Callable[[A], T], batch: A) -> T:
    return jax.tree.map(lambda a: a[None], function(jax.tree.map(lambda a: a[0], batch)))


def map_in_chunks(function: Callable[[A], T], batch: A, width: int) -> T:
    """`jax.vmap(function)(batch)`, at most `width` elements at a time.

    `jax.lax.map` would compile the function a second time for the remainder.
    """
    count = len(jax.tree.leaves(batch)[0])
    if (
        width == 1 or count == 1
    ):  # which is quicker to trace, and lets each element skip what it does not need
        return jax.lax.map(function, batch) if count > 1 else _for_the_only(function, batch)
    if count <= width:
        return jax.vmap(function)(batch)
    turns = -(-count // width)
    order = np.arange(turns * -(-count // turns)).clip(max=count - 1).reshape(turns, -1)

    def one_turn(chosen: Array) -> T:
        return jax.vmap(function)(jax.tree.map(lambda a: a[chosen], batch))

    return jax.tree.map(
        lambda a: a.reshape(order.size, *a.shape[2:])[:count], jax.lax.map(one_turn, order)
    )


def in_turns(function: Callable[[A], T], argument: A, width: Callable[[A], int]) -> T:
    """`function(argument)`, for which a caller's `vmap` runs only so many elements at a time.

    `width` says how many, given the argument with a bool in each leaf for whether it is mapped.
    What is not mapped, such as X, is shared by them all. `function` must close over no array.
    """
    guarded = custom_vmap(function)

    @guarded.def_vmap
    @in_standard_modes
    def take_turns(count: int, mapped: list[A], argument: A) -> tuple[T, T]:
        flags, structure = jax.tree.flatten(mapped[0])
        most = min(width(mapped[0]), count)

        def whole_batch(argument: A) -> T:
            leaves = jax.tree.leaves(argument)

            def one(element: dict[int, Array]) -> T:
                return function(
                    jax.tree.unflatten(structure, [element.get(*at) for at in enumerate(leaves)])
                )

            return map_in_chunks(one, {i: leaves[i] for i, flag in enumerate(flags) if flag}, most)

        # A further vmap, outside this one, has that much less room.
        result = in_turns(whole_batch, argument, lambda mapped: max(width(mapped) // most, 1))
        return result, jax.tree.map(lambda _: True, result)

    # JAX cannot run a custom_vmap in reverse mode, so derivatives go around it.
    differentiable = jax.custom_jvp(guarded)
    differentiable.defjvp(in_standard_modes(lambda *pair: jax.jvp(function, *pair)))
    return differentiable(argument)


def closure_in_turns(compute: Callable[[], T], width: int | None) -> T:
    """`in_turns` for a function that closes over its arrays. A width of None sets no limit."""
    if width is None:
        return compute()
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    formula = traced.jaxpr

    def from_arrays(arrays: list[Array]) -> list[Array]:
        return jaxpr_as_fun(ClosedJaxpr(formula, arrays))()

    found = in_turns(from_arrays, list(traced.consts), lambda _: width)
    return jax.tree.unflatten(jax.tree.structure(shapes), found)
