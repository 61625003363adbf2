"""Runs a plan: each rank computes on plain local tensors under ordinary autograd."""
