"""How far a fit can be trusted: its likelihood, and the covariance of its coefficients."""
