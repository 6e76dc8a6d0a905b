"""Least squares from running sums of the rows, which are not kept themselves."""
