"""Cox's baseline hazard, as R's `survfit` estimates it.

The cumulative hazard of a row at time t is exp(eta) H(t). H is the cumulative *baseline* hazard of
the row's stratum: a step function that rises at each event. A fitted model stores its steps, and
survival curves and calibration plots read them. The hazard is kept as a logarithm, since it scales
with exp(-eta), which may overflow.
"""

from typing import NamedTuple, Self

import numpy as np

from jaxreg.objective.families.cox import FROM_THE_START, strata_and_entries

# Each step is put early by this many rounding errors, so that the time of an event is sure to lie
# past its own step, even after that time has been rounded.
_EARLY_ROUNDINGS = 4
# The step at the end of follow-up is put early too. `is_followed` allows this relative slack, which
# covers that shift even in float32.
_FOLLOW_UP_SLACK = 1e-6


class Baseline(NamedTuple):
    """The steps of every stratum's cumulative hazard, sorted by stratum and then by time.

    A stratum's first step has no hazard, and lies before all times. Its last step is at the end of
    its follow-up, whether or not there is an event then.
    """

    stratum: np.ndarray
    time: np.ndarray
    log_hazard: np.ndarray  # log H from this time on

    @classmethod
    def of(cls, y: np.ndarray, log_parts: np.ndarray) -> Self:
        """Build the steps from the log of each row's increment in H, which is -inf if censored.

        y is as the Cox family takes it, with the time and the event in its last two columns.
        """
        stratum, _ = strata_and_entries(y)
        time = y[:, -2] * (1 - _EARLY_ROUNDINGS * np.finfo(y.dtype).eps)

        # Give each stratum its first step.
        labels = np.unique(stratum)
        stratum = np.concatenate([labels, stratum])
        time = np.concatenate([np.full(len(labels), FROM_THE_START), time])
        log_hazard = np.concatenate([np.full(len(labels), -np.inf), log_parts])

        order = np.lexsort((time, stratum))
        stratum = stratum[order]
        time = time[order]
        log_hazard = log_hazard[order]

        is_event = np.isfinite(log_hazard)
        is_first = time == FROM_THE_START
        is_last = np.diff(stratum, append=np.inf) > 0
        steps = np.flatnonzero(is_event | is_first | is_last)

        # Turn the increments into running totals, in place, within each stratum.
        for in_stratum in np.split(log_hazard, 1 + np.flatnonzero(is_last)):
            np.logaddexp.accumulate(in_stratum, out=in_stratum)

        # Of the steps at one time, the last holds the total of them all.
        ends_a_tie = np.diff(time[steps], append=FROM_THE_START) != 0
        steps = steps[ends_a_tie]
        return cls(stratum=stratum[steps], time=time[steps], log_hazard=log_hazard[steps])

    def at(self, stratum: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Return log H for these strata and times, which are broadcast together."""
        step_times = np.unique(self.time)

        def sort_keys(stratum: np.ndarray, time: np.ndarray) -> np.ndarray:
            """Return integers that sort by stratum and then by time, so one search serves all."""
            time_rank = step_times.searchsorted(time, "right")
            return stratum.astype(int) * (len(step_times) + 1) + time_rank

        step_keys = sort_keys(self.stratum, self.time)
        latest_step = step_keys.searchsorted(sort_keys(stratum, time), "right") - 1
        return self.log_hazard[latest_step]

    def follow_up(self, stratum: np.ndarray) -> np.ndarray:
        """Return the last time that was observed in each of these strata."""
        last_step = self.stratum.searchsorted(stratum, "right") - 1
        return self.time[last_step]

    def is_followed(self, stratum: np.ndarray, time: np.ndarray | float) -> np.ndarray:
        """Return whether each stratum was observed up to this time, so that H is known there."""
        return time <= self.follow_up(stratum) * (1 + _FOLLOW_UP_SLACK)
