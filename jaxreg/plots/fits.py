"""Pictures of paths, of cross-validation and of resamples."""

from typing import TYPE_CHECKING

import numpy as np

from jaxreg.plots.axes import as_text, given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_GROUPS = 40
_NAMED = 8
_MOST_LINES = 500
_LONGEST_AXIS_LABEL = 80
_COUNTS = 9  # along the top edge


def _axes(ax: "Axes | None", lams: np.ndarray, label: str) -> "Axes":
    ax = given_or_new(ax)
    if lams.all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=lams[lams > 0].min(initial=1))
    ax.set(xlabel="lam", ylabel=as_text(label, _LONGEST_AXIS_LABEL))
    return ax


def _count_along_top(ax: "Axes", lams: np.ndarray, counts: np.ndarray) -> None:
    shown = np.argsort(lams)[np.unique(np.linspace(0, len(lams) - 1, _COUNTS).astype(int))]
    top = ax.secondary_xaxis("top", xlabel="non-zero features")
    top.set_xticks(lams[shown], list(map(str, counts[shown])))
    top.tick_params(which="minor", top=False, labeltop=False)


def coefficient_paths(
    lams: np.ndarray,
    effects: np.ndarray,
    names: list[str],
    chosen: float | np.ndarray | None,
    ax: "Axes | None",
) -> "Axes":
    """`effects` has shape (lams, features, targets or classes)."""
    ax, order = _axes(ax, lams, "standardized effect (coef x sd)"), np.argsort(lams)
    sizes = abs(effects).max(2)
    at = None if chosen is None else abs(lams - np.median(chosen)).argmin()
    # What matters at the chosen lam comes first, and then what matters anywhere.
    ranked = np.lexsort((-sizes.max(0), -sizes.max(0) if at is None else -sizes[at]))
    for rank, j in enumerate(ranked[:_MOST_LINES]):
        lines = ax.plot(lams[order], effects[order, j], color="0.75", lw=0.7)
        if rank < _NAMED and sizes[:, j].any():
            for line in lines:
                line.set(color=f"C{rank + (rank >= 7)}", lw=1.5, zorder=3)  # C7 is grey
            lines[0].set_label(" " + as_text(names[j]))
    if at is not None:
        ax.axvline(lams[at], color="0.2", ls="--", label=f"chosen lam = {lams[at]:.3g}")
    _count_along_top(ax, lams, np.count_nonzero(sizes, axis=1))
    if sizes.any() or at is not None:
        ax.legend(fontsize="small", frameon=False)
    return ax


def _mean_curve(lams: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Over the targets, each of which may have been scored on a grid of its own."""
    if curves.shape[1] == 1 or np.isfinite(curves).all():
        return curves.mean(1)
    curves = curves[:, np.isfinite(curves).any(0)]  # A quiet target has no score at any lam.
    known = np.isfinite(curves.T)
    filled = [np.interp(lams, lams[k], curve[k]) for curve, k in zip(curves.T, known, strict=True)]
    return np.mean(filled, 0)


def error_curve(
    lams: np.ndarray,
    mean: np.ndarray,
    se: np.ndarray,
    lam_min: float | np.ndarray,
    lam_1se: float | np.ndarray,
    label: str,
    ax: "Axes | None",
) -> "Axes":
    ax, order = _axes(ax, lams, label), np.argsort(lams)
    middle = "median " if mean.ndim > 1 else ""
    mean, se = (_mean_curve(lams[order], a.reshape(len(lams), -1)[order]) for a in (mean, se))
    ax.fill_between(lams[order], mean - se, mean + se, alpha=0.25, lw=0, label="one standard error")
    ax.plot(lams[order], mean, marker=".", markersize=4)
    for name, lam, style in (("lam_min", lam_min, "--"), ("lam_1se", lam_1se, ":")):
        ax.axvline(
            np.median(lam), color="0.2", ls=style, label=f"{middle}{name} = {np.median(lam):.3g}"
        )
    ax.legend(frameon=False)
    return ax


def _named_rows(names: list[str], label: str, ax: "Axes | None") -> "Axes":
    ax = given_or_new(ax, len(names))
    ax.set_yticks(range(len(names)), list(map(as_text, names)))
    ax.set(xlabel=label, ylim=(max(len(names), 1) - 0.4, -0.6))
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(axis="x", color="0.9")
    return ax


def selection_shares(shares: dict[str, float], top: int | None, ax: "Axes | None") -> "Axes":
    names = sorted(shares, key=lambda name: -shares[name])[:top]
    ax = _named_rows(names, "share of subsamples in which it is selected", ax)
    ax.barh(range(len(names)), [shares[name] for name in names], height=0.65)
    ax.set_xlim(0, 1)
    return ax


def effect_intervals(
    names: list[str], effects: np.ndarray, band: str, top: int | None, ax: "Axes | None"
) -> "Axes":
    """`effects` holds the lower ends, the estimates and the upper ends. All zeros are left out."""
    ranked = np.lexsort((-abs(effects).max(0), -abs(effects[1])))
    shown = ranked[effects[:, ranked].any(0)][:top]
    ax = _named_rows([names[j] for j in shown], "standardized effect (coef x sd)", ax)
    (lower, estimate, upper), rows = effects[:, shown], np.arange(len(shown))
    ax.axvline(0, color="0.4", lw=0.8)
    ax.locator_params(axis="x", nbins=5)
    ax.hlines(rows, lower, upper, lw=4, alpha=0.4, label=band)
    ax.plot(estimate, rows, "o", markersize=4, label="fit to all rows")
    ax.legend(frameon=False, fontsize="small", ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def group_lams(
    names: list[str], lams: np.ndarray, df: np.ndarray | None, shown: np.ndarray, ax: "Axes | None"
) -> "Axes":
    """Both have a row for each target. Many are drawn as their median and their middle half."""
    many, rows = len(lams) > 1, np.arange(len(shown))
    label = "lam" + ": median and quartiles of the targets" * many + " (larger shrinks more)"
    ax = _named_rows([names[j] for j in shown], label, ax)
    lower, middle, upper = np.quantile(lams[:, shown], [0.25, 0.5, 0.75], axis=0)
    ax.hlines(rows, lower, upper, lw=4, alpha=0.4)
    ax.plot(middle, rows, "o", markersize=5)
    if lams.all():
        ax.set_xscale("log")
    if df is not None:
        right = ax.secondary_yaxis("right")
        right.set_yticks(rows, [f"{value:.1f} df" for value in np.median(df[:, shown], 0)])
        right.tick_params(length=0)
        right.spines["right"].set_visible(False)
    return ax
