"""Loops and branches that Python runs on NumPy arrays, and that JAX compiles on its own arrays.

Newton's method is written once, for both kinds of array, and these stand in for its `while` and
`if`. A condition is an array of flags, usually with one flag for each problem in a batch.

    repeat         loops while any flag is set
    choose         picks between two values that are already computed, flag by flag
    choose_lazily  does the same, but on NumPy arrays skips computing a value that no flag needs
    when           computes a value only if a flag is set, in compiled code too
    scan           loops over the rows of an input, for JAX alone

Unlike the functions of `jax.lax`, these accept a state that starts from constants inside
`shard_map`. `meshes.py` explains why that needs care.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.meshes import varying, varying_axes

A = TypeVar("A")
T = TypeVar("T")
U = TypeVar("U")


def repeat(going: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """Apply `body` to the state while any flag of `going(state)` is set, and return the state."""
    if namespace(going(state)) is jnp:
        axes = _carried_axes(state, lambda: body(state))
        return jax.lax.while_loop(
            lambda state: going(state).any(),
            lambda state: varying(body(state), axes),
            varying(state, axes),
        )

    while going(state).any():
        state = body(state)
    return state


def choose(condition: Array, new: T, old: T) -> T:
    """Return `where(condition, new, old)` for each array of two pytrees of the same structure.

    The condition lines up with the leading axes of each array, unlike in NumPy's broadcasting.
    """
    xp = namespace(condition)
    if xp is not jnp and condition.all():
        return new

    def choose_leaf(new_leaf: Array, old_leaf: Array) -> Array:
        trailing_axes = (None,) * (new_leaf.ndim - condition.ndim)
        return xp.where(condition[(..., *trailing_axes)], new_leaf, old_leaf)

    return jax.tree.map(choose_leaf, new, old)


def choose_lazily(condition: Array, compute: Callable[[], T], old: T) -> T:
    """Return `choose(condition, compute(), old)`. On NumPy arrays, compute only if necessary.

    Compiled code always computes. Use this for work that is too cheap to compile a branch for.
    """
    if namespace(condition) is not jnp and not condition.any():
        return old
    return choose(condition, compute(), old)


def when(needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    """Return `compute()` if any flag of `needed` is set, and `otherwise` if none is.

    The work is skipped under `vmap` too, provided that no element of the batch needs it. A plain
    `jax.lax.cond` would run both branches there. A loop of at most one iteration is no substitute,
    because XLA moves the work out of it.
    """
    if namespace(needed) is not jnp:
        return compute() if needed.any() else otherwise

    flag = jnp.any(needed)
    axes = _carried_axes((flag, otherwise), compute)
    otherwise = varying(otherwise, axes)

    def compute_where_needed() -> T:
        return choose(_flag_inside_branch(flag), compute(), otherwise)

    return jax.lax.cond(_any_under_vmap(flag), compute_where_needed, lambda: otherwise)


@custom_vmap
def _any_under_vmap(flag: Array) -> Array:
    """Return the flag. Under `vmap`, return one unmapped flag that is set if any element's is."""
    return flag


@_any_under_vmap.def_vmap
def _any_under_vmap_rule(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_under_vmap(flags.any()), False


@custom_vmap
def _flag_inside_branch(flag: Array) -> Array:
    """Return the flag, as it is known inside the branch that it selects.

    That is the constant True, which lets XLA drop a `where` on it. Under `vmap` the branch also
    runs for elements whose flag is not set, so there it is each element's own flag.
    """
    return jnp.array(True)


@_flag_inside_branch.def_vmap
def _flag_inside_branch_rule(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return flags, mapped[0]


def scan(step: Callable[[T, A], tuple[T, U]], state: T, inputs: A) -> tuple[T, U]:
    """Return `jax.lax.scan(step, state, inputs)`: the last state, and the stacked outputs."""
    axes = _carried_axes(state, lambda: step(state, jax.tree.map(_example_row, inputs)))

    def step_keeping_types(state: T, row: A) -> tuple[T, U]:
        state, output = step(state, row)
        return varying(state, axes), output

    return jax.lax.scan(step_keeping_types, varying(state, axes), inputs)


def _example_row(rows: Array) -> Array:
    """Return an array with the type of one row. Unlike `rows[0]`, it works if there are no rows."""
    return jnp.asarray(rows).max(0, initial=0)


def zeros_like_result(compute: Callable[[], T]) -> T:
    """Return zeros with the structure, shapes and types of `compute()`, without computing it.

    A compiled loop needs these as the start of a sum, or as a placeholder in its first state.
    """

    def zeros(like: jax.ShapeDtypeStruct) -> Array:
        return varying(jnp.zeros(like.shape, like.dtype), varying_axes(like))

    return jax.tree.map(zeros, jax.eval_shape(compute))


def _carried_axes(state: object, compute_next: Callable[[], object]) -> frozenset[Hashable]:
    """Return the mesh axes along which the state, or the value that replaces it, may vary.

    A loop's state must keep one type, and so must the two results of a branch. Casting both to vary
    along these axes achieves that. Outside `shard_map` there are none.
    """
    state_axes = varying_axes(state)
    manual_axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    if state_axes == manual_axes:
        # No axis is left to add, which saves tracing the body an extra time.
        return state_axes
    return state_axes | varying_axes(jax.eval_shape(compute_next))
