"""Pickles of format 1 name these classes here, so this module must stay."""

from jaxreg.workflows.results.context import Context
from jaxreg.workflows.results.model import CrossValidation, Model, Path

__all__ = ["Context", "CrossValidation", "Model", "Path"]
