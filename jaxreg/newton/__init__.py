"""Proximal Newton's method for a penalized regression, written once for NumPy and JAX.

The method minimizes J(theta) = loss(theta) + penalty(theta, lam). At the current theta, with the
loss's gradient g and Hessian H, it finds the step d that minimizes

    g'd + d'Hd / 2 + penalty(theta + d, lam),

and then searches along d for a point of lower J. Under a ridge, d is the ordinary Newton step.
The value of J is also called the *cost*.

This folder has the iteration, but not the loop around it. That is the job of a *driver*. The host
driver (`jaxreg/paths/`) loops in Python over NumPy arrays, for the `fit` calls. The compiled driver
(`jaxreg/solvers/`) loops in JAX, for the pure functions. Each formula here asks its arguments for
their array module, `xp`, so both drivers run the same lines. Compiled code cannot branch on a
value, so a decision is usually a boolean mask, applied by `where` or by `linalg/loops.py`.

Map
---
Start with `iteration.py`, which goes through one iteration in order.

The problem
    problem.py          `ScaledProblem`, which is what is minimized, and how errors are measured
    losses.py           the loss, gradient and Hessian, from the rows or from Z'Z
    derivatives.py      their formulas on one block of rows
The iteration
    iteration.py        one iteration
    state.py            the records that it hands to the next
    line_search.py      Armijo backtracking, and Levenberg-Marquardt damping
    subproblem.py       the step d, by an active-set method
    quadratic_model.py  the two moves of that method: a proximal step and a projected search
    stopping.py         convergence, stalling and separation
    outliers.py         extra conditions for stopping when X has extreme values
The Hessian
    methods.py          which form of Hessian suits a problem
    hessians/           those forms, each of which solves the Newton system
    sharing.py          one Hessian for many fits and iterations, and when to rebuild it
    anderson.py         Anderson acceleration, which makes up for such an inexact Hessian
Along a path of lams
    starts.py           the order of the lams, and warm starts
    working_set.py      fitting only the coefficients that are likely to be nonzero
Shortcuts for a ridge
    ridge.py            least squares in closed form
    row_span.py         an equivalent narrow problem, for a wide X
After the fit
    optima.py           the coefficients in the user's units, and the final status
    collinear.py        the optimum of least norm, when there are many
    at_fit.py           the Hessian of J at a fit, for inference and for derivatives
    leverage.py         leverages, and the Newton step that leaves out one row

Terms
-----
standardized coordinates
    The solver sees Z = [1, X - centre] * inv_scale in place of X, and row weights that sum to 1
    (`design/standardization.py`). theta holds the coefficients of Z, and lam is the user's lam
    over the total weight. eta = Z theta + offset is the linear predictor.
fit, batch
    A fit is one minimization. A batch is several fits to the same Z that iterate together, and so
    share each pass over the rows. They may differ in lam, in row weights (folds and bootstrap
    draws), or in which coefficients are held at 0.
class
    One linear predictor of a fit. A multinomial fit has several, and most others have one.
    Targets that a penalty ties together count as the classes of one fit.
entry, slope
    An entry is one coefficient of a fit. Entries run class by class, each class's intercept first.
    A slope is an entry that is not an intercept.
live, active, free
    An entry is live unless it is held at 0, as that of a constant column is. It is active if it
    lies at no kink and no bound of the penalty. A Newton system moves the free entries, which are
    those that are both live and active.
kink
    A point at which the penalty has no derivative, such as 0 for the lasso. A penalty *selects*
    if it has such a kink at 0. `objective/penalties/traits.py` lists the kinds of penalty.
factor
    The weight that the penalty gives to one coefficient. lam multiplies all the factors.
null model
    The fit that has only intercepts.
unit
    A change in eta that counts as large. The family sets it.
residual
    The estimated relative error of a fit's coefficients: max |d| / error_scale, for the step d
    that remains. It is what `tol` limits. It is not y minus the prediction.
code
    How a fit has ended, or RUNNING if it has not. `stopping.py` gives the rules.
ray
    A direction along which J falls for ever, as it does when a plane separates the classes.
returned, scored
    A fit is returned if the user will see its coefficients. One that is only scored, such as a
    fold's, may have a looser tolerance (`ScaledProblem.slack`).
heavy-tailed column, outlier
    A column is heavy-tailed if a few extreme values, its outliers, make up nearly all of its
    standard deviation. `outliers.py` explains why this needs care.

Shapes
------
theta, gradients and steps have shape (fits, entries). A number or a flag that belongs to each fit,
such as its cost, is a column of shape (fits, 1), so that it broadcasts against them. Hessians have
shape (fits, entries, entries). A first axis of length 1 means that all the fits share the value.
"""
