"""What a fit says beyond its coefficients."""
