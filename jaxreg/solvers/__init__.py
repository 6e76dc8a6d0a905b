"""The compiled solvers behind the pure functions, which work under `jit`, `vmap` and `grad`.

After the checks of the arguments, this code is traced by JAX. So shapes are fixed, and what depends
on a value is a `where`, a compiled loop or a compiled branch. A bad value cannot raise there, and
comes back as a status or as NaN. Newton's iteration itself is in `newton/`. The fit calls, such as
`fit` and `fit_cv`, drive that same iteration from Python, in `paths/`.

The public functions and their results:

    solve.py              `solve` and `sweep`: the optimum at one lam, or at many
    normal.py             `normal_equation`: ridge regression in closed form
    cross_validate.py     `cross_validate`, which checks its arguments and makes the folds
    results.py            `Solution`, `Descent` and `Scores`
    predicting.py         the `predict` method of those results

Finding an optimum, from the top down:

    routes.py             picks the method, and returns its answer to the units of X
    scaling.py            standardizes the problem
    path.py               solves many lams in batches, each started from those before
    driver.py             the compiled Newton loop, on all coefficients or on a working set
    unpenalized.py        coefficients that the penalty leaves free, which may be collinear
    memory.py             how many fits may run at once

Differentiating an optimum, whichever method found it:

    implicit.py           the derivative rule, by the implicit function theorem
    tangent.py            the linear system of that rule
    inverse_hessians.py   approximate inverses that help to solve it
    dual.py               the optimality conditions of a ridge with more columns than rows

Cross-validation:

    held_out_scores.py    fits and scores each fold
    leave_one_out.py      each row's held-out prediction, from the fit to all the rows
    best_lam.py           the lam with the best score, and the fit there

X has shape (m, n). A "fit" is one theta: that of one target at one lam. The classes of a
multinomial model make one fit together, as do targets that a joint penalty ties. A "batch" is a
group of fits to the same X that take their steps together.

`newton/__init__.py` defines the other terms, such as Z, eta, slope, live, active and residual. A
fit's `code` is a `Status`, RUNNING or SEPARABLE (`objective/status.py`). The "factors" of a penalty
are its weights on the slopes, and eps is the machine epsilon of the dtype.
"""
