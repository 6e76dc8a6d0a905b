"""Pictures of paths and of cross-validation."""

from typing import TYPE_CHECKING

import numpy as np

from jaxreg.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMED = 8
_MOST_LINES = 500
_COUNTS = 9  # along the top edge


def _axes(ax: "Axes | None", lams: np.ndarray, label: str) -> "Axes":
    if ax is None:
        ax = require("matplotlib.pyplot", "plots").subplots(layout="constrained")[1]
    if lams.all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=lams[lams > 0].min(initial=1))
    ax.set(xlabel="lam", ylabel=label)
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
            lines[0].set_label(" " + names[j].replace("$", r"\$"))  # text, not a formula
    if at is not None:
        ax.axvline(lams[at], color="0.2", ls="--", label=f"chosen lam = {lams[at]:.3g}")
    _count_along_top(ax, lams, np.count_nonzero(sizes, axis=1))
    if sizes.any() or at is not None:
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
    ax, order = _axes(ax, lams, label), np.argsort(lams)
    middle = "median " if mean.ndim > 1 else ""
    mean, se = (a.reshape(len(lams), -1).mean(1)[order] for a in (mean, se))
    ax.fill_between(lams[order], mean - se, mean + se, alpha=0.25, lw=0, label="one standard error")
    ax.plot(lams[order], mean, marker=".", markersize=4)
    for name, lam, style in (("lam_min", lam_min, "--"), ("lam_1se", lam_1se, ":")):
        ax.axvline(
            np.median(lam), color="0.2", ls=style, label=f"{middle}{name} = {np.median(lam):.3g}"
        )
    ax.legend(frameon=False)
    return ax
