"""The route that a fit takes, chosen from its sizes, its structure and the platform."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.objective.penalties import BoundPenalty

# Rough times on a CPU core, in nanoseconds. Only their ratios matter.
_BLAS_FLOP = 0.04
_FACTOR_FLOP = 0.1
_SPARSE_ENTRY = 1.0  # one stored entry in one product
_READ_ENTRY = 2.0  # fetching a dense entry for a pass, whatever the number of lanes
_LOSS_ENTRY = 20.0  # the loss and its gradient at one linear predictor
_ITERATION = 1e6  # Python's share of a Newton iteration
_LANE = 3e4  # and of each lane in it

# Below this size, screening has little to gain.
_FEW_COEFFICIENTS = 128
# Up to so many coefficients, and so many multiplications, each lane has its own Hessian.
_OWN_SIZE, _OWN_FLOPS = 64, 2e6
_SLOW_TO_READ = 2**22  # with more cells than this, reading X is most of a pass's time
_STREAM_ROWS = 10**6  # what a stream is taken to hold
# So much work on the host (in nanoseconds) repays compiling for an accelerator.
_WORTH_COMPILING = 1e10


@dataclass(frozen=True, kw_only=True)
class Outline:
    """All that the plan may know of a problem."""

    rows: int | None  # None for a stream
    columns: int
    stored: int | None = None  # the entries of a sparse matrix
    classes: int = 1
    fits: int = 1  # lams, times targets, times folds
    quadratic: bool = False
    smooth: bool = True
    lasso: bool = False  # the penalty is L1 alone, with no bounds
    general: bool = False  # the penalty is no elastic net
    convex: bool = True
    coupled: bool = False  # the loss is no sum over rows
    given_on_device: bool = False  # X lies there, or the caller has named a device
    in_blocks: bool = False  # X goes to that device a block at a time, for each pass
    promoted: bool = False  # from float32 to float64
    mesh: bool = False
    accelerator: bool = False  # one with fast float64 and room for X is there to be chosen

    def under(self, penalty: BoundPenalty) -> "Outline":
        pure = penalty.separable and not (penalty.bounded or penalty.curvature(1.0).any())
        return replace(
            self,
            smooth=penalty.smooth,
            lasso=pure and penalty.selects,
            general=not penalty.separable,
            convex=penalty.convex,
        )

    @property
    def coefficients(self) -> int:
        return self.classes * (self.columns + 1)

    @property
    def heavy(self) -> bool:
        """Whether the work is large enough to repay compiling for an accelerator."""
        m, n = self.rows or 0, self.columns
        passes = 0 if self.quadratic else 20 * self.classes * self.fits
        return m * n * (min(m, n) + passes) * _BLAS_FLOP > _WORTH_COMPILING

    @property
    def wide(self) -> bool:
        """Whether the span of the rows is far smaller than the columns, and small enough to use."""
        m, n = self.rows, self.columns
        if m is None or self.mesh or self.in_blocks:
            return False
        if self.stored is not None and self.given_on_device:  # the span is found on the host
            return False
        return n > 2 * m and m * self.classes < SQUARE_LIMIT // 2 and m * n <= self._most_cells

    @property
    def _most_cells(self) -> float:
        return float("inf") if self.stored is None else 2**26  # it is made dense: 512 MB


class Pace(NamedTuple):
    """A segment of the path has so many knots, a stride apart. The lams between come after."""

    knots: int
    stride: int
    order: int  # how many neighbours a start is interpolated from
    widest: float = float("inf")  # the largest ratio between its lams


@dataclass(frozen=True, kw_only=True)
class Plan:
    outline: Outline
    place: Literal["host", "device", "mesh"]  # where the products with X run
    streamed: bool  # rows are read in blocks, and a pass is so slow that all lams share it
    gram: bool  # least squares works from X'X
    compress: bool  # a smooth penalty on wide data works in the span of the rows
    screen: bool  # only a working set of columns is fitted

    def __str__(self) -> str:
        outline = self.outline
        kind = "streamed" if outline.rows is None else "sparse" if outline.stored else "dense"
        if outline.quadratic and outline.smooth and (self.gram or self.compress):
            method = "closed form"
        elif outline.lasso and self.gram:
            method = "the lasso's exact path"
        else:
            method = "Newton's method" if outline.smooth else "proximal Newton"
            method += " on working sets" * self.screen
        method += " from X'X" * self.gram + " in the span of the rows" * self.compress
        method += "; X is sent in blocks" * outline.in_blocks
        if outline.promoted and self.place != "host":
            method += "; it works in float64, and dtype='float32' is quicker on most cards"
        return f"on the {self.place}: {kind} data, {method}"

    # The rest is decided as the path goes, from the size of the working set.

    def own_hessians(self, size: int) -> bool:
        """Whether a Hessian for each lane in each iteration costs less than sharing one would."""
        outline = self.outline
        if outline.general or outline.coupled:
            return False
        if self.gram:
            return size <= _OWN_SIZE // 2
        if outline.rows is None or self.streamed:
            return False
        width = outline.classes * min(size, outline.columns + 1)
        return size <= _OWN_SIZE and outline.rows * width**2 <= _OWN_FLOPS

    def factors(self, size: int) -> bool:
        """Whether to factor a shared Hessian, or only to multiply by each lane's own."""
        if self.gram or self.streamed or size <= 2 * _FEW_COEFFICIENTS:
            return True
        # Products are cheap beside a factorization for sparse data, and for very many classes.
        if self.outline.stored is not None and self.outline.classes == 1:
            return not self.outline.smooth and size <= SQUARE_LIMIT // 2
        return size <= (SQUARE_LIMIT // 4 if self.outline.classes > 32 else SQUARE_LIMIT)

    def rotates(self, size: int) -> bool:
        """Whether an eigendecomposition, which makes one Hessian exact in lam, repays its time."""
        return self.outline.fits > 1 and 2 * size**3 * _FACTOR_FLOP < self._pass_time(size, 8)

    def pace(self, size: int) -> Pace:
        """More lams share a pass and a Hessian, but start further from their answers."""
        outline, smooth = self.outline, self.outline.smooth
        order = 6 if smooth else 2  # a path with kinks is no better known from more neighbours
        if not outline.convex:  # each answer is defined by the last
            return Pace(knots=1, stride=1, order=1)
        if self.gram:
            return Pace(knots=128 if self.own_hessians(size) else 8, stride=1, order=order)
        if self.own_hessians(size):
            return Pace(knots=7, stride=16, order=order)
        if self.streamed:
            return Pace(knots=16, stride=1, order=order, widest=30)
        cells = 4 * outline.stored if outline.stored else (outline.rows or 0) * outline.columns
        lanes = 16 if cells > _SLOW_TO_READ or self.place != "host" else 8
        if outline.classes > 1:  # the classes already share the pass
            knots = max((4 if smooth else 6) * lanes // outline.classes, 2)
            return Pace(
                knots=knots, stride=3 if smooth else 1, order=order, widest=30 if smooth else 3
            )
        if smooth:
            return Pace(knots=lanes // 2, stride=4, order=8, widest=lanes**2)
        return Pace(knots=lanes, stride=1, order=order, widest=2 + lanes / 5)

    def batches_in_a_pass(self, size: int) -> int:
        """A stream is read once for all the batches whose Hessians fit in memory."""
        shared = self.streamed and not self.gram and self.outline.convex
        return max(2 * SQUARE_LIMIT**2 // size**2, 2) if shared else 1

    def hessian_price(self, size: int, lanes: int) -> float:
        """What a new Hessian costs, in iterations."""
        outline, m = self.outline, 0 if self.gram else self.outline.rows or _STREAM_ROWS
        row = size * (size * _BLAS_FLOP + 2 * _READ_ENTRY)
        if outline.stored is not None and outline.classes == 1 and m:
            row = min(row, 5 * (outline.stored / m) ** 2 * _SPARSE_ENTRY)
        factor = _ITERATION / 2 + size**2 * (size * _FACTOR_FLOP + 5 * _READ_ENTRY)
        return (m * row + factor) / self._pass_time(size, lanes)

    def _pass_time(self, size: int, lanes: int) -> float:
        """One Newton iteration for so many lams."""
        outline, m = self.outline, 0 if self.gram else self.outline.rows or _STREAM_ROWS
        columns = min(size, outline.columns)
        shared, products = m * columns * _READ_ENTRY, 4 * m * columns * _BLAS_FLOP
        if outline.stored is not None and not self.streamed and m:
            # The columns in use are the fuller ones.
            in_use = outline.stored * (columns / max(outline.columns, 1)) ** 0.25
            shared, products = 0, 2 * in_use * _SPARSE_ENTRY
        each = _LANE + outline.classes * (products + m * _LOSS_ENTRY) + 6 * size**2 * _FACTOR_FLOP
        return _ITERATION + shared + lanes * each


def _uses_gram(outline: Outline) -> bool:
    m, n = outline.rows, outline.columns
    if not outline.quadratic or m is None:
        return outline.quadratic
    if outline.stored is not None:
        return outline.mesh or outline.in_blocks or n < min(2 * m, 512)
    if outline.smooth:
        return n <= 2 * m and n < SQUARE_LIMIT
    return n <= max(min(m, 1024), _FEW_COEFFICIENTS)


def _place(outline: Outline) -> Literal["host", "device", "mesh"]:
    if outline.mesh:
        return "mesh"
    if outline.given_on_device:
        return "device"
    if outline.rows is None or outline.stored is not None or outline.coupled:
        return "host"
    return "device" if outline.accelerator and outline.heavy else "host"


def make_plan(outline: Outline) -> Plan:
    m, n, gram = outline.rows, outline.columns, _uses_gram(outline)
    streamed = m is None or outline.in_blocks or (outline.mesh and outline.stored is not None)
    if m is not None and outline.in_blocks and outline.coefficients > SQUARE_LIMIT:
        raise ValueError(
            f"The device has no room for X, of {m:,} x {n:,}, and in blocks it takes up to "
            f"{SQUARE_LIMIT:,} coefficients; this model has {outline.coefficients:,}. "
            "Leave out device, to fit on the host."
        )
    if streamed and outline.coefficients > SQUARE_LIMIT:
        raise ValueError(
            f"Streams, and sparse matrices with mesh=, take up to {SQUARE_LIMIT:,} "
            f"coefficients in one process; this model has {outline.coefficients:,}. "
            "Pass a SciPy sparse matrix with no mesh."
        )
    place = _place(outline)
    # For a sparse matrix with many rows, conjugate gradients are far quicker than a QR.
    wide = outline.wide and (outline.stored is None or (m or 0) ** 2 * n <= 2**30)
    many = outline.coefficients > _FEW_COEFFICIENTS
    return Plan(
        outline=outline,
        place=place,
        streamed=streamed,
        gram=gram,
        compress=wide and outline.smooth and not gram,
        screen=many and not outline.smooth and (gram or not streamed),
    )
