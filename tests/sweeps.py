"""Large sweeps run a fixed sample, or in full with SHARDPLAN_THOROUGH=1."""

import os

THOROUGH = bool(os.environ.get("SHARDPLAN_THOROUGH"))


def share(items, turn, turns):
    """Every `turns`-th item. Tests that take each `turn` cover all items between them."""
    return list(items) if THOROUGH else list(items)[turn % turns :: turns]
