"""Products, factorizations and iterative solves. Nothing here knows of regression."""
