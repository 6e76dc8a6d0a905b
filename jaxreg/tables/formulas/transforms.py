"""The functions that a saved formula may call, and the code of those that jaxreg supplies.

A "stateful" transform learns something from the training rows, such as a mean or knots, and applies
the same to new rows. formulaic passes it a dict called `_state`. That is empty in training, when
the transform fills it, and is passed back full in prediction.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.extras import require
from jaxreg.tables.formulas import monotone

_ELEMENTWISE = ("abs", "sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos")
_SCALINGS = {"center", "scale", "standardize"}
# B-splines, natural and cyclic cubic splines, orthogonal polynomials, and monotone splines.
_LEARNED_BASES = {"bs", "cr", "cc", "poly", *monotone.SIGNS}

# These learn from the training rows.
STATEFUL = _SCALINGS | _LEARNED_BASES
# These take a df or a degree, which sets how many features they make.
SIZED = _LEARNED_BASES | {"monomials"}
# These need numbers as their data.
NUMERIC_FUNCTIONS = {*_ELEMENTWISE, *(f"np.{name}" for name in _ELEMENTWISE), *STATEFUL, *SIZED}
# I() protects arithmetic from the formula's operators, and C() makes a category.
FUNCTIONS = NUMERIC_FUNCTIONS | {"I", "C"}
# These tell C() how to code the levels.
CONTRASTS = {f"contr.{name}" for name in ("treatment", "sum", "helmert", "diff", "poly")}

# The number of monomials grows combinatorially. This limit stops a slip from filling the memory.
_MAX_MONOMIALS = 20_000
# The step of the central difference for a spline's slope, as a share of the least distance between
# knots. It is near the cube root of float64's eps, which balances truncation against rounding.
_RELATIVE_STEP = 1e-6
_DEFAULT_MONOTONE_DF = 6


@cache
def extra_functions() -> dict[str, Callable[..., object]]:
    """Return, by name, the functions that formulaic lacks or that replace its versions."""
    stateful_transform = require("formulaic.transforms", "formulas").stateful_transform

    functions = {name: getattr(np, name) for name in _ELEMENTWISE}
    for name, sign in monotone.SIGNS.items():
        functions[name] = stateful_transform(_monotone_curve(sign))
    functions["bs"] = stateful_transform(bs)
    functions["monomials"] = monomials
    return functions


def monomials(*columns: ArrayLike, degree: int) -> dict[str, np.ndarray]:
    """Return each product of powers of the columns with a total degree from 1 to `degree`.

    The keys list the powers, so for the columns a and b, "2,1" is a^2 b.
    """
    count = math.comb(len(columns) + max(degree, 0), len(columns)) - 1
    if not 0 < count <= _MAX_MONOMIALS:
        raise ValueError(f"monomials makes 1 to {_MAX_MONOMIALS:,} columns, and not {count:,}.")

    values = np.array(columns, float)  # (columns, rows)
    products = {}
    for total_degree in range(1, degree + 1):
        for chosen in itertools.combinations_with_replacement(range(len(columns)), total_degree):
            powers = np.bincount(chosen, minlength=len(columns))
            name = ",".join(str(power) for power in powers)
            products[name] = (values ** powers[:, None]).prod(axis=0)
    return products


def bs(x: ArrayLike, *args: object, _state: dict[str, float], **options: object) -> object:
    """Return formulaic's B-spline basis, continued along its tangents beyond the training range.

    A cubic end piece would grow quickly out there. The tangents are used only if the state has the
    key "straight". It lacks that key if the formula passes `extrapolation`, and in model files of
    formats 1 and 2, whose end pieces are continued as polynomials by default.
    """
    is_training = not _state
    if is_training and "extrapolation" not in options:
        _state["straight"] = True

    options = {"extrapolation": "extend"} | options
    basis_spline = require("formulaic.transforms", "formulas").basis_spline
    basis_at = partial(basis_spline, _state=_state, **options)
    basis = basis_at(x, *args)

    x = np.asarray(x, float)
    clipped = x.clip(_state["lower_bound"], _state["upper_bound"])
    if not _state.get("straight") or (x == clipped).all():
        return basis

    step = _RELATIVE_STEP * np.diff(np.unique(_state["knots"])).min()
    at_boundary = basis_at(clipped, *args)
    above = basis_at(clipped + step, *args)
    below = basis_at(clipped - step, *args)
    for key in list(basis):
        tangent = at_boundary[key] + (x - clipped) * (above[key] - below[key]) / (2 * step)
        basis[key] = np.where(x == clipped, basis[key], tangent)
    return basis


def _monotone_curve(sign: int) -> Callable[..., object]:
    """Return the function behind `increasing` for a sign of 1, or behind `decreasing` for -1."""

    def curve(
        x: ArrayLike, df: int = _DEFAULT_MONOTONE_DF, *, _state: dict[str, np.ndarray]
    ) -> object:
        return monotone.basis(sign, x, df, _state)

    return curve
