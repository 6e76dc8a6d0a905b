"""Where a fit runs and which shortcuts it takes, from its sizes, its structure and the platform."""

from dataclasses import dataclass, replace
from typing import Literal

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.objective.penalties import PenaltyTerm

FEW_COEFFICIENTS = 128  # below this size, screening has little to gain
_HOST_RATE = 2.5e10  # multiplications in a second
_SECONDS_A_KERNEL = 0.07  # XLA takes 40 to 70 ms to compile one for an H100, however small it is.
# `fit_cv` compiles about so many kernels on a device. Each size of working set needs its own.
_KERNELS_FOR_GRAM = 70
_KERNELS_FOR_NEWTON = 110
_KERNELS_FOR_WORKING_SETS = 300
# A card must also start, receive X and do the work, so compiling may take only this share of
# the time that the host would need.
_COMPILING_SHARE = 0.5
_PASSES = 20  # that a fit takes, about
_GRAM_SPARSE = 512  # X'X is used for up to so many columns of sparse data
# Under a penalty with kinks, a working set may need few of the columns. So past this many, X'X is
# formed only for a path of at least so many fits, on which it is 2 to 5 times quicker.
_GRAM_KINKED = 1024
_FITS_THAT_REPAY_GRAM = 10
_MOST_MADE_DENSE = 2**26  # cells of a sparse matrix (512 MB)
_SPARSE_SPAN = 2**30  # past so many multiplications, conjugate gradients beat a sparse matrix's QR


@dataclass(frozen=True, kw_only=True)
class ProblemShape:
    """All that the plan may know of a problem."""

    rows: int | None  # None for a stream
    columns: int
    stored: int | None = None  # the entries of a sparse matrix
    classes: int = 1
    fits: int = 1  # lams, times targets
    quadratic: bool = False
    ridge: bool = True  # the penalty is L2 alone
    lasso: bool = False  # or L1 alone, with no bounds
    coupled: bool = False  # the loss is no sum over rows
    given_on_device: bool = False  # X lies there, or the caller has named a device
    in_blocks: bool = False  # X goes to that device a block at a time, for each pass
    promoted: bool = False  # from float32 to float64
    mesh: bool = False
    accelerator: bool = False  # one with fast float64 and room for X is there to be chosen

    def under(self, penalty: PenaltyTerm) -> "ProblemShape":
        traits = penalty.traits
        lasso = traits.elastic and traits.selects and not (traits.bounded or penalty.l2.any())
        return replace(self, ridge=traits.ridge, lasso=lasso)

    @property
    def coefficients(self) -> int:
        return self.classes * (self.columns + 1)

    @property
    def screened(self) -> bool:
        """Whether Newton's method would run on working sets."""
        return not self.ridge and self.coefficients > FEW_COEFFICIENTS

    @property
    def kernels(self) -> int:
        """About how many a device would compile."""
        if _uses_gram(self, streamed=False):
            return _KERNELS_FOR_GRAM
        return _KERNELS_FOR_WORKING_SETS if self.screened else _KERNELS_FOR_NEWTON

    @property
    def heavy(self) -> bool:
        """Whether the work is large enough to repay compiling for an accelerator."""
        m, n = self.rows or 0, self.columns
        passes = 0 if self.quadratic else _PASSES * self.classes * self.fits
        on_the_host = m * n * (min(m, n) + passes) / _HOST_RATE
        return self.kernels * _SECONDS_A_KERNEL < _COMPILING_SHARE * on_the_host

    @property
    def wide(self) -> bool:
        """Whether the span of the rows is far smaller than the columns, and small enough to use."""
        m, n = self.rows, self.columns
        if m is None or self.mesh or self.in_blocks:
            return False
        if self.stored is not None and (self.given_on_device or m * n > _MOST_MADE_DENSE):
            return False
        return n > 2 * m and m * self.classes < SQUARE_LIMIT // 2


@dataclass(frozen=True, kw_only=True)
class Plan:
    shape: ProblemShape
    place: Literal["host", "device", "mesh"]  # where the products with X run
    streamed: bool  # rows are read in blocks for each pass
    gram: bool  # least squares works from X'X
    compress: bool  # a ridge on wide data works in the span of the rows

    def __str__(self) -> str:
        shape = self.shape
        kind = "streamed" if shape.rows is None else "sparse" if shape.stored else "dense"
        if shape.quadratic and shape.ridge and (self.gram or self.compress):
            method = "closed form"
        elif shape.lasso and self.gram:
            method = "the lasso's exact path"
        else:
            method = "Newton's method" if shape.ridge else "proximal Newton"
            method += " on working sets" * shape.screened
        method += " from X'X" * self.gram + " in the span of the rows" * self.compress
        method += "; X is sent in blocks" * shape.in_blocks
        if shape.promoted and self.place != "host":
            method += "; it works in float64, and dtype='float32' is quicker on most cards"
        return f"on the {self.place}: {kind} data, {method}"


def _uses_gram(shape: ProblemShape, streamed: bool) -> bool:
    m, n = shape.rows, shape.columns
    if not shape.quadratic or n >= SQUARE_LIMIT:
        return False
    if m is None or (streamed and shape.stored is not None):
        return True
    if shape.stored is not None:
        return n < min(2 * m, _GRAM_SPARSE)
    if shape.ridge:
        return n <= 2 * m
    repaid = n <= _GRAM_KINKED or shape.fits >= _FITS_THAT_REPAY_GRAM
    return n <= FEW_COEFFICIENTS or (n <= m and repaid)


def _place(shape: ProblemShape) -> Literal["host", "device", "mesh"]:
    if shape.mesh or shape.given_on_device:
        return "mesh" if shape.mesh else "device"
    plain = shape.rows is not None and shape.stored is None and not shape.coupled
    return "device" if plain and shape.accelerator and shape.heavy else "host"


def make_plan(shape: ProblemShape) -> Plan:
    m, sparse = shape.rows, shape.stored is not None
    streamed = m is None or shape.in_blocks or (shape.mesh and sparse)
    gram = _uses_gram(shape, streamed)
    wide = shape.wide and not (sparse and (m or 0) ** 2 * shape.columns > _SPARSE_SPAN)
    return Plan(
        shape=shape,
        place=_place(shape),
        streamed=streamed,
        gram=gram,
        compress=wide and shape.ridge and not gram,
    )
