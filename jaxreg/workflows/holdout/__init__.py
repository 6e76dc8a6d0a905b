"""Hold rows out of a fit, and predict and score them.

`validation.py` has the settings of one `fit_cv` call. `splits.py` says which rows each fold holds
out, and `fold_rows.py` makes a fold's two sets of rows. `folds.py` fits and scores the folds, with
the help of `fold_moments.py` for least squares. `leave_one_out.py` does without folds.

Both folds and leave-one-out yield their held-out rows as `Predictions`. Out-of-fold predictions and
the residuals behind intervals are made from those. So are the scores, unless `folds.py` has another
way to them, such as the moments of least squares.
"""
