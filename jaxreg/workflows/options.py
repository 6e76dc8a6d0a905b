"""`Options`: the keywords that `fit`, `fit_path`, `fit_cv` and `resample` share, as given."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from jax.sharding import Mesh
from numpy.typing import DTypeLike

from jaxreg.data.devices import DeviceChoice
from jaxreg.data.inputs import PerRow
from jaxreg.data.weighting import check_kind
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty

# The arguments beside y that have a value for each row, or name a column that does.
_PER_ROW = ("weights", "offset", "groups", "exposure", "strata", "entry")


@dataclass(frozen=True, kw_only=True)
class Options:
    """`jaxreg/parameters.py` says what each means. Only `reading.py` and its helpers use them."""

    family: str | BaseFamily
    penalty: str | BasePenalty
    formula: str | None
    intercept: bool
    standardize: bool | None
    weights: PerRow
    weight_kind: str | None
    offset: PerRow
    exposure: PerRow
    strata: PerRow
    entry: PerRow
    groups: PerRow = None  # `fit_path` has no use for them.
    dtype: DTypeLike | None
    device: DeviceChoice
    mesh: Mesh | None
    tol: float | None
    max_steps: int | None

    @classmethod
    def of(cls, arguments: Mapping[str, object]) -> Self:
        """Pick the shared keywords from all the arguments of a call, as `locals()` gives them."""
        names = [field.name for field in fields(cls) if field.name in arguments]
        return cls(**{name: arguments[name] for name in names})  # type: ignore[arg-type]

    @property
    def per_row(self) -> dict[str, PerRow]:
        """The arguments that have a value for each row, by name. The weights come first."""
        return {name: getattr(self, name) for name in _PER_ROW}

    def with_per_row(self, values: list[PerRow]) -> Self:
        """Return the options with those arguments replaced, in the order of `per_row`."""
        return replace(self, **dict(zip(_PER_ROW, values, strict=True)))  # type: ignore[arg-type]

    def check(self) -> None:
        """Refuse settings that are wrong whatever the data are."""
        dtype = np.dtype(self.dtype)
        if dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float64 or float32; got {dtype}.")
        tol_is_valid = self.tol is None or self.tol > 0
        steps_are_valid = self.max_steps is None or self.max_steps >= 1
        if not (tol_is_valid and steps_are_valid):
            raise ValueError(
                f"tol must be above 0 and max_steps 1 or more; got {self.tol}, {self.max_steps}."
            )
        check_kind(self.weight_kind)
