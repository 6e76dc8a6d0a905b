"""The functions that a formula may call, if its model is to be saved."""

import itertools
import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.extras import require
from jaxreg.objective.notices import warn

ELEMENTWISE = ("abs", "sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos")
_OF_FORMULAIC = ("I", "C", "center", "scale", "standardize", "poly", "cr", "cc")
FUNCTIONS = {*ELEMENTWISE, *_OF_FORMULAIC, "bs", "monomials"}
FUNCTIONS |= {f"np.{name}" for name in ELEMENTWISE}
CONTRASTS = {f"contr.{name}" for name in ("treatment", "sum", "helmert", "diff", "poly")}
_MOST_MONOMIALS = 20_000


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
        """As in R, a spline goes on beyond its training range, with a warning."""
        options = {"extrapolation": "extend"} | given
        basis = theirs.basis_spline(x, *args, _state=_state, **options)
        low, high, x = _state["lower_bound"], _state["upper_bound"], np.asarray(x)
        if "extrapolation" not in given and ((x < low) | (x > high)).any():
            warn(
                f"Some values lie outside the range of a spline, {low:.4g} to {high:.4g}, and are "
                "extrapolated. To hold it level there, write bs(..., extrapolation='clip').",
                UserWarning,
            )
        return basis

    return {name: getattr(np, name) for name in ELEMENTWISE} | {"bs": bs, "monomials": monomials}
