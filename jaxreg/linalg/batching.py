"""`vmap` in bounded memory.

`jax.vmap` holds the temporaries of every element of a batch at once. For fits, whose temporaries
grow with the rows of X, that soon fills the device. These functions run a batch in chunks instead.

* `map_in_chunks` is for a batch that jaxreg makes itself, such as the folds of a cross-validation.
* `chunked_under_vmap` and `closure_chunked_under_vmap` are for a batch that a user may make, by
  applying `vmap` to one of jaxreg's functions. Outside a `vmap` they are plain calls.

Callers usually choose the size of a chunk, its `width`, with `programs.room_for`.
"""

import math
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


def map_in_chunks(function: Callable[[A], T], batch: A, width: int) -> T:
    """Return `jax.vmap(function)(batch)`, computed at most `width` elements at a time."""
    count = len(jax.tree.leaves(batch)[0])

    # Doing without `vmap` is quicker to trace, and lets each element skip the branches and the
    # iterations that it does not need.
    if width == 1 and count > 1:
        return jax.lax.map(function, batch)
    if width == 1 or count == 1:
        return _map_single_element(function, batch)

    if count <= width:
        return jax.vmap(function)(batch)
    return _map_equal_chunks(function, batch, count, width)


def _map_single_element(function: Callable[[A], T], batch: A) -> T:
    """Apply the function to a batch of one element, and return a batch of one result."""
    element = jax.tree.map(lambda leaf: leaf[0], batch)
    return jax.tree.map(lambda leaf: leaf[None], function(element))


def _map_equal_chunks(function: Callable[[A], T], batch: A, count: int, width: int) -> T:
    """Loop over chunks of one size, filling up the end with repeats of the last element.

    `jax.lax.map` with a batch size would compile the function a second time, for the remainder.
    """
    n_chunks = math.ceil(count / width)
    chunk_size = math.ceil(count / n_chunks)
    padded_count = n_chunks * chunk_size
    indices = np.arange(padded_count).clip(max=count - 1)

    def map_chunk(chunk_indices: Array) -> T:
        chunk = jax.tree.map(lambda leaf: leaf[chunk_indices], batch)
        return jax.vmap(function)(chunk)

    def join_chunks(leaf: Array) -> Array:
        return leaf.reshape(padded_count, *leaf.shape[2:])[:count]

    results = jax.lax.map(map_chunk, indices.reshape(n_chunks, chunk_size))
    return jax.tree.map(join_chunks, results)


def chunked_under_vmap(function: Callable[[A], T], argument: A, width: Callable[[A], int]) -> T:
    """Return `function(argument)`, in such a way that a caller's `vmap` runs it in chunks.

    Args:
        function: It must close over no array. Otherwise use `closure_chunked_under_vmap`.
        argument: A pytree. The leaves that are not mapped, such as X, are shared by all chunks.
        width: Returns how many elements may run at once. It is given a pytree like `argument`,
            whose leaves are bools that say whether the `vmap` maps that leaf.
    """
    chunked = custom_vmap(function)

    @chunked.def_vmap
    @in_standard_modes
    def vmap_rule(count: int, mapped: list[A], argument: A) -> tuple[T, T]:
        """Return the results for the whole batch, and flags that say that all are mapped."""
        [is_mapped] = mapped
        chunk_size = min(width(is_mapped), count)

        def whole_batch(argument: A) -> T:
            return _map_some_leaves(function, argument, is_mapped, chunk_size)

        def outer_width(outer_is_mapped: A) -> int:
            # Each element of a further `vmap`, outside this one, holds a whole chunk.
            return max(width(outer_is_mapped) // chunk_size, 1)

        result = chunked_under_vmap(whole_batch, argument, outer_width)
        return result, jax.tree.map(lambda _: True, result)

    # JAX cannot run a `custom_vmap` in reverse mode, so derivatives use the plain function.
    differentiable = jax.custom_jvp(chunked)

    @differentiable.defjvp
    @in_standard_modes
    def jvp_rule(primals: tuple[A], tangents: tuple[A]) -> tuple[T, T]:
        return jax.jvp(function, primals, tangents)

    return differentiable(argument)


def _map_some_leaves(function: Callable[[A], T], argument: A, is_mapped: A, width: int) -> T:
    """Apply `map_in_chunks` over the leaves that `is_mapped` flags, and share the other leaves."""
    flags, structure = jax.tree.flatten(is_mapped)
    leaves = jax.tree.leaves(argument)
    batch = {position: leaves[position] for position, flag in enumerate(flags) if flag}

    def apply_to(element: dict[int, Array]) -> T:
        merged = [element.get(position, shared) for position, shared in enumerate(leaves)]
        return function(jax.tree.unflatten(structure, merged))

    return map_in_chunks(apply_to, batch, width)


def closure_chunked_under_vmap(compute: Callable[[], T], width: int | None) -> T:
    """Return `compute()`, in such a way that a caller's `vmap` runs `width` elements at a time.

    This is `chunked_under_vmap` for a function that closes over its arrays. A width of None sets no
    limit.
    """
    if width is None:
        return compute()

    # Tracing finds the arrays that the function closes over, so that they can become arguments.
    traced, result_shapes = jax.make_jaxpr(compute, return_shape=True)()
    jaxpr = traced.jaxpr

    def compute_from(arrays: list[Array]) -> list[Array]:
        return jaxpr_as_fun(ClosedJaxpr(jaxpr, arrays))()

    result_leaves = chunked_under_vmap(compute_from, list(traced.consts), lambda _: width)
    return jax.tree.unflatten(jax.tree.structure(result_shapes), result_leaves)
