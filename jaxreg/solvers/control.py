"""Control flow that runs in Python on concrete values and is compiled on traced ones.

One solver therefore serves both `jit` and the host, where it can read streams, report progress
and compile only the steps that it turns out to need.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.objective.numerics import Array, is_traced

T = TypeVar("T")

# Told how many fits have just finished; 0 means that work goes on.
listener: ContextVar[Callable[[int], None]] = ContextVar("listener", default=lambda fits: None)


def loop(going: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    while not is_traced(go := going(state)):
        if not go:
            return state
        state = body(state)
        listener.get()(0)
    return jax.lax.while_loop(going, body, state)


def when(needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    if not is_traced(needed):
        return compute() if needed else otherwise
    # Under vmap a `cond` would always run both branches; a loop is skipped if no lane needs it.
    return jax.lax.while_loop(
        lambda s: s[0], lambda _: (jnp.array(False), compute()), (needed, otherwise)
    )[1]


def scan(body: Callable[[T, Any], tuple[T, Any]], carry: T, items: Any) -> tuple[T, Any]:
    if is_traced(items):
        return jax.lax.scan(body, carry, items)
    leaves, structure = jax.tree.flatten(items)
    results = []
    for item in zip(*leaves, strict=True):
        carry, result = body(carry, jax.tree.unflatten(structure, item))
        results.append(result)
    return carry, jax.tree.map(lambda *parts: np.stack(parts), *results)


def arrays(*values: Any) -> tuple[Any, ...]:
    """(jnp, values) while tracing; else (np, host values), since NumPy compiles nothing."""
    if is_traced(values):
        return jnp, *values
    return np, *jax.tree.map(np.asarray, values)
