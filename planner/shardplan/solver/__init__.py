"""Chooses one option for each node of a graph with pairwise costs. Knows nothing of tensors."""

from shardplan.solver.problem import Edge, Problem, Solution, Timeline
from shardplan.solver.solving import Relaxation, best_with, close_gap, regrets_of, relax, solve

__all__ = [
    "Edge",
    "Problem",
    "Relaxation",
    "Solution",
    "Timeline",
    "best_with",
    "close_gap",
    "regrets_of",
    "relax",
    "solve",
]
