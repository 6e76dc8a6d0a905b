"""The calls that run on the host: `fit`, `fit_path`, `fit_cv`, `resample` and `check_gradient`.

They take data as users have it, and give NumPy results and plain messages. Each goes through some
of five steps, in this order:

1. Read. `reading.py` turns the `Options` of a call into a `Dataset`, which holds the rows, and a
   `Spec`, which says what model to fit to them. Neither ever changes.
2. Fit. `spec.py` hands the two to the solvers in `paths/`. `family_parameter.py` estimates a
   parameter that the family lacks.
3. Hold out. `holdout/` splits the rows, and predicts and scores those that a fit has not seen.
   `selection/` chooses a lam from the scores. `resampling/` refits random draws of the rows.
4. Assess. `assessment/` finds the deviance, the standard errors and what intervals need.
5. Report. `statuses.py` warns of fits that did not converge, and `reporting.py` makes the `Model`.

`banded/` holds all that is particular to a penalty with a lam for each group of columns.
"""

# Importing this module registers how results are pickled, and lets older pickles open.
from jaxreg.workflows import pickles  # noqa: F401
