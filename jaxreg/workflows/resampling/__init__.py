"""`resample`: many refits at one lam, to bootstrap samples, subsamples or permutations of y.

`scheme.py` says which rows each draw holds. `reweighting.py` fits samples of the rows, and
`permuting.py` fits permutations. Both fit many draws at once where they can, and fall back on
`draws.py` for one at a time. `limits.py` decides where intervals come from, and `result.py` holds
what the user gets.
"""
