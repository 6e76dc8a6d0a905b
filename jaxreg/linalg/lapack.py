"""JAX's factorizations and solves, made safe under `vmap`. Traced code calls no others.

jaxlib 0.10 splits a batched LAPACK call over the CPU's thread pool, and waits for the parts on a
thread of that same pool. As many such calls at once as there are threads wait for ever. So on a CPU
a batch is a loop of single calls. An accelerator keeps its batched call.

JAX cannot run these in reverse mode. Differentiate a solve by `jax.lax.custom_linear_solve`.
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
    """`routine(matrix, *right_sides)`, which any nest of `vmap` runs one CPU matrix at a time."""
    guarded = custom_vmap(lambda *arrays: routine(*arrays))  # it would trace default arguments

    @guarded.def_vmap
    @in_standard_modes
    def for_batch(size: int, mapped: list[bool], *arrays: Array) -> tuple[T, T]:
        together = jax.vmap(routine, [0 if flag else None for flag in mapped])

        def in_a_loop(*arrays: Array) -> T:
            def one(i: Array) -> T:
                pairs = zip(arrays, mapped, strict=True)
                return guarded(*(array[i] if flag else array for array, flag in pairs))

            return jax.lax.map(one, jnp.arange(size))

        if mapped[0]:
            result = jax.lax.platform_dependent(*arrays, cpu=in_a_loop, default=together)
        else:  # one matrix with many right sides is still a single call
            result = safe_under_vmap(together)(*arrays)
        return result, jax.tree.map(lambda _: True, result)

    return guarded


cholesky = safe_under_vmap(partial(jnp.linalg.cholesky, symmetrize_input=False))
eigh = safe_under_vmap(partial(jnp.linalg.eigh, symmetrize_input=False))
qr = safe_under_vmap(jnp.linalg.qr)
solve = safe_under_vmap(jnp.linalg.solve)
# With a lower triangular matrix, and with its transpose.
solve_forward = safe_under_vmap(partial(jax.scipy.linalg.solve_triangular, lower=True))
solve_backward = safe_under_vmap(partial(jax.scipy.linalg.solve_triangular, lower=True, trans=1))
