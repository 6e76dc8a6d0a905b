"""A family from the user's own loss, with derivatives by autodiff."""

from collections.abc import Callable, Hashable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.closures import ClosedFunction, OpenFunction, opened
from jaxreg.linalg.programs import UserCode, kernel, on_the_host
from jaxreg.objective.families.base import BaseFamily, InverseLink
from jaxreg.parameters import documented

# NumPy arrays go through JAX in pieces of one size, so that one program serves every shape.
_PIECE = 8192


def _derivative(function: Callable[..., Array], order: int, *arrays: Array) -> Array:
    for _ in range(order):
        function = jax.grad(function)
    return jnp.vectorize(function)(*arrays).astype(jnp.result_type(float, *arrays))


_compiled_derivative = kernel("order")(_derivative)


def elementwise(function: Callable[..., Array], order: int, *arrays: Array) -> Array:
    """The function's derivative of the given order in its first argument, at each element."""
    if namespace(*arrays) is jnp:
        return _derivative(function, order, *arrays)
    wide = np.broadcast_arrays(*arrays)
    size = wide[0].size
    pieces = (np.resize(a, (-(-size // _PIECE), _PIECE)) for a in wide)
    closed = ClosedFunction(function)
    with on_the_host(), jax.enable_x64(True), jax.ensure_compile_time_eval():
        values = [_compiled_derivative(closed, order, *at) for at in zip(*pieces, strict=True)]
        return np.array(values).ravel()[:size].reshape(wide[0].shape)


@documented(
    loss="One row's loss, `loss(eta, y)`.", mean="The prediction, `mean(eta)`. None is eta itself."
)
class Family(BaseFamily, UserCode):
    """Your own family: `loss(eta, y)` is one row's loss, convex in eta and written in JAX.

    `mean(eta)` turns the linear predictor into a prediction; the default is eta itself. The loss
    may close over traced values.

    >>> log_cosh = Family(lambda eta, y: jnp.logaddexp(eta - y, y - eta))
    """

    needs_damping = True

    def __init__(
        self, loss: Callable[[Array, Array], Array], mean: Callable[[Array], Array] | None = None
    ) -> None:
        if not callable(loss) or not (mean is None or callable(mean)):
            raise TypeError("Family takes functions: Family(loss, mean=...), with loss(eta, y).")
        self._loss, self._mean = loss, mean
        self.claim_programs()

    def functions(self) -> tuple[Hashable, ...]:
        if isinstance(self._loss, OpenFunction):
            return self._loss.functions()
        return (self._loss,) if self._mean is None else (self._loss, self._mean)

    def traceable(self) -> tuple[str, ...]:
        return ("_loss",) if isinstance(self._loss, OpenFunction) else ()

    def as_argument(self, dtype: DTypeLike) -> Self:
        scalar = jax.ShapeDtypeStruct((), dtype)
        loss = opened(self._loss, scalar, scalar)
        return self if loss is None else type(self)(loss)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self._loss, self._mean))

    def __repr__(self) -> str:
        return f"Family({getattr(self._loss, '__name__', 'loss')})"

    @property
    def name(self) -> str:
        return "custom"

    def to_record(self) -> dict[str, object]:
        """A model file holds no code, so `load` must be given this family again."""
        return {}

    def loss(self, eta: Array, y: Array) -> Array:
        return elementwise(self._loss, 0, eta, y).astype(eta.dtype)

    def gradient(self, eta: Array, y: Array) -> Array:
        return elementwise(self._loss, 1, eta, y).astype(eta.dtype)

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        return elementwise(self._loss, 2, eta, y).astype(eta.dtype)

    def reach(self, eta: Array, y: Array, y_spread: Array | float) -> Array | float:
        return y_spread

    @property
    def inverse_link(self) -> InverseLink:
        return "gaussian" if self._mean is None else self._mean

    def mean(self, eta: Array) -> Array:
        return eta if self._mean is None else elementwise(self._mean, 0, eta)

    def link(self, mean: Array) -> Array:
        return namespace(mean).zeros_like(mean)

    def unit(self, sd: Array) -> Array:
        xp = namespace(sd)
        return xp.where(sd > 0, xp.minimum(sd, 1), 1)
