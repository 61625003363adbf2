"""Importing the modules that lie beside a user's model file."""
