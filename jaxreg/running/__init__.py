"""Linear regression from running sums of the rows, for data that arrive a batch at a time.

Least squares depends on the rows only through their total weight, their means and the products
X'X, X'y and y'y. `Moments` keeps those and discards the rows. The files, from the user's call down:

- `moments.py` is the public class. It checks arguments and compiles each method.
- `sums.py` accumulates, decays and merges the sums without losing digits.
- `fitting.py` turns the sums into a `Solution` or a cost, and deals with the intercept.
- `cross_products.py` states the centred least-squares problem in terms of the sums.
- `optimum.py` solves that problem with the solvers of `newton/` and `solvers/`.
- `sensitivity.py` gives the solution's derivatives, and its error from the rounding of the sums.
"""
