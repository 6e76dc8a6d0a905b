"""The design matrix as solvers see it: its products, and sums over its rows.

X has m rows and n columns, with no column of ones. Solvers work instead with the standardized

    Z = [1, X - centre] * inv_scale,  of shape (m, n + 1).

The coefficients are called theta, and the linear predictor is called eta.

A solver need not know where the rows are. It passes a function of one block of rows, such as the
loss and its gradient, and gets back the sum over all the blocks. So one solver serves dense and
sparse arrays on "the host" (NumPy and SciPy), arrays on one or more JAX devices, and streams that
do not fit in memory.

A fit goes through three steps:

    moments = design.moments(...)                 one pass, for means and variances
    scaling = Standardization.of(moments, ...)    the centre and the scale of each column
    design.standardized(scaling).sum(function)    one pass for each step of the solver

The interfaces, which are the place to start:
    block            `Block`, some rows with their targets; `Matrix`, the products with Z
    protocol         `Rows` and `Design`, all the rows, as a sum over blocks

The choice of coordinates:
    moments          weighted sums, squares and cross-products of the columns
    magnitudes       a centre and a spread for each column that outliers hardly change
    standardization  the map between X and Z, and between their coefficients

Rows on the host:
    host             `HostDesign`, which cuts the rows into blocks that suit the CPU's caches
    host_matrix      the base class of its matrices, and Z stored as an array
    views            Z as a view of a dense or sparse X, with no copy

Rows in JAX:
    device           `DeviceRows` and how they are spread over devices; Z as a JAX array
    scaled_rows      `ScaledRows`, which sums over standardized blocks in compiled code
    device_moments   means, variances and Gram matrices of those rows
    on_device        `DeviceDesign`, which lets a solver on the host use those rows
    device_sparse    a sparse view whose products run on a device

The rest:
    stream           `StreamDesign`, rows that are read afresh for each pass
    predictor        the linear predictor, from X and theta in the user's own units
"""
