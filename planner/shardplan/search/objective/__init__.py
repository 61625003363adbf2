"""One config as a Problem for the solver."""
