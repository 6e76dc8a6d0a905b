"""Gradient descent: the public `gradient_step` and `gradient_descent`.

`gradient_descent` runs one of two quite different methods. Given a learning rate, an optimizer or
minibatches, it takes a fixed number of first-order steps. Given none of them, it takes Newton steps
with the machinery of `solvers/`.

The public functions:

    steps.py            `gradient_step`, and the cost split into a smooth and a nonsmooth part
    gradient_descent.py the public function, which checks its arguments and picks the method

First-order steps:

    first_order.py      the loop over the steps, and the status that it ends with
    optimizers.py       a step by an optax optimizer
    minibatches.py      the cost as one minibatch estimates it
    minibatch_rate.py   step lengths for minibatches, where the user gives no learning rate
    least_squares.py    the least-squares cost from X'X, so that a step need not read the rows
    convergence.py      the test of whether the last theta is at the optimum

Newton steps:

    newton_steps.py     Newton's method, with the gradient from `jax.grad`

J is the cost of `objective/textbook.py`. X has shape (m, n). Below the public functions, theta has
shape (targets or classes, n + 1) with the intercept first, and lam has shape (1 or targets, 1).
eta is the linear predictor, and eps is the machine epsilon of the dtype.
"""
