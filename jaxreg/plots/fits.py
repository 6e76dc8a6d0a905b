"""Plots of how a model was fitted.

Two have lam along the x axis: `coefficient_paths` and `error_curve`. Three have a labelled row for
each feature or group: `selection_shares`, `effect_intervals` and `group_lams`. Each draws on `ax`,
or on a new figure if that is None, and returns the axes.

An "effect" here is a coefficient times the sd of its feature, so that features can be compared.
That differs from a column's effect in `predictions.py`, which is a curve of predictions.
"""

from typing import TYPE_CHECKING

import numpy as np

from jaxreg.plots.axes import MAX_TITLE_LENGTH, as_text, given_or_new, legend_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Callers show at most this many groups, so that the figure fits on a page.
MAX_GROUPS = 40
# A path has lines for at most this many features, since more are slow to draw and add nothing.
_MAX_PATHS = 500
# The leading features each get a name and one of these colours. The rest are grey, so matplotlib's
# own grey, C7, is left out.
_PATH_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8")
# The number of non-zero features is written along the top, for at most this many lams.
_TOP_TICKS = 9

_EFFECT_LABEL = "standardized effect (coef x sd)"


# Plots against lam.


def coefficient_paths(
    lams: np.ndarray,
    effects: np.ndarray,
    names: list[str],
    chosen: float | np.ndarray | None,
    ax: "Axes | None",
) -> "Axes":
    """Draw each feature's effect against lam, and mark the `chosen` lam if there is one.

    `effects` has the shape (lams, features, targets or classes). If each target has chosen its own
    lam, the mark is at the lam nearest to their median.
    """
    ax = _lam_axes(ax, lams, _EFFECT_LABEL)
    order = np.argsort(lams)
    sizes = abs(effects).max(2)
    marked = None if chosen is None else abs(lams - np.median(chosen)).argmin()

    # Features rank by their size at the chosen lam, and then by their largest size at any lam.
    largest = sizes.max(0)
    at_chosen = largest if marked is None else sizes[marked]
    ranked = np.lexsort((-largest, -at_chosen))

    for rank, feature in enumerate(ranked[:_MAX_PATHS]):
        lines = ax.plot(lams[order], effects[order, feature], color="0.75", lw=0.7)
        if rank < len(_PATH_COLOURS) and sizes[:, feature].any():
            for line in lines:
                line.set(color=_PATH_COLOURS[rank], lw=1.5, zorder=3)
            lines[0].set_label(legend_label(names[feature]))

    if marked is not None:
        ax.axvline(lams[marked], color="0.2", ls="--", label=f"chosen lam = {lams[marked]:.3g}")
    _write_counts_on_top(ax, lams, np.count_nonzero(sizes, axis=1))
    if sizes.any() or marked is not None:
        ax.legend(fontsize="small", frameon=False)
    return ax


def error_curve(
    lams: np.ndarray,
    mean: np.ndarray,
    se: np.ndarray,
    lam_min: float | np.ndarray,
    lam_1se: float | np.ndarray,
    label: str,
    ax: "Axes | None",
) -> "Axes":
    """Draw the held-out score against lam, with its standard error and both choices of lam.

    `mean` and `se` have the shape (lams,) or (lams, targets). Several targets are drawn as their
    mean curve and their median choices. `label` goes on the y axis.
    """
    ax = _lam_axes(ax, lams, label)
    prefix = "median " if mean.ndim > 1 else ""
    order = np.argsort(lams)
    lams = lams[order]
    mean = _mean_over_targets(lams, mean.reshape(len(lams), -1)[order])
    se = _mean_over_targets(lams, se.reshape(len(lams), -1)[order])

    ax.fill_between(lams, mean - se, mean + se, alpha=0.25, lw=0, label="one standard error")
    ax.plot(lams, mean, marker=".", markersize=4)
    for name, choices, line_style in (("lam_min", lam_min, "--"), ("lam_1se", lam_1se, ":")):
        lam = np.median(choices)
        ax.axvline(lam, color="0.2", ls=line_style, label=f"{prefix}{name} = {lam:.3g}")
    ax.legend(frameon=False)
    return ax


def _lam_axes(ax: "Axes | None", lams: np.ndarray, y_label: str) -> "Axes":
    """Return axes with lam on a log scale. If some lam is 0, the scale is linear near 0."""
    ax = given_or_new(ax)
    if lams.all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=lams[lams > 0].min(initial=1))
    ax.set(xlabel="lam", ylabel=as_text(y_label, MAX_TITLE_LENGTH))
    return ax


def _write_counts_on_top(ax: "Axes", lams: np.ndarray, counts: np.ndarray) -> None:
    evenly_spaced = np.unique(np.linspace(0, len(lams) - 1, _TOP_TICKS).astype(int))
    shown = np.argsort(lams)[evenly_spaced]
    top = ax.secondary_xaxis("top", xlabel="non-zero features")
    top.set_xticks(lams[shown], [str(count) for count in counts[shown]])
    top.tick_params(which="minor", top=False, labeltop=False)


def _mean_over_targets(lams: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Return the mean of curves of the shape (lams, targets), where the lams are increasing.

    Targets may have been scored on different grids. Each curve's gaps are then interpolated.
    """
    if curves.shape[1] == 1 or np.isfinite(curves).all():
        return curves.mean(1)

    filled = []
    for curve in curves.T:
        known = np.isfinite(curve)
        # A target with nothing to fit, such as a constant one, has no score at any lam.
        if known.any():
            filled.append(np.interp(lams, lams[known], curve[known]))
    return np.mean(filled, 0)


# Plots with a labelled row for each feature or group.


def selection_shares(shares: dict[str, float], top: int | None, ax: "Axes | None") -> "Axes":
    """Draw a bar for each of the `top` features that are selected most often."""
    names = sorted(shares, key=lambda name: -shares[name])[:top]
    ax = _labelled_rows(names, "share of subsamples in which it is selected", ax)
    ax.barh(range(len(names)), [shares[name] for name in names], height=0.65)
    ax.set_xlim(0, 1)
    return ax


def effect_intervals(
    names: list[str], effects: np.ndarray, band: str, top: int | None, ax: "Axes | None"
) -> "Axes":
    """Draw the `top` largest effects with their intervals, which the legend calls `band`.

    The three rows of `effects` are the lower ends, the estimates and the upper ends. A feature is
    left out if all three are 0.
    """
    # Features rank by the size of the estimate, and then by the farthest end of the interval.
    ranked = np.lexsort((-abs(effects).max(0), -abs(effects[1])))
    is_nonzero = effects[:, ranked].any(0)
    shown = ranked[is_nonzero][:top]
    lower, estimate, upper = effects[:, shown]
    rows = np.arange(len(shown))

    ax = _labelled_rows([names[j] for j in shown], _EFFECT_LABEL, ax)
    ax.axvline(0, color="0.4", lw=0.8)
    ax.locator_params(axis="x", nbins=5)
    ax.hlines(rows, lower, upper, lw=4, alpha=0.4, label=band)
    ax.plot(estimate, rows, "o", markersize=4, label="fit to all rows")
    ax.legend(frameon=False, fontsize="small", ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def group_lams(
    names: list[str], lams: np.ndarray, df: np.ndarray | None, shown: np.ndarray, ax: "Axes | None"
) -> "Axes":
    """Draw the lams of the groups whose indices are `shown`, with their degrees of freedom.

    `lams` and `df` have the shape (targets, groups). Several targets are drawn as their median and
    their quartiles.
    """
    what = "lam: median and quartiles of the targets" if len(lams) > 1 else "lam"
    ax = _labelled_rows([names[j] for j in shown], f"{what} (larger shrinks more)", ax)
    rows = np.arange(len(shown))

    lower, median, upper = np.quantile(lams[:, shown], [0.25, 0.5, 0.75], axis=0)
    ax.hlines(rows, lower, upper, lw=4, alpha=0.4)
    ax.plot(median, rows, "o", markersize=5)
    if lams.all():
        ax.set_xscale("log")

    if df is not None:
        right = ax.secondary_yaxis("right")
        right.set_yticks(rows, [f"{value:.1f} df" for value in np.median(df[:, shown], 0)])
        right.tick_params(length=0)
        right.spines["right"].set_visible(False)
    return ax


def _labelled_rows(names: list[str], x_label: str, ax: "Axes | None") -> "Axes":
    """Return axes with a row for each name, at y = 0, 1, 2, ... from the top down."""
    ax = given_or_new(ax, len(names))
    ax.set_yticks(range(len(names)), [as_text(name) for name in names])
    ax.set(xlabel=x_label, ylim=(max(len(names), 1) - 0.4, -0.6))
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(axis="x", color="0.9")
    return ax
