"""Three forms of the loss's Hessian, each of which can solve the Newton system.

    matrices.py   `Matrices`   a dense matrix, factored by Cholesky on each fit's free entries
    whitened.py   `Whitened`   for a ridge, one accurate factorization that serves many lams
    products.py   `Products`   no matrix, but conjugate gradients on products with the rows

`protocol.py` says what they have in common, and `newton/methods.py` chooses among them.
`jittered_cholesky.py` is the solver behind `Matrices`.
"""
