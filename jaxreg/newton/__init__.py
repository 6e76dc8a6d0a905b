"""Newton's method, once. NumPy runs it for the fit calls, and JAX for the pure functions."""
