"""Runs paths and plans with real collectives. Importing this room loads torch."""

from shardplan.runtime.collectives import Move, Transfer, bucket_key, run_steps, start_step
from shardplan.runtime.groups import Collective, Groups
from shardplan.runtime.local_ranks import RankError, run_on_ranks
from shardplan.runtime.redistribution import gather_whole, redistribute, shard_of
from shardplan.runtime.sharded import Sharded

__all__ = [
    "Collective",
    "Groups",
    "Move",
    "RankError",
    "Sharded",
    "Transfer",
    "bucket_key",
    "gather_whole",
    "redistribute",
    "run_on_ranks",
    "run_steps",
    "shard_of",
    "start_step",
]
