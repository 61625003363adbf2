"""The seconds and bytes of each operator, edge and parameter under one config."""
