"""Better solutions, by local search, branching and the ILP."""
