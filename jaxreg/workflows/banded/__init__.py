"""Banded ridge in the fit calls: an L2 penalty with a lam for each group of columns.

`spec.py` fits it at given lams, with `least_squares.py` for many targets that each have their own.
`cv.py` chooses the lams. It starts from the best single lam, and `search.py` descends the held-out
deviance from there, along the slopes that `slopes.py` finds. `evidence.py` says how many rows'
worth of evidence the folds hold, and so how large a gain chance alone could give.
"""
