"""Gradient descent, in the coordinates that the user gave."""
