"""`Fitted`: a `Model`, as the other modules of this folder see it.

`model.py` imports those modules, so they cannot import `Model` without a cycle. They annotate their
arguments with these protocols instead. `model.py` says what each attribute means.
"""

from typing import Protocol

import numpy as np

from jaxreg.model.assessment import Assessment
from jaxreg.model.bands import Bands
from jaxreg.model.context import Context
from jaxreg.objective.status import Status


class CrossValidated(Protocol):
    """The attributes of a `CrossValidation` that those modules read."""

    lams: np.ndarray
    mean: np.ndarray
    se: np.ndarray
    lam_min: float | np.ndarray
    metric: str
    method: str
    blend: float

    @property
    def path(self) -> object | None: ...


class Fitted(Protocol):
    """The attributes of a `Model` that those modules read."""

    theta: np.ndarray
    lam: float | np.ndarray
    status: Status
    residual: float
    _context: Context
    _assessment: Assessment

    @property
    def cv(self) -> CrossValidated | None: ...

    @property
    def _bands(self) -> Bands | None: ...
