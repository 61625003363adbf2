"""Attention on one device that skips what its queries cannot see."""
