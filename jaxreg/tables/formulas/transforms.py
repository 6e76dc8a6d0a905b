"""The functions that a formula may call, if its model is to be saved."""

import itertools
import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.extras import require
from jaxreg.tables.formulas import monotone

ELEMENTWISE = ("abs", "sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos")
_OF_FORMULAIC = ("I", "C", "center", "scale", "standardize", "poly", "cr", "cc")
FUNCTIONS = {*ELEMENTWISE, *_OF_FORMULAIC, "bs", "monomials", *monotone.SIGNS}
FUNCTIONS |= {f"np.{name}" for name in ELEMENTWISE}
CONTRASTS = {f"contr.{name}" for name in ("treatment", "sum", "helmert", "diff", "poly")}
SIZED = {"bs", "cr", "cc", "poly", "monomials", *monotone.SIGNS}  # these take a df or a degree
STATEFUL = {"center", "scale", "standardize", *SIZED} - {"monomials"}  # these learn from the rows
_MOST_MONOMIALS = 20_000
_STEP = 1e-6  # for a spline's slope at an end, as a share of the least distance between knots


def monomials(*columns: ArrayLike, degree: int) -> dict[str, np.ndarray]:
    """Every product of powers of the columns up to that total degree, named by the powers."""
    count = math.comb(len(columns) + max(degree, 0), len(columns)) - 1
    if not 0 < count <= _MOST_MONOMIALS:
        raise ValueError(f"monomials makes 1 to {_MOST_MONOMIALS:,} columns, and not {count:,}.")
    values, made = np.array(columns, float), {}
    for total in range(1, degree + 1):
        for chosen in itertools.combinations_with_replacement(range(len(columns)), total):
            powers = np.bincount(chosen, minlength=len(columns))
            made[",".join(map(str, powers))] = (values ** powers[:, None]).prod(0)
    return made


@cache
def added() -> dict[str, Callable[..., object]]:
    """Those that formulaic lacks, or that differ from its own."""
    theirs = require("formulaic.transforms", "formulas")

    @theirs.stateful_transform
    def bs(x: ArrayLike, *args: object, _state: dict[str, float], **given: object) -> object:
        """It goes on straight past its training range. In formats 1 and 2 its end pieces go on."""
        if not _state and "extrapolation" not in given:
            _state["straight"] = True
        options = {"extrapolation": "extend"} | given
        at = partial(theirs.basis_spline, _state=_state, **options)
        basis, x = at(x, *args), np.asarray(x, float)
        end = x.clip(_state["lower_bound"], _state["upper_bound"])
        if _state.get("straight") and (x != end).any():
            step = _STEP * np.diff(np.unique(_state["knots"])).min()
            here, above, below = (at(end + shift, *args) for shift in (0, step, -step))
            for key in list(basis):
                line = here[key] + (x - end) * (above[key] - below[key]) / (2 * step)
                basis[key] = np.where(x == end, basis[key], line)
        return basis

    def curve(sign: int) -> Callable[..., object]:
        def of(x: ArrayLike, df: int = 6, *, _state: dict[str, np.ndarray]) -> object:
            return monotone.basis(sign, x, df, _state)

        return theirs.stateful_transform(of)

    own = {name: curve(sign) for name, sign in monotone.SIGNS.items()}
    own |= {"bs": bs, "monomials": monomials}
    return {name: getattr(np, name) for name in ELEMENTWISE} | own
