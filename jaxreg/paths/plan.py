"""The route that a fit takes, chosen from its sizes, its structure and the platform."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxreg.linalg.arrays import SQUARE_LIMIT

# Rough times on a CPU core, in nanoseconds. Only their ratios matter.
_BLAS_FLOP = 0.04
_FACTOR_FLOP = 0.1
_SPARSE_ENTRY = 1.0  # one stored entry in one product
_READ_ENTRY = 2.0  # fetching a dense entry for a pass, whatever the number of lanes
_LOSS_ENTRY = 20.0  # the loss and its gradient at one linear predictor
_ITERATION = 1e6  # Python's share of a Newton iteration
_LANE = 3e4  # and of each lane in it

# Least squares on X'X has nothing to gain from screening below this size, and others little.
_FEW_COEFFICIENTS = 128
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
    given_on_device: bool = False
    mesh: bool = False
    accelerator: bool = False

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
        if m is None or self.mesh:
            return False
        return n > 2 * m and m * self.classes < SQUARE_LIMIT // 2 and m * n <= self._most_cells

    @property
    def _most_cells(self) -> float:
        return float("inf") if self.stored is None else 2**26  # it is made dense: 512 MB


class Pace(NamedTuple):
    """A segment of the path has so many knots, a stride apart. The lams between come after."""

    knots: int
    stride: int
    widest: float  # the largest ratio between its lams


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
            return f"on the {self.place}: {kind} data, the lasso's exact path from X'X"
        else:
            method = "Newton's method" if outline.smooth else "proximal Newton"
        method += " from X'X" * self.gram + " in the span of the rows" * self.compress
        return f"on the {self.place}: {kind} data, {method}" + " on working sets" * self.screen

    # The rest is decided as the path goes, from the size of the working set.

    @property
    def single(self) -> bool:
        return self.outline.fits == 1

    def pass_time(self, size: int, lanes: int) -> float:
        """One Newton iteration for so many lams, on a working set of `size` coefficients."""
        m, classes = self.outline.rows or 10**6, self.outline.classes
        columns, python = min(size, self.outline.columns), _ITERATION + lanes * _LANE
        steps = lanes * 6 * size**2 * _FACTOR_FLOP
        if self.gram:
            return python + steps
        if self.outline.stored is not None and not self.streamed:
            # The columns in use are the fuller ones.
            entries = self.outline.stored * (columns / max(self.outline.columns, 1)) ** 0.25
            return python + lanes * classes * (2 * entries * _SPARSE_ENTRY + m * _LOSS_ENTRY)
        each = classes * m * (4 * columns * _BLAS_FLOP + _LOSS_ENTRY)
        return python + m * columns * _READ_ENTRY + lanes * each + steps

    def hessian_time(self, size: int) -> float:
        m = 0 if self.gram else self.outline.rows or 10**6
        factor = _ITERATION / 2 + size**3 * _FACTOR_FLOP + 10 * size**2
        if self.outline.stored is not None and self.outline.classes == 1 and m:
            row = min(self.outline.stored / m, size)
            return factor + m * min(5 * row**2 * _SPARSE_ENTRY, size**2 * _BLAS_FLOP)
        return factor + m * size * (size * _BLAS_FLOP + 2 * _READ_ENTRY)

    def hessian_price(self, size: int, lanes: int) -> float:
        """What a new Hessian costs, in iterations."""
        return self.hessian_time(size) / self.pass_time(size, lanes)

    def pace(self, size: int) -> Pace:
        """More lams share a pass and a Hessian, but start further from their answers."""
        smooth, classes = self.outline.smooth, self.outline.classes
        if self.gram:
            return Pace(*KNOB["g0" if self.own_hessians(size) else "g1"], widest=float("inf"))
        if self.own_hessians(size):
            return Pace(*KNOB["own"], float("inf"))
        if self.streamed:
            return Pace(knots=16, stride=1, widest=30)
        if classes == 1 and ((self.outline.rows or 0) * self.outline.columns > 2**22 or self.place != "host"):
            return Pace(*KNOB.get("rp", (8, 4)), widest=KNOB.get("rw", 1e3)) if smooth else Pace(*KNOB.get("rp1", (16, 1)), 5)
        if classes > 1:
            k, s = KNOB["m2" if smooth else "m1"]
            return Pace(knots=max(k // classes, 1), stride=s, widest=(KNOB.get("w2", 30) if smooth else KNOB.get("w1", 3)))
        return Pace(*KNOB["p2" if smooth else "p1"], (KNOB.get("w2", 30) if smooth else KNOB.get("w1", 3)))

    def batches_in_a_pass(self, size: int) -> int:
        """A stream is read once for all the batches whose Hessians fit in memory."""
        return max(2 * SQUARE_LIMIT**2 // size**2, 2) if self.streamed and not self.gram else 1

    def rotates(self, size: int) -> bool:
        """Whether an eigendecomposition, which makes one Hessian exact in lam, is worth its time."""
        return 6 * size**3 * _FACTOR_FLOP < KNOB.get("rot", 3) * self.pass_time(size, 8)

    def own_hessians(self, size: int) -> bool:
        """Whether a Hessian for each lane in each iteration costs less than sharing one would."""
        outline = self.outline
        if self.gram:
            return size <= 24
        width = outline.classes * min(size, outline.columns + 1)
        rows = outline.rows
        return rows is not None and not self.streamed and size <= 64 and rows * width**2 <= 2e6

    def factors(self, size: int) -> bool:
        """Whether to factor the Hessian, or only to multiply by it."""
        if self.gram or self.streamed or size <= 2 * _FEW_COEFFICIENTS:
            return True
        if self.outline.stored is not None and self.outline.classes == 1:
            return not self.outline.smooth and size <= 1500
        return size <= min(SQUARE_LIMIT, 1024 if self.outline.classes > 32 else SQUARE_LIMIT)


KNOB = {"own": (13, 8), "g0": (128, 1), "g1": (8, 1), "p1": (8, 1), "p2": (4, 4), "m1": (32, 1), "m2": (32, 3), "sparse": 512}


def _uses_gram(outline: Outline) -> bool:
    m, n = outline.rows, outline.columns
    if not outline.quadratic or m is None:
        return outline.quadratic
    if outline.stored is not None:
        return outline.mesh or n < min(2 * m, 512)
    if outline.smooth:
        return n <= 2 * m and n < SQUARE_LIMIT
    return n <= max(min(m, 1024), _FEW_COEFFICIENTS)


def _place(outline: Outline) -> Literal["host", "device", "mesh"]:
    if outline.mesh:
        return "mesh"
    if outline.rows is None or outline.stored is not None:
        return "host"
    large = outline.accelerator and outline.heavy
    return "device" if outline.given_on_device or large else "host"


def make_plan(outline: Outline) -> Plan:
    m, n, gram = outline.rows, outline.columns, _uses_gram(outline)
    streamed = m is None or (outline.mesh and outline.stored is not None)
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
