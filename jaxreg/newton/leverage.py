"""Leverages, and the Newton step from the full fit towards the fit without one row.

Let z be a row's standardized features, and H the objective's Hessian at the fit (`at_fit.py`). Let
g and D be the gradient and the Hessian in eta of that row's weighted loss. Removing the row takes
z g out of the objective's gradient and z D z' out of H. By Woodbury's identity, one Newton step
then changes the row's own eta by

    (I - Q D)^-1 Q g,    where Q = z' H^-1 z.

Q is the row's *sensitivity*: how far its eta falls for each unit that is added to its g. Q D is its
*leverage*, which for least squares is the row's entry on the diagonal of the hat matrix. The step
is exact for ridge regression (Golub, Heath and Wahba, 1979), and is otherwise an approximation
(Rahnama Rad and Maleki, 2020). `objective/leverage.py` says when it is trusted.

A model with several classes has an eta for each. So eta, y and g have the shape (rows, classes),
and Q, D and the leverages (rows, classes, classes), where `classes` is 1 for most families.

Everything here runs on NumPy and on JAX. The callers supply Q. They are
`inference/leave_one_out.py` on the host, and `solvers/leave_one_out.py` in compiled code.
"""

import jax
import numpy as np

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul
from jaxreg.objective.families import BaseFamily

# The trace of this power of a matrix bounds its largest eigenvalue, and overstates it by a factor
# of classes^(1 / power) at most. Three squarings bring that factor to 1.33 for ten classes.
_TRACE_POWER = 8


def row_curvatures(family: BaseFamily, eta: Array, y: Array, weights: Array) -> Array:
    """Return D, the Hessian in eta of each row's weighted loss."""
    identity = np.eye(eta.shape[1], dtype=eta.dtype)
    if family.quadratic:
        # With eta left out of it, `vmap` sees that all the targets share this curvature.
        return weights[:, None, None] * identity
    return weights[:, None, None] * family.hvp(eta[:, None], y[:, None], identity)


def row_leverages(sensitivities: Array, curvatures: Array) -> Array:
    """Return Q D for each row."""
    return multiply_each(sensitivities, curvatures)


def leave_out_step(sensitivities: Array, leverages: Array, gradients: Array) -> Array:
    """Return (I - Q D)^-1 Q g, the change in each row's eta when that row is left out."""
    identity = np.eye(leverages.shape[1], dtype=leverages.dtype)
    influences = apply_each(sensitivities, gradients)
    return solve_each(identity - leverages, influences)


def largest_eigenvalue(leverages: Array) -> Array:
    """Return an upper bound on the largest eigenvalue of each row's leverage, of shape (rows,).

    With one class this is the leverage itself. A NaN counts as a leverage of 1.
    """
    xp = namespace(leverages)
    powers = xp.linalg.matrix_power(leverages, _TRACE_POWER)
    traces = xp.trace(powers, axis1=1, axis2=2).clip(0)
    return xp.nan_to_num(traces ** (1 / _TRACE_POWER), nan=1)


def multiply_each(matrices: Array, others: Array) -> Array:
    """Multiply each row's (classes, classes) matrix by that row's matrix in `others`."""
    if matrices.shape[1] == 1:
        return matrices * others
    return matmul(matrices, others)


def apply_each(matrices: Array, vectors: Array) -> Array:
    """Multiply each row's (classes, classes) matrix by that row's vector."""
    return (matrices * vectors[:, None]).sum(-1)


def solve_each(matrices: Array, vectors: Array) -> Array:
    """Solve each row's (classes, classes) system for that row's vector."""
    if vectors.shape[1] == 1:
        return vectors / matrices[:, 0]

    # JAX cannot differentiate `dense.solve` in reverse mode, so it is given the rule for a solve.
    if isinstance(matrices, jax.Array):
        constant = jax.lax.stop_gradient(matrices)
        return jax.lax.custom_linear_solve(
            lambda x: apply_each(matrices, x),
            vectors,
            solve=lambda _, b: dense.solve(constant, b),
            transpose_solve=lambda _, b: dense.solve(constant.mT, b),
        )
    return dense.solve(matrices, vectors)
