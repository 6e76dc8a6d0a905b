"""The two kinds of array. A formula that asks its arguments for their namespace runs on both."""

from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray

# The most coefficients for which a square matrix is ever built (128 MB in float64).
SQUARE_LIMIT = 4096


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any argument is a JAX array or tracer, and else NumPy."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def epsilon(a: Array) -> float:
    return float(np.finfo(a.dtype).eps)


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
