"""What a fit says beyond its coefficients: its errors, its complexity, and how well it predicts.

These modules run on the host, in NumPy, though their products with X run wherever X is.
`workflows/` is their main caller. Many take a `Regression` (`paths/regression.py`), which holds the
data, the family and the penalty. Z, theta and eta are as in `design/__init__.py`, and lam is the
strength of the penalty.

The curvature at a fit
    `at_fit`            the objective's Hessian on the active coefficients, and its inverse root
    `freedom`           effective degrees of freedom, for AIC and BIC
    `separation`        the columns to blame when the classes can be separated

Standard errors
    `covariance`        model-based and sandwich covariances; start here
    `information`       the passes over the rows that give scores and information matrices
    `jackknife`         the middle of the sandwich, by rows (HC0, HC3) or by groups
    `sparse_jackknife`  the same sums for a sparse X
    `undecided`         the directions in which no coefficient or error can be estimated

Predictions for rows that the fit has not seen
    `leave_one_out`     leave-one-out predictions without refitting
    `held_out`          a fold's squared error, from its moments in place of its rows
    `conformal`         prediction intervals from held-out residuals

Survival
    `baseline`          Cox's baseline hazard
    `concordance`       Harrell's concordance index
"""
