"""`--formula`: which of a file's columns it names, before the file is read."""

from dataclasses import dataclass
from typing import Self

from jaxreg.tables.formulas.formula import parsed, sides, values_named

_DOT = "every other column"


@dataclass(frozen=True, kw_only=True)
class NamedColumns:
    """As the formula spells them, which the file may do in another letter case."""

    targets: list[str]
    transformed: bool  # whether the left side is more than its columns
    features: list[str]
    has_dot: bool

    @classmethod
    def of(cls, text: str) -> Self:
        """A formula that was typed is held to the listed transforms, so it runs no code."""
        left, right = sides(text, [_DOT])
        targets, features = values_named(left), values_named(right)
        for side in filter(None, parsed(text, [*targets, *features], [_DOT])):
            side.check_listed()
        if len(left) > 2:
            raise ValueError("--formula takes one target on its left, or 'time + event' for cox.")
        return cls(
            targets=targets,
            transformed=any(len(term) > 1 or term[0].kind != "lookup" for term in left),
            features=[name for name in features if name != _DOT],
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
        return self.targets[0], None if self.transformed else [*self.targets, None][1]
