"""Hold rows out of a fit, and predict and score them.

`validation.py` has the settings of one `fit_cv` call. `splits.py` says which rows each fold holds
out, and `fold_rows.py` makes a fold's two sets of rows. `folds.py` fits and scores the folds, with
the help of `fold_moments.py` for least squares. `leave_one_out.py` does without folds.

Every route yields its held-out rows as `Predictions`. Scores, out-of-fold predictions and the
residuals behind intervals are all made from those.
"""
