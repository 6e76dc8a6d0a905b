"""Loops and branches, run by Python on NumPy arrays and compiled on JAX's."""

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


def choose(condition: Array, new: T, old: T) -> T:
    """`where` on each array of two records. The condition lies along their leading axes."""
    xp = namespace(condition)
    if xp is not jnp and condition.all():
        return new

    def pick(a: Array, b: Array) -> Array:
        return xp.where(condition[(..., *[None] * (a.ndim - condition.ndim))], a, b)

    return jax.tree.map(pick, new, old)


def _carried_axes(state: object, compute: Callable[[], object]) -> frozenset[Hashable]:
    """Inside `shard_map`, the axes along which the state or what replaces it may vary.

    A loop or a branch must keep its types, though it may start from constants.
    """
    known = varying_axes(state)
    if known == frozenset(jax.sharding.get_abstract_mesh().manual_axes):
        return known
    return known | varying_axes(jax.eval_shape(compute))


def scan(step: Callable[[T, A], tuple[T, U]], state: T, inputs: A) -> tuple[T, U]:
    """`jax.lax.scan`, whose state may start from constants inside `shard_map` too."""
    axes = _carried_axes(state, lambda: step(state, jax.tree.map(_like_first, inputs)))

    def typed_step(state: T, one: A) -> tuple[T, U]:
        state, output = step(state, one)
        return varying(state, axes), output

    return jax.lax.scan(typed_step, varying(state, axes), inputs)


def _like_first(rows: Array) -> Array:
    """An array of the type of one row, even if there are none."""
    return jnp.asarray(rows).max(0, initial=0)


def repeat(going: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """Apply `body` for as long as any flag of `going(state)` is set."""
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


@custom_vmap
def _anywhere(flag: Array) -> Array:
    """The flag, or under `vmap` one flag for the whole batch."""
    return flag


@_anywhere.def_vmap
def _anywhere_in_batch(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return _anywhere(flags.any()), False


@custom_vmap
def _once_taken(flag: Array) -> Array:
    """The flag inside its own branch. That is a constant, unless `vmap` has brought others in."""
    return jnp.array(True)


@_once_taken.def_vmap
def _once_taken_in_batch(size: int, mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return flags, mapped[0]


def when(needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if any flag is set.

    Under `vmap` a plain `cond` runs both branches, and XLA lifts the work out of a one-turn loop.
    """
    if namespace(needed) is not jnp:
        return compute() if needed.any() else otherwise
    flag = jnp.any(needed)
    otherwise = varying(otherwise, _carried_axes((flag, otherwise), compute))
    return jax.lax.cond(
        _anywhere(flag), lambda: choose(_once_taken(flag), compute(), otherwise), lambda: otherwise
    )


def chosen_lazily(condition: Array, compute: Callable[[], T], old: T) -> T:
    """`choose`, for work that Python may skip but that is too cheap to compile a branch for."""
    if namespace(condition) is not jnp and not condition.any():
        return old
    return choose(condition, compute(), old)


def zeros_like_result(compute: Callable[[], T]) -> T:
    """What a compiled loop carries until it first computes the real thing."""

    def zeros(like: jax.ShapeDtypeStruct) -> Array:
        return varying(jnp.zeros(like.shape, like.dtype), varying_axes(like))

    return jax.tree.map(zeros, jax.eval_shape(compute))
