"""Penalties as users name them, and as solvers ask them."""

from jaxreg.objective.penalties.elastic import BoundPenalty
from jaxreg.objective.penalties.named import L1, L2, ElasticNet, Penalty, as_penalty

__all__ = ["L1", "L2", "BoundPenalty", "ElasticNet", "Penalty", "as_penalty"]
