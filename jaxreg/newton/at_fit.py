"""The Hessian of the objective at a fit, on the coefficients that are free to move.

A small change to the data moves an optimum only in its *active* coefficients: those that sit at no
kink of the penalty and at no bound, and are not held at 0. Among these the objective is smooth, and
its Hessian is

    H + P + C

H is the Hessian of the mean loss, and P that of the penalty. C is 0 unless the model has several
classes. Adding one number to a column's coefficient in every class changes no probability, so H is
singular along such a shift. C gives the shift some curvature (see
`ScaledProblem.with_shift_curvature`).

Degrees of freedom, standard errors, leave-one-out predictions and the derivatives of an optimum
all need this matrix. Its callers differ in how they leave out the inactive coefficients, and in how
they factor the rest:

- `inference/at_fit.py`, on the host, drops their rows and columns.
- `solvers/inverse_hessians.py` and `solvers/leave_one_out.py` are compiled, so their shapes are
  fixed and they mask them.

Everything here runs on NumPy and on JAX. `problem` holds a single fit and its lam. theta has the
shape (1, entries), in the standardized coordinates that the package's docstring defines.
"""

from typing import NamedTuple

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.newton.problem import ScaledProblem


def active_mask(problem: ScaledProblem, theta: Array) -> Array:
    """Mark the coefficients that are at no kink, at no bound, and not held at 0."""
    return problem.penalty.active(theta, problem.lam) & problem.live


class HessianAtFit(NamedTuple):
    """The parts of H + P + C. Each is a square matrix, or a stack that holds one such matrix."""

    loss: Array  # H
    pinned_loss: Array  # H + C
    penalty: Array  # P

    @classmethod
    def of(cls, problem: ScaledProblem, theta: Array, loss_hessian: Array) -> "HessianAtFit":
        """Complete the loss's Hessian at theta to that of the objective."""
        xp = namespace(loss_hessian)

        # The second theta stands in for the loss's gradient, which affects only the `jacobians` of
        # the result. Those are not used here.
        curvature = problem.penalty.curvature(theta, theta, problem.lam)
        if curvature.matrices is None:
            penalty = xp.diag(curvature.diagonal[0])
        else:
            penalty = xp.asarray(curvature.matrices()).reshape(loss_hessian.shape)

        return cls(
            loss=loss_hessian,
            pinned_loss=problem.with_shift_curvature(loss_hessian),
            penalty=penalty,
        )

    def total(self) -> Array:
        """Return H + P + C."""
        return self.pinned_loss + self.penalty

    def added_to_loss(self) -> Array:
        """Return P + C, for callers that go on to sum H more accurately from the rows."""
        return self.penalty + (self.pinned_loss - self.loss)
