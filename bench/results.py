"""What a race measures, and the JSON file that keeps it."""

import json
import math
import pathlib
from dataclasses import asdict, dataclass

Peers = dict[str, float | str]  # each one's warm seconds, or why there are none


@dataclass(frozen=True)
class Timing:
    """jaxreg's figures on one row."""

    first: float  # seconds, in a fresh process
    warm: float
    peak: float  # bytes
    error: float  # the excess in J, or on a real table the breach of optimality
    fault: str  # why the run does not count; empty if it does


@dataclass(frozen=True)
class Result:
    jaxreg: Timing | str | None  # text says why there is no timing; None is not run
    peers: Peers

    def fastest_peer(self) -> tuple[float, str]:
        timed = ((t, name) for name, t in self.peers.items() if not isinstance(t, str))
        return min(timed, default=(math.nan, "none"))

    def ratios(self) -> tuple[float, float]:
        """The fastest peer's time over the first call and over the warm one; NaN if none counts."""
        if not isinstance(self.jaxreg, Timing) or self.jaxreg.fault:
            return math.nan, math.nan
        peer = self.fastest_peer()[0]
        return peer / self.jaxreg.first, peer / self.jaxreg.warm


def recorded_peers(path: pathlib.Path) -> dict[str, Peers]:
    return {name: row["peers"] for name, row in json.loads(path.read_text()).items()}


def record(path: pathlib.Path, name: str, result: Result) -> None:
    """Merge one row into the file. What was not run keeps its earlier figures."""
    rows = json.loads(path.read_text()) if path.exists() else {}
    row = rows.setdefault(name, {"peers": {}})
    row["peers"] |= {peer: t for peer, t in result.peers.items() if t != "absent"}
    if result.jaxreg is not None:
        row["jaxreg"] = asdict(result)["jaxreg"]
    path.write_text(json.dumps(rows, indent=1) + "\n")
