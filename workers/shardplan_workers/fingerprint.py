"""Which planner this process runs."""

from shardplan.cluster import load_cluster
from shardplan.frontend.models import preset
from shardplan.request import Request
from shardplan.sharding.options import Options


def planner_fingerprint() -> str:
    """The id of one fixed request. Call it at start-up: the planner hashes its files once, on first use, and
    after an upgrade in place those are no longer the code that is running."""
    return Request(preset("gpt2"), load_cluster("cpu:1"), Options.read({})).id[:12]
