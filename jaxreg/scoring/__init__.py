"""Score predictions on a set of rows, for cross-validation and for `Model.score`.

- `metrics.py` turns the user's `metric=` argument into a `Metric`. The argument may be a name, a
  loss function or a scikit-learn scorer.
- `scorer.py` evaluates a `Metric` on rows that arrive in blocks, and returns a `Score`, which holds
  a value and a standard error for each lam and target.
- `scikit_learn.py` lets scikit-learn's scorers work on predictions that are already made. It is
  imported only when needed, because scikit-learn is optional.

The class `Metric` and the formulas of the built-in metrics are in `objective/metrics.py`, where the
compiled solvers can use them too. Which rows are held out is decided in `workflows/holdout/`.
"""
