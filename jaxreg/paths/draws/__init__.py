"""Quick ways to refit one model at one lam, with many sets of row weights.

A route may give up on any draw, by a code other than 0. That draw goes to the next route, or is
fitted on its own, so a route need only be right about the draws that it calls converged.
"""
