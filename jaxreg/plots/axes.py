"""What the pictures share."""

from typing import TYPE_CHECKING

from jaxreg.extras import require
from jaxreg.tables.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH, _MARGINS, _ROW_HEIGHT = 7.0, 1.2, 0.24  # inches


def given_or_new(ax: "Axes | None", rows: int | None = None) -> "Axes":
    """A new figure is made tall enough for so many named rows."""
    if ax is not None:
        return ax
    size = None if rows is None else (_WIDTH, _MARGINS + _ROW_HEIGHT * rows)
    return require("matplotlib.pyplot", "plots").subplots(layout="constrained", figsize=size)[1]


def as_text(name: str, longest: int = 45) -> str:
    """Cut to size, with control characters spelled out, and never read as a formula."""
    name = printable(name)
    short = name if len(name) <= longest else name[: longest - 1] + "…"
    return short.replace("$", r"\$")
