"""The data as solvers see it. All code that multiplies by X is here."""
