"""`Family`: the user's own loss, with its gradient and curvature by autodiff.

    loss      = f(eta, y), a JAX function of two scalars
    gradient  = grad(f)(eta, y)
    curvature = grad(grad(f))(eta, y)

The fit calls pass NumPy arrays, so `elementwise` sends those through JAX and back.
`linalg/closures.py` explains how a loss that closes over traced values enters a compiled program.
"""

from collections.abc import Callable, Hashable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.closures import ClosedFunction, OpenFunction, closure_converted
from jaxreg.linalg.programs import UserCode, kernel, on_the_host
from jaxreg.objective.families.base import BaseFamily, InverseLink
from jaxreg.parameters import documented

# NumPy arrays go through JAX in chunks of one size, so that one program serves every shape. The
# size is a tuning choice between the overhead of each call and the work wasted on padding.
_CHUNK_SIZE = 8192


def _derivative(function: Callable[..., Array], order: int, *arrays: Array) -> Array:
    for _ in range(order):
        function = jax.grad(function)
    values = jnp.vectorize(function)(*arrays)
    return values.astype(jnp.result_type(float, *arrays))


_compiled_derivative = kernel("order")(_derivative)


def elementwise(function: Callable[..., Array], order: int, *arrays: Array) -> Array:
    """Return a scalar function's derivative in its first argument, at each element of the arrays.

    An `order` of 0 gives the function itself. NumPy arrays give a NumPy array.
    """
    if namespace(*arrays) is jnp:
        return _derivative(function, order, *arrays)

    broadcast = np.broadcast_arrays(*arrays)
    size = broadcast[0].size
    n_chunks = (size + _CHUNK_SIZE - 1) // _CHUNK_SIZE
    # `resize` pads the last chunk by repeating the array, so the padding holds valid arguments.
    chunked = (np.resize(array, (n_chunks, _CHUNK_SIZE)) for array in broadcast)

    closed = ClosedFunction(function)
    with on_the_host(), jax.enable_x64(True), jax.ensure_compile_time_eval():
        values = [
            _compiled_derivative(closed, order, *chunks) for chunks in zip(*chunked, strict=True)
        ]
        unpadded = np.array(values).ravel()[:size]
        return unpadded.reshape(broadcast[0].shape)


@documented(
    loss="A function `loss(eta, y)` of two scalars, which returns one row's loss.",
    mean="A function `mean(eta)`, which returns the prediction. With None, that is eta itself.",
)
class Family(BaseFamily, UserCode):
    """A family with a loss of your own.

    Write `loss(eta, y)` in JAX, for one row's linear predictor eta and target y. It must be convex
    in eta. Its derivatives come from autodiff. It may close over traced values, so you can
    differentiate a fit with respect to a parameter of your loss.

    A model file holds no code, so pass the family again when you `load` a saved model.

    >>> log_cosh = Family(lambda eta, y: jnp.logaddexp(eta - y, y - eta))
    """

    needs_damping = True

    def __init__(
        self, loss: Callable[[Array, Array], Array], mean: Callable[[Array], Array] | None = None
    ) -> None:
        if not callable(loss) or not (mean is None or callable(mean)):
            raise TypeError("Family takes functions: Family(loss, mean=...), with loss(eta, y).")
        self._loss = loss
        self._mean = mean
        self.claim_programs()

    def loss(self, eta: Array, y: Array) -> Array:
        return elementwise(self._loss, 0, eta, y).astype(eta.dtype)

    def gradient(self, eta: Array, y: Array) -> Array:
        return elementwise(self._loss, 1, eta, y).astype(eta.dtype)

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        return elementwise(self._loss, 2, eta, y).astype(eta.dtype)

    def mean(self, eta: Array) -> Array:
        return eta if self._mean is None else elementwise(self._mean, 0, eta)

    def link(self, mean: Array) -> Array:
        """The link is unknown. It only chooses where the intercept starts, so 0 will do."""
        return namespace(mean).zeros_like(mean)

    def step_bound(self, eta: Array, y: Array, y_spread: Array | float) -> Array | float:
        return y_spread

    def unit(self, sd: Array) -> Array:
        """eta may be in the units of y or on a log scale, so take the stricter of the two units."""
        xp = namespace(sd)
        return xp.where(sd > 0, xp.minimum(sd, 1), 1)

    def functions(self) -> tuple[Hashable, ...]:
        if isinstance(self._loss, OpenFunction):
            return self._loss.functions()
        if self._mean is None:
            return (self._loss,)
        return self._loss, self._mean

    def traceable(self) -> tuple[str, ...]:
        return ("_loss",) if isinstance(self._loss, OpenFunction) else ()

    def as_argument(self, dtype: DTypeLike) -> Self:
        """If the loss closes over traced values, return a family that has them as leaves."""
        scalar = jax.ShapeDtypeStruct((), dtype)
        converted_loss = closure_converted(self._loss, scalar, scalar)
        return self if converted_loss is None else type(self)(converted_loss)

    @property
    def inverse_link(self) -> InverseLink:
        return "gaussian" if self._mean is None else self._mean

    @property
    def name(self) -> str:
        return "custom"

    def to_record(self) -> dict[str, object]:
        """A model file holds no code, so `load` must be given this family again."""
        return {}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self._loss, self._mean))

    def __repr__(self) -> str:
        return f"Family({getattr(self._loss, '__name__', 'loss')})"
