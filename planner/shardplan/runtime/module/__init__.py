"""The user's own module, trained under a plan."""
