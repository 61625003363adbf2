"""Hugging Face configs and models."""
