"""Runs a model's own Python on handles that note its operators, and turns that tape into a Graph."""
