"""Pictures of what a model predicts: its effects, and its calibration."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxreg.extras import require
from jaxreg.plots.axes import as_text, given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_LINES = 10  # as many as there are colours
_MOST_LEVELS = 24
_PANEL_SIZE, _TITLE_HEIGHT = (3.7, 2.9), 0.9  # inches
_PAGE_SHAPE = 1.5  # rows of panels for each column
_LEVEL_LETTERS, _LETTERS_ACROSS = 14, 32  # in one label, and in all that can lie level
_Z = 1.96  # for 95% limits


class Curves(NamedTuple):
    """One column's effect. Each figure has the axes (values, outputs)."""

    name: str
    values: np.ndarray
    discrete: bool
    outputs: list[str]
    middle: np.ndarray
    lower: np.ndarray | None
    upper: np.ndarray | None
    band: str
    ratio_name: str | None  # None for predictions

    def scaled(self, figure: np.ndarray) -> np.ndarray:
        """As the axis spaces it."""
        return figure if self.ratio_name is None else np.log(figure.clip(np.finfo(float).tiny))


class Calibration(NamedTuple):
    """For each group of rows."""

    predicted: np.ndarray
    observed: np.ndarray
    se: np.ndarray


def _tidy(ax: "Axes") -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(axis="y", color="0.92")


def _levels_along(ax: "Axes", curves: Curves) -> np.ndarray:
    """The levels to draw. Of many, they are the lowest and the highest."""
    shown, half = np.arange(len(curves.values)), _MOST_LEVELS // 2
    if len(shown) > _MOST_LEVELS:
        shown = curves.middle[:, 0].argsort(kind="stable")[np.r_[:half, -half:0]]
        ax.axvline(half - 0.5, color="0.6", lw=0.8, ls=":")
        ax.set_xlabel(f"{as_text(curves.name, 18)}: extremes of {len(curves.values):,} levels")
    texts = (f"{v:g}" if isinstance(v, float) else str(v) for v in curves.values[shown])
    labels = [as_text(text, _LEVEL_LETTERS) for text in texts]
    slanted = len(labels) * (max(map(len, labels)) + 1) > _LETTERS_ACROSS
    style = {"rotation": 60, "ha": "right", "rotation_mode": "anchor", "fontsize": "x-small"}
    ax.set_xticks(range(len(shown)), labels, **(style if slanted else {}))  # type: ignore[arg-type]
    ax.set_xlim(-0.6, len(shown) - 0.4)
    return shown


def _as_ratio_axis(ax: "Axes") -> None:
    """A log scale whose ticks are plain numbers, as many as suit its range."""
    ticker = require("matplotlib.ticker", "plots")
    low, high = ax.get_ylim()
    steps = (1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 5, 7)
    ax.yaxis.set_major_locator(
        ticker.LogLocator(subs=steps)
        if high > 3 * low
        else ticker.MaxNLocator(6, steps=[1, 2, 5, 10])
    )
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_locator(ticker.NullLocator())


def _fit_height(ax: "Axes", curves: Curves) -> None:
    """To the estimates, and the band where it is narrow. Sparse rows must not flatten the rest."""
    shown = curves.scaled(curves.middle).ravel()
    if curves.lower is not None and curves.upper is not None:
        sides = curves.scaled(np.array([curves.lower, curves.upper])).reshape(2, -1)
        sides = sides[:, np.isfinite(sides).all(0) & (sides[1] > sides[0])]
        narrow = np.quantile(sides[1] - sides[0], 0.25) if sides.size else 0
        room = max(np.ptp(shown), 1.5 * narrow)
        shown = np.r_[shown, sides.ravel().clip(shown.min() - room, shown.max() + room)]
    margin = 0.06 * np.ptp(shown) or 0.1 * max(abs(shown[0]), 1)
    limits = np.array([shown.min() - margin, shown.max() + margin])
    ax.set_ylim(*(limits if curves.ratio_name is None else np.exp(limits)))
    if curves.ratio_name is not None:
        _as_ratio_axis(ax)


def _draw(curves: Curves, ax: "Axes") -> None:
    ax.set(xlabel=as_text(curves.name), ylabel=curves.ratio_name or "prediction")
    _tidy(ax)
    if curves.ratio_name is not None:
        ax.set_yscale("log")
        ax.axhline(1, color="0.5", lw=0.8)
    shown = _levels_along(ax, curves) if curves.discrete else slice(None)
    names = curves.outputs[:MOST_LINES]
    for at, name in enumerate(names):
        middle, colour = curves.middle[shown, at], f"C{at}"
        apart = 0.6 * ((at + 0.5) / len(names) - 0.5)
        x = np.arange(len(middle)) + apart if curves.discrete else curves.values
        label = " " + as_text(name) if len(names) > 1 else None
        ax.plot(x, middle, "o" if curves.discrete else "-", color=colour, markersize=4, label=label)
        if curves.lower is not None and curves.upper is not None:
            draw = ax.vlines if curves.discrete else ax.fill_between
            sides = curves.lower[shown, at], curves.upper[shown, at]
            width, label = 4 * curves.discrete, curves.band * (at == len(names) - 1)
            draw(x, *sides, color=colour, alpha=0.25, lw=width, label=label)
    if curves.values.dtype.kind == "M":
        dates = require("matplotlib.dates", "plots")
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=6))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif not curves.discrete:
        ax.locator_params(axis="x", nbins=5)
    _fit_height(ax, curves)


def effect(curves: Curves, ax: "Axes | None") -> "Axes":
    _draw(curves, ax := given_or_new(ax))
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small")
    return ax


def page(all_curves: list[Curves], title: str, remark: str, figure: "Figure") -> None:
    """A panel for each, in a grid that grows to the shape of an upright page."""
    count = len(all_curves)
    across = 2 if count in (2, 4) else max(min(count, 3), round((count / _PAGE_SHAPE) ** 0.5))
    down = -(-count // across)
    figure.set_size_inches(max(across, 2) * _PANEL_SIZE[0], down * _PANEL_SIZE[1] + _TITLE_HEIGHT)
    for at, curves in enumerate(all_curves):
        _draw(curves, ax := figure.add_subplot(down, across, at + 1))
        ax.yaxis.label.set_visible(at % across == 0)
    figure.suptitle(as_text(title, 80), fontweight="bold")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    legend = figure.legend(
        handles, labels, title=remark, title_fontsize="small", fontsize="small", frameon=False,
        loc="outside lower center", ncols=6,
    )  # fmt: skip
    legend.get_title().set_multialignment("center")


def calibration(
    curves: dict[str, Calibration],
    what: str,
    rows: tuple[np.ndarray, np.ndarray] | None,
    ax: "Axes",
) -> None:
    """`rows` are single predictions and outcomes, to scatter behind the groups."""
    if rows is not None:
        ax.plot(*rows, ".", color="0.75", markersize=3, label="rows")
    for name, (predicted, observed, se) in curves.items():
        label = " " + as_text(name) if len(curves) > 1 else "groups of rows, with 95% limits"
        below = _Z * se if rows is not None else np.minimum(_Z * se, abs(observed))
        reach = None if len(curves) > 1 else [below, _Z * se]  # many would hide the curves
        ax.errorbar(predicted, observed, reach, marker="o", markersize=4, lw=1, label=label)
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    ends = min(left, bottom), max(right, top)
    ax.plot(ends, ends, color="0.3", lw=0.8, ls="--", label="observed = predicted")
    ax.set(xlabel=f"predicted {what}", ylabel=f"observed {what}", xlim=ends, ylim=ends, aspect=1)
    ax.locator_params(nbins=6)
    _tidy(ax)
    ax.legend(frameon=False, fontsize="small")
