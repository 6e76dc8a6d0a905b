"""The plots. They draw arrays that their callers have computed, and know nothing of models.

- `fits.py` draws how a model was fitted: coefficient paths, the cross-validation curve, each
  group's lam, and resampled coefficients.
- `predictions.py` draws what a model predicts: the effect of a column, and calibration.
- `axes.py` makes new axes, and turns the user's names into safe labels.

The callers are the `plot` methods of the results, and the command line. matplotlib is optional, so
it is imported only when something is drawn.
"""
