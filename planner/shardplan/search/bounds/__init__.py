"""Cheap lower bounds that rule candidates out before they are solved."""
