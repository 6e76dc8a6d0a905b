"""Regularized linear and logistic regression in JAX."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxreg._public import *  # noqa: F403

__version__ = "0.4.0"
__all__ = [  # noqa: F405, RUF022
    "cost", "gradient", "hand_gradient", "predict", "gradient_step", "gradient_descent",
    "normal_equation", "solve", "sweep", "cross_validate", "Descent", "Solution", "Status",
    "Moments",
    "Family", "Huber", "Multinomial", "Tweedie", "NegativeBinomial", "Cox",
    "L1", "L2", "ElasticNet", "GroupLasso", "Banded", "Quadratic", "MCP", "SCAD", "Penalty",
    "check_gradient", "fit", "fit_path", "fit_cv", "resample", "load", "Model", "Path", "Stream",
    "ConvergenceWarning",
]  # fmt: skip


def __getattr__(name: str) -> object:
    # JAX takes seconds to import, and `jaxreg --help` needs none of it.
    if name == "sklearn":
        return importlib.import_module("jaxreg.sklearn")
    if name not in __all__:
        raise AttributeError(f"module 'jaxreg' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module("jaxreg._public"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
