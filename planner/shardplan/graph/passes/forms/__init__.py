"""Passes that recognise a computation in a model's own spelling, and give it a form that shards better."""
