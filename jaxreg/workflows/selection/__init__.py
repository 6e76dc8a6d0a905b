"""Choose a lam, and a penalty, from held-out scores.

`grid.py` makes the automatic grid of lams, and `trials.py` scores one penalty over it. `choice.py`
picks a lam from the scores, and `chosen.py` makes the model at that lam. `out_of_fold.py` predicts
each row there from the fold that held it out, and `residuals.py` keeps what intervals need of that.
`deciding_row.py` warns if one outlier made the choice, and `by_target.py` joins the models when
each target has chosen its own penalty.
"""
