"""What all the plots share: new axes, and labels made from the user's names."""

from typing import TYPE_CHECKING

from jaxreg.extras import require
from jaxreg.tables.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The size, in inches, of a figure that has a labelled row for each feature or group.
_WIDTH = 7.0
_MARGINS = 1.2
_ROW_HEIGHT = 0.24

# Longer names are cut short, so that they leave room for the plot itself.
_MAX_NAME_LENGTH = 45
# A title or an axis label has a whole side of the plot to itself.
MAX_TITLE_LENGTH = 80


def given_or_new(ax: "Axes | None", rows: int | None = None) -> "Axes":
    """Return `ax`, or else the axes of a new figure that is tall enough for `rows` labels."""
    if ax is not None:
        return ax
    size = None if rows is None else (_WIDTH, _MARGINS + _ROW_HEIGHT * rows)
    pyplot = require("matplotlib.pyplot", "plots")
    _, new_ax = pyplot.subplots(layout="constrained", figsize=size)
    return new_ax


def as_text(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Return a name as a label that is cut to length, with control characters spelled out."""
    text = printable(name)
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    # matplotlib would read the text between two dollar signs as a formula.
    return text.replace("$", r"\$")


def legend_label(name: str) -> str:
    """Return a name for a legend. The space keeps matplotlib from hiding one that starts with _."""
    return " " + as_text(name)
