"""`Dataset`: the checked rows of one call, and all that follows from the rows alone.

A dataset knows nothing of the penalty or of lam. It never changes. A fold, a bootstrap draw or a
block of targets is a new dataset, made by one of the methods here, and each such method decides
what the new one shares with the old. Costly things, such as X on a device and the moments of the
columns, are computed when they are first asked for, and then kept.

There are m rows and n features. y has a column for each target, or for each class of one target.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

import numpy as np
from jax.sharding import Mesh

from jaxreg.data import cluster, inputs, placement, summary_checks
from jaxreg.data.encoding import Encoding
from jaxreg.data.groups import Groups
from jaxreg.data.inputs import Batch, Features, PerRow, Targets
from jaxreg.data.roles import Roles
from jaxreg.data.sources import Source
from jaxreg.data.weighting import Weighting, WeightSums, are_repeats
from jaxreg.design.moments import ColumnSums
from jaxreg.design.protocol import Design
from jaxreg.design.standardization import Standardization
from jaxreg.objective.families import BaseFamily
from jaxreg.paths.plan import Plan
from jaxreg.paths.regression import ExplicitRows

T = TypeVar("T")

# A fit holds about this many copies of theta, for all its lams and targets, at once.
_COPIES_OF_THETA = 4
# It also holds about this many numbers for each feature, however few lams and targets there are.
_NUMBERS_A_COLUMN = 10


class Given(NamedTuple):
    """The arguments as they were before they became numbers. Splitters and formulas need them."""

    X: Features
    y: Targets
    groups: PerRow


@dataclass(frozen=True, kw_only=True, eq=False)
class Dataset:
    """Checked rows, with how they were encoded and where they are to be fitted."""

    source: Source
    encoding: Encoding
    roles: Roles
    given: Given
    intercept: bool  # Whether a constant stands beside the columns of X.
    mesh: Mesh | None
    plan: Plan
    # For each feature, whether it is constant within every risk set of a survival model.
    constant_in_risk_sets: np.ndarray | bool = False
    # For a fold or a bootstrap draw, the dataset of all the rows.
    whole: "Dataset | None" = None

    # What another dataset has already computed. Only `_derived` sets these.
    _shared_design: Callable[[], Design] | None = None
    _shared_moments: ColumnSums | None = None

    @property
    def family(self) -> BaseFamily:
        """The family that y was read for. It lacks any parameter that is to be estimated."""
        return self.encoding.family

    @property
    def features(self) -> int:
        return self.encoding.features

    @property
    def targets(self) -> int:
        return self.encoding.targets

    @property
    def eps(self) -> float:
        """The machine epsilon of the dtype that the fit works in."""
        return float(np.finfo(self.encoding.dtype).eps)

    @property
    def has_gaps(self) -> bool:
        """Whether X had missing numbers. They are filled with means, which a fold must redo."""
        return self.encoding.schema is not None and self.encoding.schema.has_gaps

    def batches(self) -> Iterable[Batch]:
        """Make one pass over the rows that this process holds."""
        return self.source.batches()

    def sum_over_processes(self, value: T) -> T:
        """Return the sum of a value over all the processes that share the rows."""
        return cluster.total(self.mesh, value)

    def gather(self, value: T) -> list[T]:
        """Return each process's value, in the same order on all of them."""
        return cluster.gather(self.mesh, value)

    # What is computed from the rows.

    @cached_property
    def design(self) -> Design:
        """The rows as the solvers read them, on the host or the device that the plan names."""
        if self._shared_design is not None:
            return self._shared_design()
        return placement.place(self.source, self.family, self.plan, self.mesh)

    @cached_property
    def moments(self) -> ColumnSums:
        """The weighted moments of the columns of X and y, with X'X if the plan uses it."""
        moments = self._shared_moments
        if moments is None:
            moments = self.design.moments(self.plan.gram, self.family.saturates)
        summary_checks.check_scale(moments, self.source, self.encoding, self.mesh)
        summary_checks.check_has_fit(moments, self.encoding, self.roles, self.intercept)
        return moments

    @property
    def x_mean(self) -> np.ndarray:
        return np.asarray(self.moments.mean[: self.features])

    @cached_property
    def sd(self) -> np.ndarray:
        """The standard deviation of each feature."""
        return np.sqrt(self.moments.variance[: self.features])

    @cached_property
    def indicators(self) -> np.ndarray:
        """For each feature, whether it holds only 0 and 1. A fold takes the answer of `whole`."""
        if self.whole is not None:
            return self.whole.indicators
        return np.asarray(self.moments.are_indicators(self.features, self.eps))

    @cached_property
    def weight_sums(self) -> WeightSums:
        return WeightSums.added(self.gather(self.source.weight_sums()))

    @cached_property
    def weighting(self) -> Weighting | None:
        """What the weights stand for, or None if their kind was not stated and is ambiguous."""
        return Weighting.of(self.roles.weight_kind, self.weight_sums, self.family)

    @cached_property
    def groups(self) -> Groups | None:
        """The rows that belong together, if the call had `groups`."""
        if self.given.groups is None:
            return None
        if cluster.spans_processes(self.mesh):
            raise ValueError("Only folds can group rows across machines. Leave out groups or mesh.")
        position = np.concatenate([batch.position for batch in self.batches()])
        return Groups.labelled(self.given.groups, position, self.given.X)

    def explicit_rows(self, scaling: Standardization) -> ExplicitRows:
        """Return rows that are in memory as one dense, standardized array."""
        assert self.source.resident is not None
        return placement.explicit_rows(self.source.resident, self.family, scaling)

    def family_on_rows(self, family: BaseFamily) -> BaseFamily:
        """Return the family as the solvers use it on all these rows. See `BaseFamily.for_rows`."""
        return self._own_family_on_rows if family is self.family else self._on_all_rows(family)

    @cached_property
    def _own_family_on_rows(self) -> BaseFamily:
        """The answer for this dataset's own family, which is kept because it may sort the rows."""
        return self._on_all_rows(self.family)

    def _on_all_rows(self, family: BaseFamily) -> BaseFamily:
        batch = self.source.resident
        return family if batch is None else self.family_on(batch, family)

    def family_on(self, batch: Batch, family: BaseFamily) -> BaseFamily:
        """Return `family.for_rows` for a batch of these rows, such as a fold or a bootstrap draw.

        Each weight in the batch is the user's weight times the number of times the row was drawn.
        """
        if not family.couples_rows:
            return family.for_rows(batch.y, batch.weights)
        # Efron's rule for ties needs the number of observations that each row stands for. Unless
        # the user's weights count repeats, they are divided out to leave the times drawn.
        original = (self.whole or self).source.resident
        assert original is not None
        copies = batch.weights
        if not are_repeats(self.roles.weight_kind, original.weights):
            places = original.position.searchsorted(batch.position)
            copies = copies / original.weights[places]
        return family.for_rows(batch.y, batch.weights, copies.round())

    def check_room(self, lams: int) -> None:
        """Refuse, before any work is done, to make more fits than the memory can hold."""
        outputs = self.targets * self.family.n_outputs
        copies = _COPIES_OF_THETA + _NUMBERS_A_COLUMN // (lams * outputs)
        way_out = "Use fewer lams, targets or classes."
        inputs.check_room(
            (lams, outputs, self.features), itemsize=8, copies=copies, way_out=way_out
        )

    # Other datasets that are made from this one.

    def _derived(
        self, design: Callable[[], Design] | None = None, moments: ColumnSums | None = None
    ) -> Self:
        """Return a copy that shares only what is passed here."""
        return replace(self, _shared_design=design, _shared_moments=moments)

    def with_moments(self, moments: ColumnSums) -> Self:
        """Return the same rows, whose moments the caller has found in a pass of its own."""
        return self._derived(lambda: self.design, moments)

    def with_shortcuts(self, plan: Plan) -> Self:
        """Return the same rows under another plan, sharing their design and their moments.

        The plan may differ in its method, but it can use X'X only if these moments hold it.
        """
        return replace(self.with_moments(self.moments), plan=plan)

    def with_plan(self, plan: Plan) -> Self:
        """Return the same rows, to be placed and summed afresh as that plan says."""
        return replace(self._derived(), plan=plan)

    def with_rows(self, source: Source, columns: tuple[int, ...] | None = None) -> Self:
        """Return other rows with the same features. `columns` replaces `Encoding.columns`."""
        encoding = self.encoding if columns is None else replace(self.encoding, columns=columns)
        return replace(self._derived(), source=source, encoding=encoding)

    def reweighted(self, source: Source, moments: ColumnSums | None = None) -> Self:
        """Return a fold or a draw: these rows with the weights of `source`.

        If `source` holds the very same arrays X and y, they are not copied or sent again.
        """
        rows = source.resident
        if rows is not None and self.family.couples_rows:
            # Rows of weight 0 would still be sorted and summed with the others.
            source = Source.of(rows.pick(np.flatnonzero(rows.weights)))

        def same_design() -> Design:
            return placement.reweighted(self.design, source.weights, self.mesh)

        derived = self._derived(same_design if self._has_same_rows(source) else None, moments)
        return replace(derived, source=source, whole=self.whole or self)

    def _has_same_rows(self, source: Source) -> bool:
        old = self.source.resident
        new = source.resident
        if old is None or new is None or self.plan.streamed:
            return False
        return new.X is old.X and new.y is old.y

    def for_targets(self, part: slice) -> Self:
        """Return the same rows with some of the columns of y."""

        def narrowed(batch: Batch) -> Batch:
            offset = batch.offset
            if offset is not None and offset.shape[1] > 1:
                offset = np.asarray(offset)[:, part]
            return batch._replace(y=batch.y[:, part], offset=offset)

        count = len(range(self.targets)[part])
        return self.with_rows(self.source.map(narrowed), columns=(count,))
