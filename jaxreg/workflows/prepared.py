"""One call's checked data and options, ready to be fitted at any lams and with any row weights."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jax.sharding import Mesh
from numpy.typing import DTypeLike

from jaxreg.design.moments import Moments
from jaxreg.design.protocol import Design
from jaxreg.design.standardization import Standardization
from jaxreg.inference.separation import separating_columns
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty, PenaltyTerm
from jaxreg.objective.penalties.elastic import unbounded
from jaxreg.objective.penalties.grouping import Grouping
from jaxreg.objective.status import Tolerances
from jaxreg.paths.banded import BandedSquares
from jaxreg.paths.fits import Fits
from jaxreg.paths.optimum import optimum
from jaxreg.paths.plan import Plan, make_plan
from jaxreg.paths.regression import ExplicitRows, Regression
from jaxreg.wording import argument
from jaxreg.workflows.data import cluster, inputs, placement
from jaxreg.workflows.data.devices import DeviceChoice
from jaxreg.workflows.data.encoding import Encoding
from jaxreg.workflows.data.groups import Groups
from jaxreg.workflows.data.inputs import Batch, Features, PerRow, Targets
from jaxreg.workflows.data.roles import Roles
from jaxreg.workflows.data.sources import Source
from jaxreg.workflows.data.weighting import Weighting, WeightSums, are_repeats
from jaxreg.workflows.results import outcomes

# A fit that is only scored stops so many times sooner. Its last step then mends most of the rest.
_SCORE_SLACK = 150.0
# A fit holds its answers so many times over, and so many numbers for each column, however empty.
_COPIES_OF_THETA, _NUMBERS_A_COLUMN = 4, 10


class NoFiniteFit(ValueError):
    """The rows lack a class, a count above 0 or an event."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords that the three fit calls share."""

    family: str | BaseFamily
    penalty: str | BasePenalty
    weights: PerRow
    offset: PerRow
    intercept: bool
    standardize: bool | None  # None scales the columns that are no indicators
    dtype: DTypeLike | None
    device: DeviceChoice
    mesh: Mesh | None
    tol: float | None
    max_steps: int | None
    formula: str | None
    groups: PerRow = None
    weight_kind: str | None = None
    exposure: PerRow = None
    strata: PerRow = None
    entry: PerRow = None


@dataclass(kw_only=True)
class PreparedFit:
    source: Source
    encoding: Encoding
    penalty: PenaltyTerm  # before standardizing
    options: Options
    mesh: Mesh | None
    plan: Plan
    given: tuple[Features, Targets]  # X and y before they became numbers
    roles: Roles
    scored_only: bool = False  # as a fold is, which needs fewer digits
    parent: "PreparedFit | None" = None  # the fit whose X this one shares
    whole: "PreparedFit | None" = None  # the fit to all the rows, for a fold or a draw
    excluded: np.ndarray  # for each column, whether an infinite factor holds it at 0
    never_compared: np.ndarray | bool = False  # or whether Cox's risk sets say nothing of it
    bands: Grouping | None = None  # under `Banded`
    band_lams: np.ndarray | None = None  # see `at_bands`
    has_quiet_targets: bool = False  # whether some fold has no finite fit for one of many targets

    @property
    def family(self) -> BaseFamily:
        return self.encoding.family

    @property
    def targets(self) -> int:
        return self.encoding.targets

    @property
    def has_gaps(self) -> bool:
        """Whether X holds filled numbers, which other rows would fill otherwise."""
        return self.encoding.schema is not None and self.encoding.schema.has_gaps

    @property
    def eps(self) -> float:
        return float(np.finfo(self.encoding.dtype).eps)

    @cached_property
    def design(self) -> Design:
        if self.parent is None or self.source.resident is None:
            return placement.place(self.source, self.family, self.plan, self.mesh)
        return placement.reweighted(self.parent.design, self.source.resident.weights, self.mesh)

    def _explicit(self, scaling: Standardization) -> ExplicitRows:
        assert self.source.resident is not None
        return placement.explicit_rows(self.source.resident, self.family, scaling)

    @cached_property
    def moments(self) -> Moments:
        return self.checked(self.design.moments(self.plan.gram, self.family.saturates))

    def checked(self, moments: Moments) -> Moments:
        """The moments show bad values without a pass of their own."""
        n, batch, info = self.encoding.features, self.source.resident, np.finfo(self.encoding.dtype)
        variance = moments.second / moments.weight
        bad = ~(variance <= info.max) | ((variance < info.tiny / info.eps) & (moments.first != 0))
        if bad.any():
            if batch is not None:
                cluster.together(self.mesh, lambda: inputs.check_finite(batch.X, batch.position))
            at = int(bad.argmax())
            raise ValueError(
                f"{f'Column {at} of X' if at < n else 'y'} is too large or too small to square in "
                f"{info.dtype}. Rescale it."
            )
        if not (self.family.shift_invariant or self.family.name == "custom"):
            self._check_means(np.asarray(moments.mean[n:]))
        return moments

    def target_name(self, target: int) -> str:
        """As the subject of a message."""
        if self.targets == 1:
            return argument("y")
        names = self.roles.target
        if isinstance(names, list):
            return f"The target {names[target]!r}"
        return f"Column {target} of y"

    def _check_means(self, mean: np.ndarray) -> None:
        """A mean of y at the edge of its range has no finite intercept."""
        if self.family.couples_rows and (mean <= 0).any():
            raise NoFiniteFit(
                "There are no events to learn from: every time is censored. The event must be 1 in "
                "some rows, and in some of each training fold."
            )
        if self.encoding.classes is not None:
            self._check_classes(self.encoding.classes, mean)
        elif (mean <= 0).any() and self.options.intercept:
            raise NoFiniteFit(
                f"{self.target_name(int(mean.argmin()))} is all zero, so the {self.family.name} "
                "family has no finite fit. It needs at least one count above 0."
            )

    def _check_classes(self, classes: np.ndarray, shares: np.ndarray) -> None:
        at_edge = (shares <= 0) | (shares >= 1)
        if not at_edge.any():
            return
        first = int(at_edge.argmax())
        place = shares.argmin() if self.family.n_outputs > 1 else int(shares[first] <= 0)
        absent = classes[place].item()
        cause = f"The class {absent!r} has no rows to train on."
        if self.targets > 1:
            cause = f"{self.target_name(first)} has no rows of the class {absent!r}."
        raise NoFiniteFit(
            f"{cause} Each target and each training fold needs more than one class: "
            "use other folds, or merge or drop the class."
        )

    def reweighted(self, source: Source, moments: Moments | None = None) -> "PreparedFit":
        """The fit with other weights on the same rows. X is neither copied nor sent again."""
        old, new = self.source.resident, source.resident
        if new is not None and self.family.couples_rows:  # its risk sets hold only the rows in use
            source = Source.of(new := new.pick(np.flatnonzero(new.weights)))
        same_rows = old is not None and new is not None and new.X is old.X and new.y is old.y
        shared = same_rows and not self.plan.streamed
        parent, whole = self if shared else None, self.whole or self
        fit = replace(self, source=source, scored_only=True, parent=parent, whole=whole)
        if moments is not None:
            fit.moments = fit.checked(moments)
        return fit

    @cached_property
    def groups(self) -> Groups | None:
        if self.options.groups is None:
            return None
        if cluster.spans_processes(self.mesh):
            raise ValueError("Only folds can group rows across machines. Leave out groups or mesh.")
        position = np.concatenate([batch.position for batch in self.source.batches()])
        return Groups.labelled(self.options.groups, position, self.given[0])

    def with_family(self, family: BaseFamily) -> "PreparedFit":
        """One that differs only in a parameter, and so shares all that is known of the rows."""
        fit = replace(self, encoding=replace(self.encoding, family=family))
        fit.design, fit.moments = self.design, self.moments
        return fit

    def for_targets(self, part: slice) -> "PreparedFit":
        def narrowed(batch: Batch) -> Batch:
            shared = batch.offset is None or batch.offset.shape[1] == 1
            offset = batch.offset if shared else np.asarray(batch.offset)[:, part]
            return batch._replace(y=batch.y[:, part], offset=offset)

        encoding = replace(self.encoding, columns=(len(range(self.targets)[part]),))
        fit = replace(self, source=self.source.map(narrowed), encoding=encoding, parent=None)
        return fit._with_bands(np.asarray(self.band_lams)[part]) if self.has_own_bands else fit

    def _with_bands(self, lams: np.ndarray) -> "PreparedFit":
        assert self.bands is not None
        shared = len(lams) == 1 and lams.any()
        factors = lams[0, self.bands.member_of] if shared else np.ones(self.encoding.features)
        return replace(self, penalty=PenaltyTerm(factors), band_lams=lams)

    def at_bands(self, lams: np.ndarray) -> "PreparedFit":
        """With lams of shape (1 or targets, groups). It is then to be fitted at `band_scale`."""
        fit = self._with_bands(lams[:1] if (lams == lams[0]).all() else lams)
        fit.design, fit.moments = self.design, self.moments
        return fit

    @property
    def band_scale(self) -> np.ndarray:
        """What multiplies the groups' lams: 1, or 0 if they are all 0."""
        return np.array([np.any(self.band_lams)], float)

    @property
    def has_own_bands(self) -> bool:
        """Whether the targets differ in the groups' lams, which are then not in `penalty`."""
        return self.band_lams is not None and len(self.band_lams) > 1

    def without_penalty(self) -> "PreparedFit":
        """To be fitted at lam 0. It has no bounds either, and shares what is known of the rows."""
        penalty = PenaltyTerm(l2=np.ones(self.encoding.features))
        plan = replace(make_plan(self.plan.shape.under(penalty)), gram=self.plan.gram)
        fit = replace(self, penalty=penalty, plan=plan, bands=None, band_lams=None)
        fit.design, fit.moments = self.design, self.moments
        return fit

    @cached_property
    def weight_sums(self) -> WeightSums:
        return WeightSums.added(cluster.gather(self.mesh, self.source.weight_sums()))

    @cached_property
    def weighting(self) -> Weighting | None:
        """None if nobody has said what whole weights mean."""
        return Weighting.of(self.options.weight_kind, self.weight_sums, self.family)

    @cached_property
    def family_on_rows(self) -> BaseFamily:
        batch = self.source.resident
        return self.family if batch is None else self.family_on(batch)

    def family_on(self, batch: Batch) -> BaseFamily:
        """For some of the rows, each with its own weight times how often it is drawn."""
        given = (self.whole or self).source.resident
        if not self.family.couples_rows or given is None:
            return self.family.for_rows(batch.y, batch.weights)
        copies = batch.weights
        if not are_repeats(self.options.weight_kind, given.weights):
            copies = copies / given.weights[given.position.searchsorted(batch.position)]
        return self.family.for_rows(batch.y, batch.weights, copies.round())

    @cached_property
    def sd(self) -> np.ndarray:
        return np.sqrt(self.moments.variance[: self.encoding.features])

    @cached_property
    def standardized(self) -> np.ndarray:
        """For each column, whether it is penalized as if it had unit sd."""
        if self.whole is not None:
            return self.whole.standardized
        n, asked = self.encoding.features, self.options.standardize
        if asked is not None:
            return np.full(n, asked)
        return ~np.asarray(self.moments.are_indicators(n, self.eps))

    def tolerances(self, path: bool) -> Tolerances:
        return Tolerances.of(self.encoding.dtype, path, self.options.tol, self.options.max_steps)

    def slack(self, scored_only: bool) -> float:
        """What multiplies the tolerances. float32's are already as loose as a score allows."""
        return _SCORE_SLACK if scored_only and self.encoding.dtype == np.float64 else 1.0

    def held(self, unpenalized: bool) -> np.ndarray:
        """The columns that stay at 0: those excluded, and base levels where a penalty is absent."""
        held, schema = self.excluded | self.never_compared, self.encoding.schema
        if schema is not None:
            free = unbounded(self.penalty) & (unpenalized | ~self.penalty.penalized)
            # An excluded level is the base already, so its category has none to spare.
            free = free & ~self.excluded
            present = (self.sd > 0) & np.logical_not(self.never_compared)
            held[schema.spare_features(np.asarray(free), present, self.options.intercept)] = True
        return np.flatnonzero(held)

    def regression(self, path: bool = False, unpenalized: bool = False) -> Regression:
        penalty = self.penalty
        if self.options.standardize is not False:
            # With no intercept a constant column has a coefficient, which an sd of 0 leaves free.
            stands_in = (
                self.moments.mean[: len(self.sd)] != 0 if not self.options.intercept else False
            )
            scaled = self.standardized & ((self.sd > 0) | stands_in)
            penalty = penalty.reweighted(np.where(scaled, self.sd, 1))
        return Regression(
            design=lambda: self.design,
            explicit=self._explicit,
            moments=self.moments,
            family=self.family_on_rows,
            penalty=penalty,
            intercept=bool(self.options.intercept) and not self.family.couples_rows,
            held=self.held(unpenalized),
            eps=self.eps,
            tolerances=self.tolerances(path),
            slack=self.slack(self.scored_only),
            plan=self.plan,
        )

    def check_room(self, lams: int) -> None:
        shape = lams, self.targets * self.family.n_outputs, self.encoding.features
        copies = _COPIES_OF_THETA + _NUMBERS_A_COLUMN // (shape[0] * shape[1])
        inputs.check_room(shape, 8, copies, way_out="Use fewer lams, targets or classes.")

    def optima(
        self,
        lams: np.ndarray,
        path: bool = False,
        warm_start: np.ndarray | None = None,
        regression: Regression | None = None,
    ) -> Fits:
        """Fits for lams of shape (count, 1 or targets), whose statuses have yet to be reported.

        A caller that goes on to use the `regression` passes it, and keeps what is computed on it.
        """
        self.check_room(len(lams))
        regression = regression or self.regression(path or len(lams) > 1)
        if self.has_own_bands:
            return self._with_own_bands(regression, lams.item())
        return optimum(
            regression, lams, warm_start, None if lams.all() else self.held(unpenalized=True)
        )

    def _with_own_bands(self, regression: Regression, scale: float) -> Fits:
        """Least squares solves its targets together. Any that it cannot certify go one by one."""
        assert self.bands is not None and self.band_lams is not None
        theta = np.zeros((1, self.targets, self.encoding.features + 1))
        fits = Fits(theta, np.zeros((1, self.targets)), np.ones((1, self.targets), np.int32))
        if self.family.quadratic:
            fits = BandedSquares(regression, self.bands.member_of).fits(scale * self.band_lams)
        for target in np.flatnonzero(fits.code[0]).tolist():
            alone = self.for_targets(slice(target, target + 1))
            for whole, part in zip(fits, alone.optima(scale * alone.band_scale[None]), strict=True):
                whole[:, target] = part[:, 0]
        return fits

    def reported(self, fits: Fits, lams: np.ndarray, where: str = "") -> Fits:
        """The fits, after an error or a warning for any that did not converge."""
        if fits.code.any():
            columns = separating_columns(self.regression(unpenalized=not lams.all()), fits, lams)
            names = [self.encoding.names[j] for j in columns]
            where = " times that of each group" * (self.band_lams is not None) + where
            outcomes.report(
                fits, lams, self.encoding.dtype, where, names, self.penalty.traits.advice
            )
        return fits

    def solve(self, lams: np.ndarray, path: bool = False, where: str = "") -> Fits:
        return self.reported(self.optima(lams, path), lams, where)
