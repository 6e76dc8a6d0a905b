"""The cost J that every fit minimizes, and the rule for when its minimum has been found.

    J(theta) = (sum_i w_i loss(eta_i, y_i) + lam penalty(theta_1..n)) / sum_i w_i

Here eta = theta_0 + X theta_1..n + offset is the linear predictor. This folder defines J and
minimizes nothing. Read `textbook.py` first.

The parts of J:

- `textbook.py` has the formulas for the cost, its gradient, a descent step and the normal equation.
- `families/` has the losses, and `penalties/` the penalties.
- `problem.py` checks the arguments of the pure functions, and bundles them as a `Problem`. The pure
  functions are the public calls that work under `jit`, `vmap` and `grad`, such as `solve`.
- `arguments.py` converts and checks those arguments one by one.
- `cost.py` has the public `cost`, `gradient`, `hand_gradient` and `predict`.
- `column_scales.py` carries out `standardize=True` for the pure functions.
- `status.py` has the ways in which a fit can end, and the tolerances.

What the pure functions share with the fit calls (`fit`, `fit_path` and `fit_cv`):

- `folds.py`, `metrics.py` and `leverage.py` serve cross-validation.
- `alignment.py` refuses pandas objects whose rows do not line up.
"""
