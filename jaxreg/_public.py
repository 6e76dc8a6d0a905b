"""Where each public name is defined."""

# ruff: noqa: F401
from jaxreg.data.sources import Stream
from jaxreg.descent.gradient_descent import gradient_descent
from jaxreg.descent.steps import gradient_step
from jaxreg.model.model import Model, Path, load
from jaxreg.notices import ConvergenceWarning
from jaxreg.objective.cost import cost, gradient, hand_gradient, predict
from jaxreg.objective.families import Cox, Family, Huber, Multinomial, NegativeBinomial, Tweedie
from jaxreg.objective.penalties import (
    L1,
    L2,
    MCP,
    SCAD,
    Banded,
    ElasticNet,
    GroupLasso,
    Penalty,
    Quadratic,
)
from jaxreg.running.moments import Moments
from jaxreg.solvers.cross_validate import cross_validate
from jaxreg.solvers.normal import normal_equation
from jaxreg.solvers.results import Descent, Solution, Status
from jaxreg.solvers.solve import solve, sweep
from jaxreg.workflows.cv import fit_cv
from jaxreg.workflows.fit import fit, fit_path
from jaxreg.workflows.gradient_check import check_gradient
from jaxreg.workflows.resampling.resample import resample
