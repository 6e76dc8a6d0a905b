"""The solvers of the pure functions. All are traced: fixed shapes, and loops that JAX compiles."""
