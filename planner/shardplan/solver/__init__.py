"""Chooses one option for each node of a graph with pairwise costs. Knows nothing of tensors."""

from shardplan.solver.problem import Edge, Problem, Solution
from shardplan.solver.relaxation import Relaxation, relax
from shardplan.solver.solving import best_with, close_gap, regrets_of, solve

__all__ = [
    "Edge",
    "Problem",
    "Relaxation",
    "Solution",
    "best_with",
    "close_gap",
    "regrets_of",
    "relax",
    "solve",
]
