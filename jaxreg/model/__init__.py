"""What the fit calls return: a `Model`, a `Path` of models, and a `CrossValidation`.

Nothing here fits anything. `workflows/` makes these objects, and this folder holds what a user can
then do with them. Start with `model.py`, whose methods hand most of their work to the others.

A model has three parts:

- `theta`, the intercept and then a coefficient for each of the n features. Its shape is (n + 1,),
  or (n + 1, outputs), where the outputs are the targets, or the classes of a multinomial model.
- A `Context` (`context.py`): the family, the columns, and all else that the fits
  to one data set share.
- An `Assessment` (`assessment.py`): the deviance, the covariance and what intervals need.

A column is a column of the user's table, and a feature is a column of the design matrix. So a
categorical column becomes several features. eta is the linear predictor. The modules that
`model.py` imports know a model only as the protocol `Fitted`, in `fitted.py`.

Predicting
    `new_rows.py` encodes new rows as the training rows were encoded, and computes their eta.
    `scoring.py` pairs them with their outcomes for `score`, and `calibration.py` plots those pairs.
    `survival_curves.py` gives the survival curves of a Cox model.

Uncertainty
    `estimate.py` holds the unpenalized estimate with its covariance. `mean_limits.py` gives
    confidence limits for the mean of y, and `intervals.py` prediction intervals for a new y.

Reading the coefficients
    `features.py` says what each feature is a product of. With that, `base_levels.py` rewrites theta
    as contrasts with a base level of each category, and `coefficients.py` makes a table of them.
    `effects.py` traces the prediction across one column. `summary.py` describes a model in words,
    with the tables of `printed_tables.py` and, for a lam on each group of features, `bands.py`.

Storing
    `storage.py` takes a model apart for a model file or a pickle, and reads the parts back.
    `archive.py` is the zip file itself, and `older_formats.py` upgrades what earlier releases
    wrote. `header_schema.py` and `file_schema.py` check a file before it becomes a model.
"""
