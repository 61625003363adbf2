"""The sweep over transformers' model classes."""
