"""Cox's baseline hazard, as R's `survfit` estimates it."""

from typing import NamedTuple, Self

import numpy as np

from jaxreg.objective.families.cox import FROM_THE_START

_ROUNDING = (
    4  # times eps. A step comes that much early, so that its own time is sure to be past it.
)


class Baseline(NamedTuple):
    """Steps in order of stratum and time. A stratum's last is at the end of its follow-up."""

    stratum: np.ndarray
    time: np.ndarray
    log_hazard: np.ndarray  # the log of the cumulative hazard, at a relative risk of 1

    @classmethod
    def of(cls, y: np.ndarray, log_parts: np.ndarray) -> Self:
        """From each row's part in the hazard."""
        stratum = y[:, 0] if y.shape[1] > 2 else np.zeros(len(y))
        order, steps = np.lexsort((y[:, -2], stratum)), []
        for rows in np.split(order, 1 + np.flatnonzero(np.diff(stratum[order]))):
            time = np.r_[FROM_THE_START, y[rows, -2] * (1 - _ROUNDING * np.finfo(y.dtype).eps)]
            hazard = np.logaddexp.accumulate(np.r_[-np.inf, log_parts[rows]])
            ends = np.flatnonzero(np.diff(time, append=np.inf))  # the last of each tie
            rises = np.r_[True, hazard[ends[1:]] > hazard[ends[:-1]]]
            kept = ends[rises | (ends == len(rows))]
            steps.append([np.full(len(kept), stratum[rows[0]]), time[kept], hazard[kept]])
        return cls._make(np.concatenate(steps, 1))

    def at(self, stratum: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The log of the cumulative hazard. The arguments are broadcast together."""
        grid = np.unique(self.time)

        def keys(stratum: np.ndarray, time: np.ndarray) -> np.ndarray:
            return stratum.astype(int) * (len(grid) + 1) + grid.searchsorted(time, "right")

        steps = keys(self.stratum, self.time).searchsorted(keys(stratum, time), "right")
        return self.log_hazard[steps - 1]

    def follow_up(self, stratum: np.ndarray) -> np.ndarray:
        """The last time that was observed in each."""
        return self.time[self.stratum.searchsorted(stratum, "right") - 1]
