"""Numerical building blocks. Nothing here knows about regression.

Two conventions hold throughout.

* Most functions take either NumPy or JAX arrays. With NumPy arrays they run at once, on the CPU,
  which this project calls "the host". With JAX arrays they can be traced and compiled.
* Vectors are rows. A batch of q vectors of length p has shape (q, p), and a batch of matrices,
  called a "stack", has shape (q, p, p). A number for each vector is a column of shape (q, 1).

Start with `arrays`, `products` and `loops`, which are used throughout jaxreg's numerical code.

Writing one formula for both NumPy and JAX:
    arrays           the `Array` type, `namespace`, reductions over rows, and sums within groups
    products         matrix products at full precision
    loops            `while` and `if`, run by Python or compiled
    dense            Cholesky, LU, QR and symmetric eigendecompositions

Solving linear systems:
    cholesky         a batch of systems, each restricted to its own free entries
    cg               preconditioned conjugate gradients
    pencil           one factorization of H + lam D that serves every lam
    null_space       the basis for that factorization if H is singular, or nearly so
    augmented        iterative refinement, for the derivatives of a fit

Arithmetic that needs care:
    compensated      sums that keep their rounding error
    exponential_sums cumulative sums of exponentials, without overflow
    logarithm        a fast log(1 + u)

Working with JAX's compiler and transformations:
    programs         `kernel`, a `jit` with a bounded cache; and the device's memory budget
    batching         `vmap` in bounded memory
    lapack           factorizations that cannot deadlock under `vmap`
    closures         a user's function as an argument of a compiled program
    meshes           running under a caller's device mesh, or inside `shard_map`
    modes            running under a caller's strict promotion rules and transfer guard
"""
