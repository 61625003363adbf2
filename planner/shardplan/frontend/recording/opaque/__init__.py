"""Calls that no graph can hold, and the eager fallback."""
