"""Pictures of paths and of cross-validation."""

from typing import Any

import numpy as np

from jaxreg.extras import require

_NAMED = 8
_MOST_LINES = 500


def _axes(ax: Any, lams: np.ndarray, label: str) -> Any:
    if ax is None:
        ax = require("matplotlib.pyplot", "plots").subplots(layout="constrained")[1]
    if lams.all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=lams[lams > 0].min(initial=1))
    ax.set(xlabel="lam", ylabel=label)
    return ax


def coefficient_paths(lams: np.ndarray, coef: np.ndarray, names: list[str], ax: Any) -> Any:
    ax, order = _axes(ax, lams, "coefficient"), np.argsort(lams)
    size = abs(coef).reshape(len(lams), len(names), -1).max((0, 2))
    for rank, j in enumerate(np.argsort(-size, kind="stable")[:_MOST_LINES]):
        named = rank < _NAMED and size[j] > 0
        style = (
            {"color": f"C{rank + (rank >= 7)}", "zorder": 3}
            if named
            else {"color": "0.75", "lw": 0.7}
        )
        lines = ax.plot(lams[order], coef[order, j], **style)
        if named:
            lines[0].set_label(" " + names[j].replace("$", r"\$"))  # text, not a formula
    if size.any():
        ax.legend(fontsize="small", frameon=False)
    return ax


def error_curve(
    lams: np.ndarray,
    mean: np.ndarray,
    se: np.ndarray,
    lam_min: Any,
    lam_1se: Any,
    label: str,
    ax: Any,
) -> Any:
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
