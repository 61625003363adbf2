"""Answers about a saved plan: why it is so, how it differs from another, and its step in full."""
