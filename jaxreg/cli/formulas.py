"""Find the columns that a formula names, before any file is read.

Only those columns then need to be read. The formula is parsed and evaluated by `tables/formulas/`,
where a side of a formula is a list of terms, and a term is a product of factors. A factor's kind is
"lookup" for a bare column, "literal" for a number, and "python" for an expression such as `log(x)`.
"""

from dataclasses import dataclass
from typing import Self

from jaxreg.tables.formulas.expressions import coded_columns
from jaxreg.tables.formulas.formula import (
    bare_names,
    factors_of,
    label,
    parsed,
    sides,
    values_named,
)

# A dot in a formula stands for all the other columns. Those are not known yet, so the parser is
# told that there is a single one, with this name.
_DOT = "every other column"


def transformed_target(formula: str) -> str | None:
    """Return the left side if it transforms a column, as "log(price)" does, and else None."""
    left, _ = sides(formula, [_DOT])
    has_only_columns = all(len(term) == 1 and term[0].kind == "lookup" for term in left)
    if has_only_columns:
        return None
    return " + ".join(label(term) for term in left)


@dataclass(frozen=True, kw_only=True)
class FormulaColumns:
    """The columns in a formula, as it spells them. A file may spell them in another letter case.

    Attributes:
        targets: The columns on the left side. There are none if it has no left side.
        transforms_target: Whether the left side is more than bare columns, as "log(price)" is.
        has_time_and_event: Whether the left side has two terms, as a Cox model's does.
        features: The columns on the right side.
        categorical: The features that are wrapped in C(), which makes their values levels.
        has_dot: Whether the right side has a dot, which stands for all the other columns.
    """

    targets: list[str]
    transforms_target: bool
    has_time_and_event: bool
    features: list[str]
    categorical: list[str]
    has_dot: bool

    @classmethod
    def of(cls, formula: str) -> Self:
        """Parse a formula, and refuse it if it calls anything but the built-in transforms."""
        left, right = sides(formula, [_DOT])
        targets = values_named(left)
        features = values_named(right)
        # A column that is subtracted, as x is in ". - x", is in no term but must still be read.
        in_terms = {*targets, *features}
        features += [name for name in bare_names(formula) if name not in in_terms]

        # A formula from the command line must not be able to run arbitrary code.
        for side in parsed(formula, [*targets, *features], [_DOT]):
            if side is not None:
                side.check_listed()
        if len(left) > 2:
            raise ValueError("--formula takes one target on its left, or 'time + event' for cox.")

        categorical = []
        for factor in factors_of(right):
            if factor.kind == "python":
                categorical += coded_columns(factor.text)

        return cls(
            targets=targets,
            transforms_target=transformed_target(formula) is not None,
            has_time_and_event=len(left) == 2,
            features=[name for name in features if name != _DOT],
            categorical=categorical,
            has_dot=_DOT in features,
        )

    def target_and_event(self, target: str | None, event: str | None) -> tuple[str, str | None]:
        """Return the target and the event, from either the left side or --target and --event."""
        is_named_twice = self.targets and (target or event)
        is_unnamed = not self.targets and not target
        if is_named_twice or is_unnamed:
            raise ValueError(
                "Name the target once: on the left of --formula ('time + event' for cox), or by "
                "--target and --event."
            )

        if target:
            return target, event
        if len(self.targets) == 2 and not self.transforms_target:
            return self.targets[0], self.targets[1]
        # In a left side such as "time + I(status == 2)", the formula itself computes the event.
        return self.targets[0], None
