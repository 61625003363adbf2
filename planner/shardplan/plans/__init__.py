"""A plan's document: its schema, and reading and writing it."""
