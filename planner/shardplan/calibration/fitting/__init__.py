"""Fits a cluster's constants to timings."""
