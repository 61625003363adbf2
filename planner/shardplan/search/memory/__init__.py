"""Chooses which saved tensors are kept, recomputed or offloaded, and each layer's ZeRO stage, under one limit."""
