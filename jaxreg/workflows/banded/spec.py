"""`BandedSpec`: a ridge at given lams for its groups of columns.

The solvers know one lam for each fit. So the groups' lams become the factors of a plain ridge, and
that is fitted at lam 1. If the targets differ in their lams, no one ridge serves them all. Least
squares then solves them together by conjugate gradients, and other families one at a time.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.inference.freedom import degrees_of_freedom, with_bands_per_target
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.penalties.banded import lam_layout
from jaxreg.objective.penalties.grouping import Grouping
from jaxreg.objective.status import Status
from jaxreg.paths.fits import Fits
from jaxreg.paths.regression import Regression
from jaxreg.workflows.banded.least_squares import BandedSquares
from jaxreg.workflows.spec import Spec


def _ridge(groups: Grouping, lams: np.ndarray) -> PenaltyTerm:
    """Return a ridge with the lams as its factors, or with 1s if they vary by target or are 0."""
    if len(lams) == 1 and lams.any():
        return PenaltyTerm(lams[0, groups.member_of])
    return PenaltyTerm(np.ones(len(groups.member_of)))


@dataclass(frozen=True, kw_only=True, eq=False)
class BandedSpec(Spec):
    """A spec that holds the groups' lams. It is to be fitted at `multiplier`."""

    lam_groups: Grouping
    group_lams: np.ndarray  # (1 or targets, groups)
    # If the model is to show a column of lams for each target, this is the number of targets.
    shown_targets: int | None

    @classmethod
    def of(cls, spec: Spec, lams: np.ndarray, shown_targets: int | None = None) -> Self:
        """Return a banded penalty's spec at lams of shape (1 or targets, groups)."""
        assert spec.lam_groups is not None
        if (lams == lams[0]).all():
            lams = lams[:1]
        shared = {field.name: getattr(spec, field.name) for field in fields(Spec)}
        shared["penalty"] = _ridge(spec.lam_groups, lams)
        return cls(**shared, group_lams=lams, shown_targets=shown_targets)

    @property
    def multiplier(self) -> np.ndarray:
        """The lam of shape (1,) that multiplies the groups' lams: 1, or 0 if they are all 0."""
        return np.array([self.group_lams.any()], float)

    @property
    def differs_by_target(self) -> bool:
        return len(self.group_lams) > 1

    @property
    def group_names(self) -> list[str]:
        return [str(name) for name in self.lam_groups.names]

    @property
    def penalty_in_words(self) -> str:
        return f"banded {super().penalty_in_words}"

    def for_targets(self, part: slice) -> Self:
        if not self.differs_by_target:
            return self
        lams = self.group_lams[part]
        return replace(self, penalty=_ridge(self.lam_groups, lams), group_lams=lams)

    def lam_of_model(self, lam: np.ndarray) -> np.ndarray:
        """Return the groups' lams, of shape (groups,) or (groups, targets)."""
        if self.shown_targets is None:
            return self.group_lams[0]
        return np.resize(self.group_lams, (self.shown_targets, self.group_lams.shape[1])).T

    def optima(
        self,
        data: Dataset,
        lams: np.ndarray,
        path: bool = False,
        warm_start: np.ndarray | None = None,
        regression: Regression | None = None,
    ) -> Fits:
        """Return the fit at the groups' lams. `lams` holds only their multiplier."""
        if not self.differs_by_target:
            return super().optima(data, lams, path, warm_start, regression)
        data.check_room(len(lams))
        return self._by_target(data, regression or self.regression(data, path), lams.item())

    def _by_target(self, data: Dataset, regression: Regression, multiplier: float) -> Fits:
        """Fit least squares targets together. Fit the unconverged, or other families, singly."""
        if self.family.quadratic:
            squares = BandedSquares(regression, self.lam_groups.member_of)
            fits = squares.fits(multiplier * self.group_lams)
        else:
            fits = Fits(
                theta=np.zeros((1, data.targets, data.features + 1)),
                residual=np.zeros((1, data.targets)),
                code=np.full((1, data.targets), Status.MAX_STEPS, np.int32),
            )

        for target in np.flatnonzero(fits.code[0]).tolist():
            part = slice(target, target + 1)
            spec = self.for_targets(part)
            alone = spec.optima(data.for_targets(part), multiplier * spec.multiplier[None])
            for field, of_target in zip(fits, alone, strict=True):
                field[:, part] = of_target
        return fits

    def report(self, data: Dataset, fits: Fits, lams: np.ndarray, where: str = "") -> None:
        super().report(data, fits, lams, f" times that of each group{where}")

    def degrees_of_freedom(
        self,
        regression: Regression,
        theta: np.ndarray,
        lams: np.ndarray,
        unique: bool,
        insist: bool,
    ) -> np.ndarray | None:
        """Return for each target the intercept's degrees of freedom, and then each group's."""
        groups = self.lam_groups
        if self.differs_by_target:
            return with_bands_per_target(regression, theta, self.group_lams, groups)
        return degrees_of_freedom(regression, theta, lams, groups, unique=unique, insist=insist)


def at_given_lam(data: Dataset, spec: Spec, lam: np.ndarray) -> tuple[Spec, np.ndarray]:
    """Check the shape of a call's one lam, and move the lams of any groups into the spec.

    The lam that is returned has the shape (1,), or (1, targets) if each target has its own.
    """
    targets_are_separate = spec.family.n_outputs == 1 and not spec.penalty.traits.joint
    target_shape = data.encoding.columns if targets_are_separate else ()
    groups = None if spec.lam_groups is None else len(spec.lam_groups.names)
    layout = lam_layout("lam", lam.shape, target_shape, groups)
    if groups is None:
        return spec, lam[None]

    by_target = lam.reshape(layout).T
    group_lams = np.broadcast_to(by_target, (len(by_target), groups)).copy()
    banded = BandedSpec.of(spec, group_lams, data.targets if lam.ndim > 1 else None)
    return banded, banded.multiplier
