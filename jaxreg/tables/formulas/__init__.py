"""Models written as formulas, which formulaic parses and evaluates."""
