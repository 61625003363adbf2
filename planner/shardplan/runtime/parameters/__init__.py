"""Sharded parameters and gradients, as the user's loop sees them."""
