"""What people type or save: text, JSON and YAML files, units, shapes and counts of tokens."""
