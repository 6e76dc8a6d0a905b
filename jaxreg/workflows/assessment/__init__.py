"""What is known of a model beyond its coefficients, found while its rows are still at hand.

`assess.py` gathers it into an `Assessment`. `likelihood.py` has the deviance and the information
criteria, and `errors.py` the covariance.
"""
