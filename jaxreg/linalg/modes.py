"""A decorator that lets jaxreg run when its caller has turned on JAX's strict modes.

A user can make JAX raise an error on implicit broadcasting, on implicit changes of dtype, or on
implicit transfers to a device. jaxreg does all three on purpose. Once shapes have been checked, its
formulas broadcast and multiply by flags as in NumPy, and each call sends its defaults to the
device.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")


def in_standard_modes(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function run with JAX's default promotion rules, and with no transfer guard.

    Every public function that users may call under `jit` needs this decorator. So does every
    `custom_jvp` or `custom_vmap` rule that computes, since JAX may trace a rule after the public
    function has returned.
    """

    @wraps(function)
    def with_default_modes(*args: P.args, **kwargs: P.kwargs) -> T:
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.transfer_guard("allow"),
        ):
            return function(*args, **kwargs)

    return with_default_modes
