"""The ways to run one operator, or hold one parameter, on a mesh."""
