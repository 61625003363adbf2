"""Rewrites from Graph to Graph."""
