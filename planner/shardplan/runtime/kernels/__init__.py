"""Kernels that compute several operators at once, or in float8, on one rank's shards."""
