"""The objective: families, penalties, the cost, and the only code that multiplies by X."""
