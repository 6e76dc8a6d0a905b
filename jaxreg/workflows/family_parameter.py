"""Estimate the parameter that a family lacks, by fitting and estimating in turns.

The family knows how to estimate its parameter from the rows of a fit, and says when that is to be
done (`Estimation`). This module has the two loops:

- `estimate_once` is for a scale of the errors, such as Huber's delta. It uses an unpenalized pilot
  fit, so the value depends on the data alone, and every lam and fold has the same loss.
- `alternate` is for a parameter of the likelihood, such as a negative binomial's dispersion. It is
  coordinate ascent on the penalized likelihood at one lam, so it finds a local optimum.
"""

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.objective.families.base import FittedRows
from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.paths.fits import Fits
from jaxreg.workflows.spec import Spec, without_penalty

# A scale needs few digits, so its turns end when it changes by less than this share.
_SCALE_TOLERANCE = 1e-3
_MAX_SCALE_TURNS = 20
# With fewer rows than this for each coefficient, a pilot fit's errors understate the scale.
_PILOT_ROWS_A_COEFFICIENT = 3
# With more columns than this, the pilot fits would take too long.
_MAX_PILOT_COLUMNS = 1024
# Errors below this share of the spread of y are those of an exact fit, and are only rounding.
_LEAST_SCALE_SHARE = 1e-6

# The alternation converges linearly, as a rule in a few turns. This ends one that never settles.
_MAX_TURNS = 100


def _fitted_rows(data: Dataset, theta: np.ndarray) -> FittedRows:
    """Return the rows of all the processes, with eta at a theta of shape (1, n + 1)."""
    parts = [
        np.array([batch.eta(theta)[:, 0], batch.y[:, 0], batch.weights], float)
        for batch in data.batches()
    ]
    return FittedRows(*np.hstack(data.sum_over_processes(parts)))


def _initial_value(data: Dataset, spec: Spec) -> float:
    no_fit = np.zeros((1, data.features + 1))
    return spec.family.initial_parameter(lambda: _fitted_rows(data, no_fit))


def _check_one_target(data: Dataset, spec: Spec) -> None:
    if data.targets > 1:
        name = spec.family.parameter_name
        raise ValueError(
            f"The {name} is estimated for one target. Fit them one at a time, or pass "
            f"{type(spec.family).__name__}({name})."
        )


def _allows_pilot_fit(data: Dataset) -> bool:
    if data.features > _MAX_PILOT_COLUMNS:
        return False
    return bool(data.moments.n_rows >= _PILOT_ROWS_A_COEFFICIENT * (data.features + 1))


def estimate_once(data: Dataset, spec: Spec) -> Spec:
    """Return the spec with its family's scale: that of a pilot fit's errors, or else that of y."""
    _check_one_target(data, spec)
    family = spec.family
    value = _initial_value(data, spec)
    if not _allows_pilot_fit(data):
        return spec.with_parameter(value)

    pilot_data, pilot = without_penalty(data, spec)
    least = _LEAST_SCALE_SHARE * value
    lam_0 = np.zeros((1, 1))
    theta = None
    for _ in range(_MAX_SCALE_TURNS):
        theta = pilot.with_parameter(value).optima(pilot_data, lam_0, warm_start=theta).theta
        previous = value
        value = max(family.estimate_parameter(_fitted_rows(data, theta[0])), least)
        if abs(value - previous) <= _SCALE_TOLERANCE * previous:
            break
    return spec.with_parameter(value)


def _as_warm_start(fits: Fits) -> np.ndarray | None:
    """Return the fit's theta, or None if the data are separable.

    Such a theta has run far towards infinity, and a solver that starts there misses the separation.
    """
    return None if SEPARABLE in fits.code else fits.theta


def alternate(
    data: Dataset, spec: Spec, lam: float, nearby: Fits | None = None
) -> tuple[Spec, Fits]:
    """Return the spec with the most likely parameter at this lam, and its fit.

    With a `nearby` fit, the turns start from that and from the parameter that the spec holds.
    """
    _check_one_target(data, spec)
    warm_start = None
    if nearby is None:
        spec = spec.with_parameter(_initial_value(data, spec))
    else:
        warm_start = _as_warm_start(nearby)
    tol = spec.tolerances(data, path=False).tol

    for _ in range(_MAX_TURNS):
        fits = spec.optima(data, np.array([[lam]]), warm_start=warm_start)
        # A coefficient with no estimate leaves the means well defined, so only these end the turns.
        if Status.MAX_STEPS in fits.code or Status.DIVERGED in fits.code:
            return spec, fits

        family = spec.family
        assert family.parameter is not None
        value = family.estimate_parameter(_fitted_rows(data, fits.theta[0]))
        unit = family.parameter_unit(value, float(data.moments.mean[-1]))
        if abs(value - family.parameter) <= tol * unit:
            return spec, fits
        spec = spec.with_parameter(value)
        warm_start = _as_warm_start(fits)

    fits.code[...] = Status.MAX_STEPS
    return spec, fits


def estimate_at(
    data: Dataset, spec: Spec, lam: float, nearby: Fits | None = None
) -> tuple[Spec, Fits]:
    """Return the result of `alternate`, after a report if it did not converge."""
    spec, fits = alternate(data, spec, lam, nearby)
    spec.report(data, fits, np.array([[lam]]))
    return spec, fits


def of_null_model(data: Dataset, spec: Spec) -> Spec:
    """Return the spec with the parameter that suits the top of a grid of lams, if it lacks one."""
    if not spec.family.lacks_parameter:
        return spec
    if spec.penalty.traits.selects:
        # This lam is far above any at which a penalized coefficient leaves 0.
        huge_lam = data.eps**-4 * float(data.moments.weight)
        return estimate_at(data, spec, huge_lam)[0]
    # No finite lam sets the slopes to 0, so the fit of the intercept alone stands in.
    regression = spec.regression(data)
    null = np.asarray(regression.scaling.to_original(regression.scaled().null[None]))
    return spec.with_parameter(spec.family.estimate_parameter(_fitted_rows(data, null)))
