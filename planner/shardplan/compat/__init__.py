"""Every private name of torch, transformers and peft that shardplan uses.

Each has a test in tests/compat, which is where to start when admitting a new version of one of them.
"""
