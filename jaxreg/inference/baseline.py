"""Cox's baseline hazard, as R's `survfit` estimates it."""

from typing import NamedTuple, Self

import numpy as np

from jaxreg.objective.families.cox import FROM_THE_START, strata_and_entries

# A step comes so many times eps early, so that its own time is sure to be past it.
_ROUNDING = 4
_END_SLACK = 1e-6  # as a share of the follow-up, which makes up for that in float32 too


class Baseline(NamedTuple):
    """Steps in order of stratum and time. A stratum's last is at the end of its follow-up."""

    stratum: np.ndarray
    time: np.ndarray
    log_hazard: np.ndarray  # the log of the cumulative hazard, at a relative risk of 1

    @classmethod
    def of(cls, y: np.ndarray, log_parts: np.ndarray) -> Self:
        """From each row's part in the hazard."""
        stratum = strata_and_entries(y)[0]
        names, time = np.unique(stratum), y[:, -2] * (1 - _ROUNDING * np.finfo(y.dtype).eps)
        blank = np.ones(len(names))  # each stratum begins with a step of no hazard
        stratum, time = np.r_[names, stratum], np.r_[FROM_THE_START * blank, time]
        order = np.lexsort((time, stratum))
        stratum, time, hazard = (
            stratum[order],
            time[order],
            np.r_[-np.inf * blank, log_parts][order],
        )
        last = np.diff(stratum, append=np.inf) > 0
        kept = np.isfinite(hazard) | (time == FROM_THE_START) | last
        for own in np.split(hazard, 1 + np.flatnonzero(last)):
            np.logaddexp.accumulate(own, out=own)
        stratum, time, hazard = stratum[kept], time[kept], hazard[kept]
        ends = np.diff(time, append=FROM_THE_START) != 0  # the last of each tie
        return cls(stratum=stratum[ends], time=time[ends], log_hazard=hazard[ends])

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

    def is_followed(self, stratum: np.ndarray, time: np.ndarray | float) -> np.ndarray:
        """Whether the hazard is known up to that time."""
        return time <= self.follow_up(stratum) * (1 + _END_SLACK)
