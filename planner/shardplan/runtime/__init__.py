"""Runs paths and plans with real collectives. Importing this package loads torch."""

from shardplan.runtime.comm.collectives import Move, Transfer, bucket_key, run_steps, start_step
from shardplan.runtime.comm.groups import Collective, Groups
from shardplan.runtime.comm.redistribution import gather_whole, redistribute, shard_of
from shardplan.runtime.comm.sharded import Sharded
from shardplan.runtime.local_ranks import RankError, run_on_ranks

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
