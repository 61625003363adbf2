"""The graph format, the operator table, passes and folding."""
