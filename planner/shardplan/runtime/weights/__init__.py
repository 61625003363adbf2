"""First weights: from files, initialisers or rank 0."""
