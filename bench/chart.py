"""The ratios as a picture."""

import numpy as np

from bench.results import Result


def save(groups: dict[str, dict[str, Result]], path: str) -> None:
    """A panel for each group: a bar for each first call, and a marker for the warm one."""
    from matplotlib.figure import Figure

    panels = {}
    for title, results in groups.items():
        rows = [(*r.ratios(), f"{name}  vs {r.fastest_peer()[1]}") for name, r in results.items()]
        if counted := sorted(row for row in rows if row[0] > 0):
            panels[title] = counted
    if not panels:
        raise SystemExit("No chart: no row has both an accurate run and a peer's time.")
    heights = [len(rows) + 1 for rows in panels.values()]
    figure = Figure((8, 1 + 0.25 * sum(heights) + 0.3 * len(heights)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for ax, (title, rows) in zip(axes, panels.items(), strict=True):
        first, warm, names = map(np.array, zip(*rows, strict=True))
        bars = ax.barh(names, first - 1, left=1, color=np.where(first >= 1, "C0", "C1"))
        (markers,) = ax.plot(warm, names, "D", color="0.15", markersize=4)
        for row, ratio in enumerate(first):
            ax.text(1.01, row, f"{ratio:.3g}x", va="center", transform=ax.get_yaxis_transform())
        ax.axvline(1, color="0.2", lw=1)
        ax.set(xscale="log", ylim=(-0.7, len(rows) - 0.3))
        ax.set_title(title, loc="left")
        ax.spines[["top", "right"]].set_visible(False)
    ratios = [1, *(ratio for rows in panels.values() for row in rows for ratio in row[:2])]
    ax.set(xlim=(min(ratios) / 1.5, 1.5 * max(ratios)), xlabel="peer's warm time / jaxreg's time")
    ax.xaxis.set_major_formatter("{x:g}x")
    labels = ["first call in a fresh process", "warm"]
    figure.legend([bars, markers], labels, loc="outside lower right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
