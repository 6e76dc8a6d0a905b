"""The host driver, which finds the optimum at each lam for `fit`, `fit_path` and `fit_cv`.

The *host* is the CPU that runs Python, as opposed to a JAX device. The loops here are Python's, so
they can branch on values, drop each fit as it ends, and start without compiling. Only the products
with X may run on a device. The iteration that they repeat is in `jaxreg/newton/`, and the compiled
driver of the same iteration is `jaxreg/solvers/`.

`jaxreg/workflows/` builds a `Regression`, calls `optimum(regression, lams)`, and gets `Fits` back.

Map
---
Start with `optimum.py`, which calls most of the rest.

What goes in and comes out
    regression.py   `Regression`: the data, family and penalty, and their standardized forms
    plan.py         `Plan`: where the products with X run, and which shortcuts apply
    fits.py         `Fits` and `ScaledFits`: the coefficients, and how each fit ended
    progress.py     how finished fits are counted for a progress bar
From a regression to its optima, from the outside in
    optimum.py      chooses the method, loops over the targets, and restores the units of X
    driver.py       Newton's method along a path, a batch of lams at a time, on working sets
    solver.py       the loop around Newton's iteration, for one batch
    homotopy.py     in place of those two, the exact path of the lasso for least squares
    ties.py         which optimum to return if columns are duplicates or collinear
Other ways in
    reweighted.py   many folds or bootstrap draws as one batch
    relaxed.py      the unpenalized refits of the relaxed lasso

Terms
-----
The docstring of `jaxreg/newton/` defines standardized coordinates and Z, fit, batch, class, entry,
live, kink, null model and residual. In short, Z is X standardized and with a column of ones, a
batch is several fits that iterate together, an entry is one coefficient of a fit, and a residual
is the estimated relative error of a fit's coefficients. This folder adds these:

path
    The fits at a sequence of falling lams. A lam's *rank* is its position, with 0 for the largest.
target
    A column of y. Each is its own problem, unless the penalty *joins* them all into one.
weighting
    One set of row weights, such as a fold's or a bootstrap draw's. An ordinary path has only one.
support
    The coefficients of a fit that are not 0.
working set
    The entries that are being fitted, while the others are held at 0. See `newton/working_set.py`.
code
    How a fit ended. It is a `Status`, or RUNNING if it has not, or SEPARABLE if the cost falls for
    ever along some ray, as it does for separable classes. Only CONVERGED is 0.
"""
