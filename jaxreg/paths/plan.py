"""Where a fit runs and which shortcuts it takes, decided from its sizes before any fitting.

`workflows/planning.py` describes the problem as a `ProblemShape`, and `make_plan` turns that into a
`Plan`, which a model's `summary()` prints. For an X of m rows and n columns, the plan decides:

place
    The products with X run on the host (the CPU, by NumPy), on one JAX device, or on a mesh of
    devices. A device is quicker, but must first compile its kernels.
gram
    Least squares can form the Gram matrix X'X once, in about m n^2 multiplications, and then solve
    at every lam without reading the rows.
compress
    A ridge's coefficients lie in the span of the rows. So on a wide X, it can solve an equivalent
    problem with m columns, plus those that are barely penalized (`newton/row_span.py`).

These choices affect the time and the memory, and not the optimum. The limits below are rough
estimates and tuning choices. `SQUARE_LIMIT` is the side of the largest matrix that is factored.
"""

from dataclasses import dataclass, replace
from typing import Literal

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.objective.penalties import PenaltyTerm

Place = Literal["host", "device", "mesh"]

# With no more coefficients than this, working sets have little to gain.
FEW_COEFFICIENTS = 128

# The host's time is estimated from its speed, and from the passes over X that a typical fit takes.
_HOST_MULTIPLICATIONS_PER_SECOND = 2.5e10
_PASSES_PER_FIT = 20

# XLA takes 40 to 70 ms to compile a kernel for an H100, however small the kernel is.
_SECONDS_PER_KERNEL = 0.07

# `fit_cv` compiles about this many kernels on a device. Each size of working set needs its own.
_KERNELS_FOR_GRAM = 70
_KERNELS_FOR_NEWTON = 110
_KERNELS_FOR_WORKING_SETS = 300

# A device must also start, receive X and do the work. So compiling may take only this fraction of
# the time that the host would need.
_MAX_COMPILING_FRACTION = 0.5

# X is wide if it has more than this many columns for each row. Its X'X is then far larger than X.
_WIDE_COLUMNS_PER_ROW = 2

# A sparse X has cheap products but a dense X'X, which is formed only below this many columns.
_MAX_SPARSE_GRAM_COLUMNS = 512

# Under a penalty with kinks, a working set may need few of the columns. So past this many columns,
# X'X is formed only for a path of at least this many fits, which it makes 2 to 5 times quicker.
_MAX_KINKED_GRAM_COLUMNS = 1024
_MIN_FITS_TO_REPAY_GRAM = 10

# The span of the rows needs a dense copy of a sparse X, which may have this many cells (512 MB).
_MAX_CELLS_MADE_DENSE = 2**26

# If the QR of that copy takes more multiplications than this, conjugate gradients are quicker.
_MAX_SPARSE_QR_MULTIPLICATIONS = 2**30


@dataclass(frozen=True, kw_only=True)
class ProblemShape:
    """The facts about a problem from which its plan is made."""

    # Its sizes.
    rows: int | None  # None for a stream
    columns: int
    stored: int | None = None  # the number of stored cells of a sparse X; None if X is dense
    classes: int = 1
    fits: int = 1  # lams times targets

    # Its loss and its penalty.
    quadratic: bool = False  # the loss is least squares
    ridge: bool = True  # the penalty is L2 alone
    lasso: bool = False  # the penalty is L1 alone, with no bounds
    coupled: bool = False  # the loss is not a sum over rows, as Cox's is not

    # Its hardware.
    given_on_device: bool = False  # X lies on a device, or the caller has named one
    in_blocks: bool = False  # X goes to that device a block at a time, for each pass
    promoted: bool = False  # X is float32, but the fit works in float64
    mesh: bool = False  # the rows are spread over several devices
    accelerator: bool = False  # a device with fast float64 and room for X could be chosen

    def under(self, penalty: PenaltyTerm) -> "ProblemShape":
        """Return the shape with `ridge` and `lasso` set for this penalty."""
        traits = penalty.traits
        has_l1 = traits.elastic and traits.selects
        lasso = has_l1 and not traits.bounded and not penalty.l2.any()
        return replace(self, ridge=traits.ridge, lasso=lasso)

    @property
    def coefficients(self) -> int:
        """The number of coefficients in one fit, with the intercepts."""
        return self.classes * (self.columns + 1)

    @property
    def screened(self) -> bool:
        """Whether Newton's method is expected to run on working sets. `driver.py` decides that."""
        return not self.ridge and self.coefficients > FEW_COEFFICIENTS

    @property
    def kernels(self) -> int:
        """The rough number of kernels that a device would compile."""
        if _uses_gram(self, streamed=False):
            return _KERNELS_FOR_GRAM
        if self.screened:
            return _KERNELS_FOR_WORKING_SETS
        return _KERNELS_FOR_NEWTON

    @property
    def repays_compiling(self) -> bool:
        """Whether the work is large enough to repay compiling for an accelerator."""
        m = self.rows or 0
        n = self.columns

        # A Gram matrix or a Hessian costs as much as min(m, n) passes. Least squares needs no more.
        passes = min(m, n)
        if not self.quadratic:
            passes += _PASSES_PER_FIT * self.classes * self.fits

        host_seconds = m * n * passes / _HOST_MULTIPLICATIONS_PER_SECOND
        compiling_seconds = self.kernels * _SECONDS_PER_KERNEL
        return compiling_seconds < _MAX_COMPILING_FRACTION * host_seconds

    @property
    def wide(self) -> bool:
        """Whether the span of the rows is far smaller than the columns, and small enough to use."""
        m = self.rows
        n = self.columns

        # Finding the span needs all of X as one dense array.
        if m is None or self.mesh or self.in_blocks:
            return False
        sparse = self.stored is not None
        if sparse and (self.given_on_device or m * n > _MAX_CELLS_MADE_DENSE):
            return False

        span_is_easy_to_factor = m * self.classes < SQUARE_LIMIT // 2
        return n > _WIDE_COLUMNS_PER_ROW * m and span_is_easy_to_factor


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a problem is to be solved. As a string, it is the line that `summary()` prints."""

    shape: ProblemShape
    place: Place  # where the products with X run
    streamed: bool  # the rows are read in blocks for each pass
    gram: bool  # least squares works from X'X
    compress: bool  # a ridge on wide data works in the span of the rows

    def __str__(self) -> str:
        place = "host CPU" if self.place == "host" else self.place
        text = f"on the {place}: {self._kind_of_data()} data, {self._method()}"
        if self.gram:
            text += " from X'X"
        if self.compress:
            text += " in the span of the rows"
        if self.shape.in_blocks:
            text += "; X is sent in blocks"
        if self.shape.promoted and self.place != "host":
            text += "; it works in float64, and dtype='float32' is quicker on most cards"
        return text

    def _kind_of_data(self) -> str:
        if self.shape.rows is None:
            return "streamed"
        return "sparse" if self.shape.stored else "dense"

    def _method(self) -> str:
        shape = self.shape
        if shape.quadratic and shape.ridge and (self.gram or self.compress):
            return "closed form"
        if shape.lasso and self.gram:
            return "the lasso's exact path"
        if shape.ridge:
            return "Newton's method"
        return "proximal Newton on working sets" if shape.screened else "proximal Newton"


def make_plan(shape: ProblemShape) -> Plan:
    """Return the plan for a problem of this shape."""
    sparse_on_mesh = shape.mesh and shape.stored is not None
    streamed = shape.rows is None or shape.in_blocks or sparse_on_mesh
    gram = _uses_gram(shape, streamed)
    return Plan(
        shape=shape,
        place=_place(shape),
        streamed=streamed,
        gram=gram,
        compress=not gram and _uses_row_span(shape),
    )


def _place(shape: ProblemShape) -> Place:
    """Return where the products with X run. The caller's choice comes first."""
    if shape.mesh:
        return "mesh"
    if shape.given_on_device:
        return "device"

    dense_in_memory = shape.rows is not None and shape.stored is None
    can_move = dense_in_memory and shape.accelerator and not shape.coupled
    return "device" if can_move and shape.repays_compiling else "host"


def _uses_gram(shape: ProblemShape, streamed: bool) -> bool:
    """Return whether to work from X'X, rather than from the rows."""
    m = shape.rows
    n = shape.columns
    sparse = shape.stored is not None

    if not shape.quadratic or n >= SQUARE_LIMIT:
        return False
    if m is None or (streamed and sparse):
        return True  # Each pass is slow, and X'X needs only one.
    if sparse:
        return n < min(_WIDE_COLUMNS_PER_ROW * m, _MAX_SPARSE_GRAM_COLUMNS)
    if shape.ridge:
        return n <= _WIDE_COLUMNS_PER_ROW * m

    # Under other penalties, X'X competes with working sets.
    if n <= FEW_COEFFICIENTS:
        return True
    is_repaid = n <= _MAX_KINKED_GRAM_COLUMNS or shape.fits >= _MIN_FITS_TO_REPAY_GRAM
    return n <= m and is_repaid


def _uses_row_span(shape: ProblemShape) -> bool:
    """Return whether to solve in the span of the rows, if X'X is not used."""
    if not (shape.ridge and shape.wide):
        return False
    if shape.stored is None:
        return True
    qr_multiplications = (shape.rows or 0) ** 2 * shape.columns
    return qr_multiplications <= _MAX_SPARSE_QR_MULTIPLICATIONS
