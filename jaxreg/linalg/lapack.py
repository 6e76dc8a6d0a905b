"""JAX's factorizations and solves, wrapped so that they cannot deadlock under `vmap`.

Traced code must factor and solve through these alone, either directly or through `dense.py`.

jaxlib 0.10 splits a batched LAPACK call over the CPU's thread pool, and waits for the parts on a
thread of that same pool. If as many such calls run at once as there are threads, they all wait for
ever. So on a CPU, a batch runs here as a loop of single calls. An accelerator keeps its batched
call.

JAX cannot run these wrappers in reverse mode. Differentiate a solve with
`jax.lax.custom_linear_solve`.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax.custom_batching import custom_vmap

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.modes import in_standard_modes

T = TypeVar("T")


def safe_under_vmap(routine: Callable[..., T]) -> Callable[..., T]:
    """Wrap `routine(matrix, *right_sides)`, so that a CPU gets one matrix at a time.

    That holds under any number of nested `vmap` calls.
    """
    # The lambda hides the routine's default arguments, which `custom_vmap` would trace.
    safe_routine = custom_vmap(lambda *arrays: routine(*arrays))

    @safe_routine.def_vmap
    @in_standard_modes
    def vmap_rule(size: int, mapped: list[bool], *arrays: Array) -> tuple[T, T]:
        """Return the results for the whole batch, and flags that say that all are mapped."""
        in_axes = [0 if is_mapped else None for is_mapped in mapped]
        batched = jax.vmap(routine, in_axes)

        def looped(*arrays: Array) -> T:
            def for_element(i: Array) -> T:
                pairs = zip(arrays, mapped, strict=True)
                element = [array[i] if is_mapped else array for array, is_mapped in pairs]
                return safe_routine(*element)

            return jax.lax.map(for_element, jnp.arange(size))

        matrix_is_mapped = mapped[0]
        if matrix_is_mapped:
            result = jax.lax.platform_dependent(*arrays, cpu=looped, default=batched)
        else:
            # One matrix with many right sides is a single call, unless an outer `vmap` maps it.
            result = safe_under_vmap(batched)(*arrays)
        return result, jax.tree.map(lambda _: True, result)

    return safe_routine


# These two read only the lower triangle of their matrix.
cholesky = safe_under_vmap(partial(jnp.linalg.cholesky, symmetrize_input=False))
eigh = safe_under_vmap(partial(jnp.linalg.eigh, symmetrize_input=False))

qr = safe_under_vmap(jnp.linalg.qr)
solve = safe_under_vmap(jnp.linalg.solve)

# Given a lower triangular L and a right side b, these solve L x = b and L' x = b.
solve_forward = safe_under_vmap(partial(jax.scipy.linalg.solve_triangular, lower=True))
solve_backward = safe_under_vmap(partial(jax.scipy.linalg.solve_triangular, lower=True, trans=1))
