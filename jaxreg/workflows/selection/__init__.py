"""Choosing lam: the grid, the folds and their scores."""
