"""The `shardplan` command."""
