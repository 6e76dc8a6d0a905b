"""Shapes of X on both sides of each threshold, taken from jaxreg's own constants.

A constant does not say what it limits. So each is read in every way that its size allows, and a new
threshold is covered as soon as it has a name.
"""

import importlib
import math
import pkgutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

COMPILED = ("linalg", "design", "objective", "newton", "solvers", "descent")
HOST = ("linalg", "design", "objective", "newton", "paths")

_SMALLEST = 32  # The tiny problems of the other tests cross any threshold below this.
_LONGEST_SIDE = 2**14  # A larger constant limits cells or multiplications, and not a side of X.
_MAX_ROWS = 2**20  # Folds are dealt on the host, so even tracing takes memory for each row.
_NARROW = 20  # columns, where the rows are what is varied
_TALL = 4  # rows for each column, which is past every rule that asks for a tall X
_WIDE = 3  # columns for each row, which is past the rule for the span of the rows
_FEW_ROWS = 60  # A very wide X has no more, so that the span of its rows stays small.
_ROWS_A_COLUMN = 50  # in an X that is given by its number of cells


class Shape(NamedTuple):
    rows: int
    columns: int

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


def _modules(package: str) -> Iterator[object]:
    top = importlib.import_module(f"jaxreg.{package}")
    for found in pkgutil.walk_packages(top.__path__, f"{top.__name__}."):
        yield importlib.import_module(found.name)


def _numbers(module: object) -> Iterator[float]:
    """The values of a module's numeric constants, alone or in tuples."""
    for name, value in vars(module).items():
        parts = value if isinstance(value, tuple) else (value,)
        if name.isupper():
            yield from (part for part in parts if isinstance(part, int | float))


def thresholds(packages: Iterable[str]) -> list[int]:
    modules = [module for package in packages for module in _modules(package)]
    numbers = [number for module in modules for number in _numbers(module)]
    return sorted({int(number) for number in numbers if _SMALLEST <= number < math.inf})


def _readings(threshold: int, step: int) -> list[Shape]:
    """Shapes that lie `step` rows or columns from the threshold, under each reading of it."""
    if threshold <= _LONGEST_SIDE:
        side = threshold + step
        tall = Shape(_TALL * side, side)
        wide = Shape(min(side // _WIDE, _FEW_ROWS), side)
        return [tall, wide, Shape(side, _NARROW)]
    columns = math.isqrt(threshold // _ROWS_A_COLUMN)
    # A rule may or may not count the intercept's column, so each side allows for both.
    width = columns if step > 0 else columns + 1
    by_cells = Shape(threshold // width + step, columns)
    narrow_width = _NARROW if step > 0 else _NARROW + 1
    by_multiplications = Shape(threshold // narrow_width**2 + step, _NARROW)
    return [shape for shape in (by_cells, by_multiplications) if shape.rows <= _MAX_ROWS]


def below(packages: Iterable[str]) -> set[Shape]:
    """Two columns short, so that X is still under the threshold with its intercept."""
    return {shape for threshold in thresholds(packages) for shape in _readings(threshold, -2)}


def above(packages: Iterable[str]) -> set[Shape]:
    return {shape for threshold in thresholds(packages) for shape in _readings(threshold, 1)}


def _kind_and_size(shape: Shape) -> tuple[bool, int, int]:
    return shape.rows > shape.columns, shape.columns, shape.rows


def dealt(shapes: Iterable[Shape], names: Sequence[str], turn: int = 0) -> list[tuple[str, Shape]]:
    """Each shape goes to one name, so that every name meets every kind and size of X.

    Each further `turn` gives it to the next name.
    """
    ordered = sorted(shapes, key=_kind_and_size)
    return [(names[(at + turn) % len(names)], shape) for at, shape in enumerate(ordered)]


def drawn(choices: Iterable[T], *seed: object) -> T:
    """One of the choices, always the same for the same seed."""
    listed = list(choices)
    rng = np.random.default_rng(zlib.crc32(repr(seed).encode()))
    return listed[rng.integers(len(listed))]
