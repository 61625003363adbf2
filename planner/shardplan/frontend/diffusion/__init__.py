"""Diffusion transformers from diffusers: their configs, their example inputs, and their capture."""
