"""`--formula`: which of a file's columns it names, before the file is read."""

from dataclasses import dataclass
from typing import Self

from jaxreg.tables.formulas.expressions import coded_columns
from jaxreg.tables.formulas.formula import bare_names, label, parsed, sides, values_named

_DOT = "every other column"


def transformed_target(text: str) -> str | None:
    """The left side, if it is more than its columns."""
    left = sides(text, [_DOT])[0]
    plain = all(len(term) == 1 and term[0].kind == "lookup" for term in left)
    return None if plain else " + ".join(map(label, left))


@dataclass(frozen=True, kw_only=True)
class NamedColumns:
    """As the formula spells them, which the file may do in another letter case."""

    targets: list[str]
    transformed: bool  # whether the left side is more than its columns
    timed: bool  # whether the left side has two terms, a time and an event
    features: list[str]
    coded: list[str]  # the features whose values C() takes for levels
    has_dot: bool

    @classmethod
    def of(cls, text: str) -> Self:
        """A formula that was typed is held to the listed transforms, so it runs no code."""
        left, right = sides(text, [_DOT])
        targets, features = values_named(left), values_named(right)
        features += [name for name in bare_names(text) if name not in (*targets, *features)]
        for side in filter(None, parsed(text, [*targets, *features], [_DOT])):
            side.check_listed()
        if len(left) > 2:
            raise ValueError("--formula takes one target on its left, or 'time + event' for cox.")
        called = [factor.text for term in right for factor in term if factor.kind == "python"]
        return cls(
            targets=targets,
            transformed=transformed_target(text) is not None,
            timed=len(left) == 2,
            features=[name for name in features if name != _DOT],
            coded=[name for call in called for name in coded_columns(call)],
            has_dot=_DOT in features,
        )

    def roles(self, target: str | None, event: str | None) -> tuple[str, str | None]:
        """The target and the event, given the options of those names."""
        if bool(self.targets) == bool(target) or (self.targets and event):
            raise ValueError(
                "Name the target once: on the left of --formula ('time + event' for cox), or by "
                "--target and --event."
            )
        if target:
            return target, event
        has_event = len(self.targets) == 2 and not self.transformed
        return self.targets[0], self.targets[1] if has_event else None
