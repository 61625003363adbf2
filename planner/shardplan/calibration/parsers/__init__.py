"""Readers of the logs that people paste."""
