"""jaxreg's own code under a caller's strict modes."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")


def in_standard_modes(function: Callable[P, T]) -> Callable[P, T]:
    """With JAX's standard promotion and no transfer guard, whatever the caller has set.

    The formulas broadcast and multiply by flags as NumPy does, once shapes have been checked, and
    each call sends its defaults to the device. Every pure function needs this decorator. So does
    every `custom_jvp` or `custom_vmap` rule that computes, since JAX may trace it after the
    function has returned.
    """

    @wraps(function)
    def relaxed(*args: P.args, **kwargs: P.kwargs) -> T:
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.transfer_guard("allow"),
        ):
            return function(*args, **kwargs)

    return relaxed
