"""Plots of what a model predicts.

`effect` draws how the prediction changes with one column, and `page` draws a grid of such plots.
`calibration` draws observed outcomes against predicted ones. The numbers come from
`model/effects.py` and `model/calibration.py`, as `Curves` and as a `Calibration`.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxreg.extras import require
from jaxreg.plots.axes import MAX_TITLE_LENGTH, as_text, given_or_new, legend_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# At most this many classes or targets are drawn, since matplotlib has that many default colours.
MAX_LINES = 10

# At most this many levels of a categorical column fit along the x axis.
_MAX_LEVELS = 24
# A level's label is cut to this length.
_MAX_LEVEL_LENGTH = 14
# The column's name is cut to this length where it shares the axis label with a remark.
_MAX_SHARED_NAME_LENGTH = 18
# The labels are slanted if, side by side, they would take more characters than this.
_MAX_CHARACTERS_ACROSS = 32
# The points of several classes or targets are spread over this share of a level's width.
_DODGE_WIDTH = 0.6

# The y axis follows a confidence band past the estimates, by up to their own range or by this many
# typical widths of the band, whichever is more.
_BAND_ROOM = 1.5
# The y axis extends past what it shows by this share of the range.
_MARGIN_SHARE = 0.06
# A flat curve has no range, so its margin is this share of its height, or of 1 if that is more.
_FLAT_MARGIN_SHARE = 0.1

# The sizes on a page, in inches.
_PANEL_WIDTH = 3.7
_PANEL_HEIGHT = 2.9
_TITLE_HEIGHT = 0.9
# A large page has about this many times more rows of panels than columns, like upright paper.
_ROWS_PER_COLUMN = 1.5

# 95% limits lie this many standard errors from the estimate.
_Z_95 = 1.96


class Curves(NamedTuple):
    """One column's effect. `middle`, `lower` and `upper` have the shape (values, outputs)."""

    name: str  # The column's name.
    values: np.ndarray  # The values of the column, for the x axis.
    discrete: bool  # The values are levels, which get points instead of a line.
    outputs: list[str]  # The names of the classes or targets.
    middle: np.ndarray  # The estimates.
    lower: np.ndarray | None  # The confidence limits, if there are any.
    upper: np.ndarray | None
    band: str  # What the legend calls the limits.
    ratio_name: str | None  # If given, the numbers are such ratios, and go on a log scale.


class Calibration(NamedTuple):
    """Means over groups of rows with similar predictions. Each field has the shape (groups,)."""

    predicted: np.ndarray
    observed: np.ndarray
    se: np.ndarray  # The standard error of observed - predicted.


def effect(curves: Curves, ax: "Axes | None") -> "Axes":
    """Draw one column's effect, and return the axes."""
    ax = given_or_new(ax)
    _draw_effect(curves, ax)
    handles, _ = ax.get_legend_handles_labels()
    if handles:
        ax.legend(frameon=False, fontsize="small")
    return ax


def page(all_curves: list[Curves], title: str, remark: str, figure: "Figure") -> None:
    """Draw a panel for each column's effect, above one legend that is headed by `remark`."""
    n_columns = _columns_of_page(len(all_curves))
    n_rows = math.ceil(len(all_curves) / n_columns)
    # Even a single panel gets the width of two, which the title and the legend need.
    width = max(n_columns, 2) * _PANEL_WIDTH
    figure.set_size_inches(width, n_rows * _PANEL_HEIGHT + _TITLE_HEIGHT)

    for index, curves in enumerate(all_curves):
        ax = figure.add_subplot(n_rows, n_columns, index + 1)
        _draw_effect(curves, ax)
        is_leftmost = index % n_columns == 0
        ax.yaxis.label.set_visible(is_leftmost)

    figure.suptitle(as_text(title, MAX_TITLE_LENGTH), fontweight="bold")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    legend = figure.legend(
        handles,
        labels,
        title=remark,
        title_fontsize="small",
        fontsize="small",
        frameon=False,
        loc="outside lower center",
        ncols=6,
    )
    legend.get_title().set_multialignment("center")


def calibration(
    curves: dict[str, Calibration],
    what: str,
    rows: tuple[np.ndarray, np.ndarray] | None,
    ax: "Axes",
) -> None:
    """Draw observed against predicted means, with a curve for each class or target.

    `what` names the quantity, such as "probability". `rows` holds the predictions and the outcomes
    of single rows, to scatter behind the curves.
    """
    if rows is not None:
        ax.plot(*rows, ".", color="0.75", markersize=3, label="rows")

    for name, (predicted, observed, se) in curves.items():
        if len(curves) > 1:
            # The error bars of several curves would hide the curves.
            label = legend_label(name)
            error_bars = None
        else:
            label = "groups of rows, with 95% limits"
            above = _Z_95 * se
            # Without single rows the outcome is mostly a probability or a rate, so bars stop at 0.
            below = np.minimum(above, abs(observed)) if rows is None else above
            error_bars = [below, above]
        ax.errorbar(predicted, observed, error_bars, marker="o", markersize=4, lw=1, label=label)

    # Both axes get the same range, so that perfect calibration is the diagonal.
    left, right = ax.get_xlim()
    bottom, top = ax.get_ylim()
    ends = (min(left, bottom), max(right, top))
    ax.plot(ends, ends, color="0.3", lw=0.8, ls="--", label="observed = predicted")
    ax.set(xlabel=f"predicted {what}", ylabel=f"observed {what}", xlim=ends, ylim=ends, aspect=1)
    ax.locator_params(nbins=6)
    _style_frame(ax)
    ax.legend(frameon=False, fontsize="small")


def _style_frame(ax: "Axes") -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(axis="y", color="0.92")


def _columns_of_page(n_panels: int) -> int:
    """Return how many panels go side by side. A small page has up to 3, but 4 make a square."""
    if n_panels == 4:
        return 2
    on_upright_page = round((n_panels / _ROWS_PER_COLUMN) ** 0.5)
    return max(min(n_panels, 3), on_upright_page)


def _draw_effect(curves: Curves, ax: "Axes") -> None:
    """Draw everything in an effect's plot but the legend."""
    ax.set(xlabel=as_text(curves.name), ylabel=curves.ratio_name or "prediction")
    _style_frame(ax)
    if curves.ratio_name is not None:
        ax.set_yscale("log")
        ax.axhline(1, color="0.5", lw=0.8)

    shown = _set_level_ticks(ax, curves) if curves.discrete else slice(None)
    n_outputs = min(len(curves.outputs), MAX_LINES)
    for output in range(n_outputs):
        _draw_output(ax, curves, shown, output, n_outputs)

    if curves.values.dtype.kind == "M":
        _set_date_ticks(ax)
    elif not curves.discrete:
        ax.locator_params(axis="x", nbins=5)

    ax.set_ylim(*_y_limits(curves))
    if curves.ratio_name is not None:
        _set_ratio_ticks(ax)


def _draw_output(
    ax: "Axes", curves: Curves, shown: np.ndarray | slice, output: int, n_outputs: int
) -> None:
    """Draw the estimates and the limits of one class or target, at the values that are `shown`."""
    middle = curves.middle[shown, output]
    colour = f"C{output}"
    label = legend_label(curves.outputs[output]) if n_outputs > 1 else None
    if curves.discrete:
        dodge = _DODGE_WIDTH * ((output + 0.5) / n_outputs - 0.5)
        x = np.arange(len(middle)) + dodge
    else:
        x = curves.values
    ax.plot(x, middle, "o" if curves.discrete else "-", color=colour, markersize=4, label=label)

    if curves.lower is None or curves.upper is None:
        return
    lower = curves.lower[shown, output]
    upper = curves.upper[shown, output]
    # The legend names the limits once, after all the outputs.
    label = curves.band if output == n_outputs - 1 else ""
    if curves.discrete:
        ax.vlines(x, lower, upper, color=colour, alpha=0.25, lw=4, label=label)
    else:
        ax.fill_between(x, lower, upper, color=colour, alpha=0.25, lw=0, label=label)


def _set_level_ticks(ax: "Axes", curves: Curves) -> np.ndarray:
    """Label the x axis with a column's levels, and return the indices of those to draw.

    If there are too many, those with the lowest and the highest estimates are drawn, as judged by
    the first class or target.
    """
    n_levels = len(curves.values)
    shown = np.arange(n_levels)
    if n_levels > _MAX_LEVELS:
        half = _MAX_LEVELS // 2
        by_estimate = curves.middle[:, 0].argsort(kind="stable")
        shown = np.r_[by_estimate[:half], by_estimate[-half:]]
        ax.axvline(half - 0.5, color="0.6", lw=0.8, ls=":")
        name = as_text(curves.name, _MAX_SHARED_NAME_LENGTH)
        ax.set_xlabel(f"{name}: extremes of {n_levels:,} levels")

    labels = [_level_label(level) for level in curves.values[shown]]
    positions = range(len(shown))
    characters_across = len(labels) * (max(map(len, labels)) + 1)
    if characters_across > _MAX_CHARACTERS_ACROSS:
        ax.set_xticks(
            positions, labels, rotation=60, ha="right", rotation_mode="anchor", fontsize="x-small"
        )
    else:
        ax.set_xticks(positions, labels)
    ax.set_xlim(-0.6, len(shown) - 0.4)
    return shown


def _level_label(level: object) -> str:
    text = f"{level:g}" if isinstance(level, float) else str(level)
    return as_text(text, _MAX_LEVEL_LENGTH)


def _set_date_ticks(ax: "Axes") -> None:
    dates = require("matplotlib.dates", "plots")
    locator = dates.AutoDateLocator(minticks=3, maxticks=6)
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _set_ratio_ticks(ax: "Axes") -> None:
    """Label a log scale with plain numbers. The narrower its range, the more go in a decade."""
    ticker = require("matplotlib.ticker", "plots")
    low, high = ax.get_ylim()
    if high > 300 * low:
        locator = ticker.LogLocator(subs=(1,))
    elif high > 8 * low:
        locator = ticker.LogLocator(subs=(1, 2, 5))
    elif high > 3 * low:
        locator = ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7))
    else:
        locator = ticker.MaxNLocator(6, steps=[1, 2, 5, 10])
    ax.yaxis.set_major_locator(locator)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_locator(ticker.NullLocator())


def _y_limits(curves: Curves) -> np.ndarray:
    """Return a range for the y axis that holds the estimates, and the band where it is narrow.

    Where the data are sparse the band may be huge, and to show it all would flatten the curve.
    """
    heights = _as_heights(curves, curves.middle).ravel()
    if curves.lower is not None and curves.upper is not None:
        band = _as_heights(curves, np.array([curves.lower, curves.upper])).reshape(2, -1)
        has_width = np.isfinite(band).all(0) & (band[1] > band[0])
        band = band[:, has_width]

        # The lower quartile is typical of where the data are plentiful.
        typical_width = np.quantile(band[1] - band[0], 0.25) if band.size else 0
        room = max(np.ptp(heights), _BAND_ROOM * typical_width)
        visible_band = band.ravel().clip(heights.min() - room, heights.max() + room)
        heights = np.r_[heights, visible_band]

    margin = _MARGIN_SHARE * np.ptp(heights)
    if margin == 0:
        margin = _FLAT_MARGIN_SHARE * max(abs(heights[0]), 1)
    limits = np.array([heights.min() - margin, heights.max() + margin])
    return limits if curves.ratio_name is None else np.exp(limits)


def _as_heights(curves: Curves, values: np.ndarray) -> np.ndarray:
    """Return the values as the y axis spaces them, which for ratios is by their logs."""
    if curves.ratio_name is None:
        return values
    return np.log(values.clip(np.finfo(float).tiny))
